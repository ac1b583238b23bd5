"""Grain's packing, of documents that are already in memory. Grain has no reader that can shuffle these files."""

import grain
import numpy as np
from comparison.machine import keep_freed_memory
from grain.experimental import ConcatThenSplitIterDataset, FirstFitPackIterDataset

from .documents import ROW

BINS = 128  # fewer are no quicker and leave rows emptier. More are slower, and so is best fit
NAMES = {"tokens": "tokens", "tokens_segment_ids": "segment_ids", "tokens_positions": "positions"}


class GrainRows:
    """Like `packed_rows.LoaderdRows`. With a number of `threads`, a `MapDataset` takes the written source's place."""

    def __init__(self, documents, split, batch_size, epochs, workers=0, threads=None):
        if threads is None:
            source = _Shuffled(documents, epochs)
        else:
            shuffled = grain.MapDataset.source(_Loaded(documents)).shuffle(seed=0).repeat(epochs)
            source = shuffled.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=32 * threads))
        if split:
            rows = ConcatThenSplitIterDataset(source, length_struct={"tokens": ROW})
        else:
            rows = FirstFitPackIterDataset(source, length_struct={"tokens": ROW}, num_packing_bins=BINS)
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=4)
        self._batches = iter(rows.batch(batch_size).mp_prefetch(options))

    def __iter__(self):
        return ({NAMES[name]: array for name, array in batch.items()} for batch in self._batches)

    def get_state(self):
        return self._batches.get_state()

    def set_state(self, state):
        self._batches.set_state(state)

    def close(self):
        self._batches.close()


def _elements(documents):
    keep_freed_memory()
    return [{"tokens": tokens} for tokens in documents.load()]


class _Loaded:
    """A source for a `MapDataset`, the way that Grain's guides take. Each worker loads it for itself."""

    def __init__(self, documents):
        self._documents, self._elements = documents, _elements(documents)

    def __reduce__(self):
        return _Loaded, (self._documents,)

    def __len__(self):
        return len(self._elements)

    def __getitem__(self, number):
        return self._elements[number]


class _Shuffled(grain.IterDataset):
    """A source that is written for speed. A `MapDataset` costs more for each document than packing it does."""

    def __init__(self, documents, epochs):
        super().__init__()
        self._documents, self._epochs, self._share = documents, epochs, slice(None)

    def set_slice(self, share, sequential_slice=False):
        self._share = share

    def __iter__(self):
        elements = _elements(self._documents)
        order = np.random.default_rng(0).permutation(len(elements))[self._share]
        return _InTurn([elements[number] for number in order], self._epochs)


class _InTurn(grain.DatasetIterator):
    def __init__(self, elements, epochs):
        super().__init__()
        self._elements, self._position, self._end = elements, 0, epochs * len(elements)

    def __next__(self):
        if self._position == self._end:
            raise StopIteration
        self._position += 1
        return self._elements[(self._position - 1) % len(self._elements)]

    def get_state(self):
        return {"position": self._position}

    def set_state(self, state):
        self._position = state["position"]
