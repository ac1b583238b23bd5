"""Read the headers that lie between an archive's members."""

from loaderd.storage.file import File

# What is read at a time. It spans the headers of a few small members, and where each read is a request, of many more.
LOCAL_WINDOW_BYTES, REMOTE_WINDOW_BYTES = 8 * 2**10, 2**20


class HeaderReader:
    """Reads small pieces of a file in ascending order. Those that lie close together share a call."""

    def __init__(self, file: File) -> None:
        self._file, self._start, self._window = file, 0, b""
        self._window_bytes = REMOTE_WINDOW_BYTES if file.held_fd is None else LOCAL_WINDOW_BYTES

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or as many as there are before the file's end."""
        if not 0 <= (at := offset - self._start) <= len(self._window) - size:
            if not 0 <= offset < self._file.stat.size:
                return b""
            self._start, self._window, at = offset, self._file.read(offset, max(size, self._window_bytes)), 0
        return self._window[at : at + size]
