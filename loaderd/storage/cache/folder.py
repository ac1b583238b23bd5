"""Make the cache's own folder inside the one that the user names, and find how much it may still grow."""

import errno
import os
from stat import S_IMODE, S_ISDIR

from loaderd.errors import printable
from loaderd.storage.cache.entries import FOLDERS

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


def check_usable(chosen: str) -> None:
    """Raise ValueError unless a cache can be kept in this folder. A full disk passes, since that may change."""
    try:
        make(folder := own_folder(chosen))
        os.close(os.open(f"{folder}/ledger", os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        if error.errno not in FULL:
            cause = f"{chosen} cannot hold the disk cache: {error.strerror}"
            raise ValueError(printable(f"{cause}. Name a folder on a local disk that you can write to.")) from None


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
