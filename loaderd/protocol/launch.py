"""Start one of loaderd's own programs as a clean process, tied to its parent by a channel."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from loaderd.protocol.channel import Channel
from loaderd.system.paths import absolute
from loaderd.system.shortage import starting_process

Launched = tuple["subprocess.Popen[bytes]", Channel]
EXIT_WAIT_S = 5.0  # they leave within milliseconds of EOF, unless they are stuck in the kernel

# The parent's death continues a stopped child (prctl 1 is PR_SET_PDEATHSIG), so that it gets to see the EOF.
# The parent's import path comes last, so that it finds loaderd but a user's file cannot shadow the standard library.
# What is imported lives for ever, so the collector need not look at it, nor copy its pages in a fork.
_BOOT = """\
import ctypes, gc, json, pkgutil, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGCONT)
path, fd, arguments = json.loads(sys.argv[2])
sys.path += path
gc.disable()
entry = pkgutil.resolve_name(sys.argv[1])
gc.freeze()
gc.enable()
entry(fd, **arguments)"""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# By default glibc hands large freed buffers back to the kernel, which must then clear fresh pages for every read.
_REUSED_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}
# glibc copies past the processor's cache only what is too large for it, and cannot know that a sample is one of many.
# The second setting keeps it from preferring `rep movsb`. Other C libraries and processors ignore both.
_STREAMED_COPIES = {
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={32 * 2**10}:glibc.cpu.x86_rep_movsb_threshold={2**28}"
}


def launch(entry: str, **arguments: Any) -> Launched:
    """Call `entry` ("module:function") in a new interpreter, with the channel's descriptor and `arguments`.

    Returns the process and this end of the channel. The process has its own session, so Ctrl-C does not reach it.
    """
    with starting_process("one of loaderd's processes"), ExitStack() as on_failure:
        channel, theirs = Channel.pair()
        on_failure.callback(channel.close)
        with theirs:
            process = _start(entry, theirs.fileno(), arguments)
        on_failure.pop_all()
    return process, channel


def launch_fork_server(
    roots: Sequence[str], disk_cache: str | None = None, disk_cache_size: int | None = None
) -> Launched:
    """Launch a fork server that holds no user code. If there are `roots`, its workers read only below them."""
    entry = "loaderd.worker.fork_server:serve_declarations"
    return launch(entry, roots=roots, disk_cache=disk_cache, disk_cache_size=disk_cache_size)


def await_exit(process: subprocess.Popen[bytes]) -> None:
    """Wait for a launched process whose channel has been closed, and kill it after EXIT_WAIT_S."""
    process.send_signal(signal.SIGCONT)
    try:
        process.wait(EXIT_WAIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _start(entry: str, fd: int, arguments: dict[str, Any]) -> subprocess.Popen[bytes]:
    setup = json.dumps([[absolute(folder) for folder in sys.path], fd, arguments])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT, entry, setup],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[fd],
        env=_REUSED_BUFFERS | _STREAMED_COPIES | os.environ | _ONE_THREAD,
        start_new_session=True,
    )
