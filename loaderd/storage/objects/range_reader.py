"""Read a batch's ranges from a store that has many requests under way by itself."""

from contextlib import suppress

import numpy as np

from loaderd.errors import DataError
from loaderd.storage.byte_runs import by_value
from loaderd.storage.ranges.reader import ByteRanges, Pieces, RangeReader


class ObjectRangeReader(RangeReader):
    """Passes on hints and reads as they are, a whole batch in one call. The store merges and overlaps them."""

    def _hint(self, files: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        order = files.argsort(kind="stable")
        ranges = list(zip(starts[order].tolist(), (ends - starts)[order].tolist(), strict=True))
        for number, own in by_value(files[order]):
            with suppress(DataError), self.files.open(number) as file:  # reading will report it
                prefetch = file.prefetch_block if self._is_in_blocks else file.prefetch
                for start, size in ranges[own]:
                    prefetch(start, size)

    def _read_whole_files(self, ranges: ByteRanges, out: memoryview, places: np.ndarray) -> bool:
        """Fetch each file's header and data, and ask for a spare byte that must not be there."""
        length, size, spare = len(ranges.header), ranges.size, bytearray(1)
        headers = memoryview(bytearray(length * len(places)))
        buffers = [
            (headers[at * length : (at + 1) * length], out[place : place + size], spare)
            for at, place in enumerate(places.tolist())
        ]
        counts = self.files.store.read_starts([self.files.paths[number] for number in ranges.files.tolist()], buffers)
        return {*counts} <= {ranges.stored_size} and headers.obj == ranges.header * len(places)

    def _read_pieces(self, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> None:
        reads, into = self._joined(pieces, places), out.data
        files = {number: self.files.get(number) for number, _ in reads}  # an object takes nothing that closing ends
        for number, file in files.items():
            file.check_unchanged(self.files.key(number).stamp)
        self.files.store.read_all(
            [(files[number], offset, into[place:end]) for number, own in reads for offset, place, end in own]
        )
