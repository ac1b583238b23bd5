"""Tell what kind of file system a path lies on."""

import os
from contextlib import suppress
from pathlib import Path

IN_MEMORY = "tmpfs", "ramfs"
SHARED_BY_MACHINES = "nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "wekafs"


def file_system_of(path: str) -> str:
    """Return the kernel's name for it, such as "ext4", or "" where that cannot be found out."""
    with suppress(OSError):
        device = os.stat(path).st_dev
        for mount in map(bytes.split, Path("/proc/self/mountinfo").read_bytes().splitlines()):
            if mount[2] == b"%d:%d" % (os.major(device), os.minor(device)):
                return os.fsdecode(mount[mount.index(b"-") + 1])
    return ""
