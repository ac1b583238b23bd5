"""Make the cache's own folder inside the one that the user names, and find how much it may still grow."""

import errno
import os
import tempfile
from contextlib import suppress
from stat import S_IMODE, S_ISDIR

from loaderd.errors import printable
from loaderd.protocol.urls import url_scheme
from loaderd.storage.cache.entries import FOLDERS
from loaderd.system.mounts import IN_MEMORY, SHARED_BY_MACHINES, file_system_of
from loaderd.system.paths import absolute

CLAIMS = "claims"
FULL = errno.ENOSPC, errno.EDQUOT
# Checkpoints and logs need the disk too, so this fraction of its blocks and inodes is left, up to so many bytes.
SPARE_SHARE, SPARE_BYTES = 20, 2**30


def own_folder(chosen: str) -> str:
    """Return the folder that holds this user's cache. Nothing else in `chosen` is ever touched."""
    return os.path.join(chosen, f"v1-{os.geteuid()}")


def make(folder: str) -> None:
    """Make whatever is missing of the cache's folders. Raises OSError if another user could put entries there."""
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or S_IMODE(status.st_mode) & 0o022:
        raise PermissionError(errno.EACCES, f"{folder} is a link, or another user can write to it")
    for name in (*FOLDERS, CLAIMS):
        os.makedirs(f"{folder}/{name}", 0o700, exist_ok=True)


def checked_folder(chosen: str) -> str:
    """Return the folder's absolute path, or raise ValueError if it cannot hold a cache. A full disk may yet do so."""
    try:
        if url_scheme(chosen):
            raise OSError(errno.EINVAL, "it is a URL")
        make(folder := own_folder(chosen := absolute(os.path.expanduser(chosen))))
        if (kind := file_system_of(folder)) in SHARED_BY_MACHINES:  # another may see an entry's end before its start
            raise OSError(errno.EINVAL, f"it lies on {kind}, which other machines may write to")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno not in FULL:
            cause = f"{chosen} cannot hold the disk cache: {error.strerror}"
            raise ValueError(printable(f"{cause}. Name a folder on a local disk that you can write to.")) from None
    return chosen


def is_worth_copying(path: str, chosen: str) -> bool:
    """Whether this local file lies on another device than the cache, and not in memory."""
    with suppress(OSError):
        os.makedirs(chosen, exist_ok=True)
        return os.stat(path).st_dev != os.stat(chosen).st_dev and file_system_of(path) not in IN_MEMORY
    return False


def room_on_disk(folder: str) -> int:
    """Return the bytes that the file system can spare."""
    disk = os.statvfs(folder)
    if disk.f_favail < disk.f_files // SPARE_SHARE:
        return 0
    return max(0, disk.f_bavail * disk.f_frsize - min(SPARE_BYTES, disk.f_blocks * disk.f_frsize // SPARE_SHARE))


def default_limit(folder: str, used: int) -> int:
    """Return half of the space that would be free without the cache."""
    disk = os.statvfs(folder)
    return (disk.f_bavail * disk.f_frsize + used) // 2
