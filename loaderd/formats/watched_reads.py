"""Read for a library that calls back, and that would take a failed read for the file's end or for damage."""

from loaderd.storage.file import File


class WatchedReads:
    """Reads a file inside a `with` block, whose end raises the first failure, whatever the library made of it."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._failure: Exception | None = None

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out`, with zeros after a failure. An exception would be lost in C code, or even crash it."""
        try:
            if not self._failure:
                return self._file.read_into(offset, out)
        except Exception as failure:
            self._failure = failure
        out[:] = bytes(len(out))
        return None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        failure, self._failure = self._failure, None
        if failure and (kind is None or issubclass(kind, Exception)):
            raise failure
