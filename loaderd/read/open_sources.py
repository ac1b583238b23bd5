"""Keep recently used files open in their format's library, within limits on descriptors and memory."""

from collections import OrderedDict

from loaderd.formats.opening import open_source
from loaderd.formats.source import Source
from loaderd.protocol.declaration import FileField
from loaderd.storage.file import MemoryFile
from loaderd.storage.open_files import FileKey, is_crowded
from loaderd.system.limits import available_memory

SOURCE_LIMIT = 16  # a library's open file can hold megabytes of caches
HIGH_LOAD = 0.75  # the share of the process's descriptors beyond which no further source stays open
# Whole decoded files are kept for their other rows, up to a fraction of the available memory and within these bounds.
RETAINED_SHARE, LEAST_RETAINED_BYTES, RETAINED_BYTES = 8, 16 * 2**20, 512 * 2**20


class OpenSources:
    """A least-recently-used cache of Sources."""

    def __init__(self) -> None:
        self._limit = SOURCE_LIMIT
        self._sources: OrderedDict[tuple[FileKey, str, str], Source] = OrderedDict()

    def get(self, spec: FileField, file: FileKey, snapshot: MemoryFile | None = None) -> Source:
        """Return the file's source, which stays open until the next call. A new one reads `snapshot`, if given."""
        key = file, spec.format, repr(spec.options)
        if key not in self._sources:
            while len(self._sources) >= self._limit or self._retains_too_much():
                self._sources.popitem(last=False)[1].close()
            self._sources[key] = open_source(spec.format, file.path, spec.options, snapshot)
            if is_crowded(self._sources[key].file, HIGH_LOAD):
                self._limit = max(1, len(self._sources) - 1)
        self._sources.move_to_end(key)
        return self._sources[key]

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()
        self._limit = SOURCE_LIMIT

    def _retains_too_much(self) -> bool:
        """Return whether the open sources hold too much decoded data.

        Each worker takes a share of what the others have left, so together they never take it all.
        """
        retained = sum(source.retained_bytes for source in self._sources.values())
        return retained > LEAST_RETAINED_BYTES and retained > min(RETAINED_BYTES, available_memory() // RETAINED_SHARE)
