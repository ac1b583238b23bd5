"""A read-only view of a folder in which each open and each read takes 5 ms longer, as on a network file system.

    python benchmarks/slow_files.py SOURCE MOUNTPOINT [--delay-ms 5]

The delays of concurrent calls overlap. Listing and stat are not delayed. The kernel caches and reads ahead as usual,
but forgets a file's pages whenever the file is opened. SOURCE must not change meanwhile.

It needs the `benchmark-latency` extra, which builds against libfuse 3 (Debian's fuse3 and libfuse3-dev), and the
kernel's FUSE controls, which systemd mounts. Without systemd:

    mount -t fusectl none /sys/fs/fuse/connections
"""

import argparse
import asyncio
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyfuse3
import pyfuse3.asyncio
import uvloop

DELAY_MS = 5
CONCURRENT_CALLS = 1024
FOREVER_S = 10**6
CONTROLS = Path("/sys/fs/fuse/connections")
STAT_FIELDS = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_blocks", "st_mtime_ns", "st_ctime_ns")


@contextmanager
def slow_files(source, delay_ms=DELAY_MS):
    """Gives the path of a slow view of `source`, which a process of its own serves."""
    with tempfile.TemporaryDirectory() as mountpoint:
        command = [sys.executable, __file__, source, mountpoint, "--delay-ms", str(delay_ms)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                if not server.stdout.readline():
                    raise RuntimeError(f"could not mount a slow view of {source}")
                yield Path(mountpoint)
            finally:
                server.terminate()


class SlowFiles(pyfuse3.Operations):
    """Handles are the source's descriptors for files, and inode numbers for folders."""

    def __init__(self, source, delay_s):
        super().__init__()
        self._delay_s = delay_s
        self._paths = {pyfuse3.ROOT_INODE: os.fsencode(source)}
        self._inodes, self._listings = {}, {}

    async def getattr(self, inode, ctx=None):
        return _attributes(inode, os.stat(self._paths[inode]))

    async def lookup(self, parent, name, ctx=None):
        path = self._paths[parent] + b"/" + name
        try:
            stat = os.stat(path)
        except OSError as error:
            raise pyfuse3.FUSEError(error.errno) from None
        inode = self._inodes.setdefault(path, len(self._paths) + 1)
        self._paths[inode] = path
        return _attributes(inode, stat)

    async def opendir(self, inode, ctx):
        self._listings[inode] = sorted(os.listdir(self._paths[inode]))
        return inode

    async def readdir(self, inode, start, token):
        names = self._listings[inode]
        for at in range(start, len(names)):
            if not pyfuse3.readdir_reply(token, names[at], await self.lookup(inode, names[at]), at + 1):
                break

    async def releasedir(self, inode):
        pass

    async def open(self, inode, flags, ctx):
        await asyncio.sleep(self._delay_s)
        try:
            return pyfuse3.FileInfo(fh=os.open(self._paths[inode], os.O_RDONLY), keep_cache=False)
        except OSError as error:
            raise pyfuse3.FUSEError(error.errno) from None

    async def read(self, descriptor, offset, size):
        await asyncio.sleep(self._delay_s)
        return os.pread(descriptor, size, offset)

    async def release(self, descriptor):
        os.close(descriptor)

    async def statfs(self, ctx):
        return pyfuse3.StatvfsData()


def _attributes(inode, stat):
    attributes = pyfuse3.EntryAttributes()
    attributes.st_ino, attributes.entry_timeout, attributes.attr_timeout = inode, FOREVER_S, FOREVER_S
    for field in STAT_FIELDS:
        setattr(attributes, field, getattr(stat, field))
    return attributes


def _allow_concurrent_reads(mountpoint):
    """By default the kernel sends only twelve cached reads at a time."""
    controls = CONTROLS / str(os.minor(mountpoint.stat().st_dev))
    for limit in ("max_background", "congestion_threshold"):
        (controls / limit).write_text(str(CONCURRENT_CALLS))


async def serve(mountpoint):
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, ended.set)
    serving = asyncio.create_task(pyfuse3.main(CONCURRENT_CALLS, CONCURRENT_CALLS))
    serving.add_done_callback(lambda _: ended.set())
    await asyncio.to_thread(_allow_concurrent_reads, mountpoint)  # its stat is a call that this loop must answer
    print(f"serving {mountpoint}", flush=True)
    await ended.wait()
    pyfuse3.terminate()
    await serving


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("mountpoint", type=Path)
    parser.add_argument("--delay-ms", type=float, default=DELAY_MS)
    options = parser.parse_args()
    if not options.source.is_dir():
        parser.error(f"{options.source} is not a folder")
    if not CONTROLS.is_mount():
        parser.error(f"the FUSE controls are missing; run: mount -t fusectl none {CONTROLS}")
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    pyfuse3.asyncio.enable()
    files = SlowFiles(options.source.resolve(), options.delay_ms / 1000)
    pyfuse3.init(files, str(options.mountpoint), {"ro", "fsname=slow_files"})
    try:
        uvloop.run(serve(options.mountpoint))
    finally:
        pyfuse3.close()


if __name__ == "__main__":
    main()
