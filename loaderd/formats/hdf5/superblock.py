"""Find another HDF5 file that was appended to one, as by `cat`. HDF5 ignores all that follows the end it declares."""

from loaderd.formats.hdf5.files import Hdf5File

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SEARCHED_BYTES = 2**20 + len(SIGNATURE)  # padding and the next file's user block may come first
# By the superblock's version: where it gives the width of an address, and where its addresses begin.
_PLACES = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def appended_bytes(opened: Hdf5File) -> int:
    """Count the bytes after the file's end if another HDF5 file is among them. Sound files may be padded there."""
    file, start = opened.file, opened.h5.userblock_size
    block = file.read(start, 128)
    if not block.startswith(SIGNATURE) or block[8] not in _PLACES:
        return 0
    width_at, first = _PLACES[block[8]]
    width = block[width_at]
    base, _, stated_end = (int.from_bytes(block[first + n * width :][:width], "little") for n in range(3))
    end = stated_end - base + start  # a user block that was added later has moved it all
    return file.stat.size - end if SIGNATURE in file.read(end, SEARCHED_BYTES) else 0
