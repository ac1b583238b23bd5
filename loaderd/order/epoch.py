"""An epoch's global order: sequential, an exact shuffle, or a shuffle of blocks."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from loaderd.order.permutation import derive, permute
from loaderd.protocol.requests import Order

LANES = 64
MIXED_BLOCKS = 256  # from here on, batches are about as varied as under an exact shuffle
BLOCK_BYTES = 256 * 2**10  # large enough for a disk's full throughput
MOST_LANE_BLOCKS = 16  # a rank sees only its own lanes, and should still mix many blocks
LANE_BYTES = MOST_LANE_BLOCKS * BLOCK_BYTES  # what is being mixed must stay in memory, so of larger blocks it is fewer

SamplesAt = Callable[[Order, int, np.ndarray], np.ndarray]  # as `samples_at`
Stream = tuple[int | np.ndarray, ...]  # what tells one shuffle from another, such as a seed and an epoch


class Purpose(IntEnum):
    """What a random stream is for. It goes into the key, so that streams which share a seed are independent."""

    SHUFFLE = 0
    LANE = 1
    ROTATION = 2
    WINDOW = 3
    SPLIT = 4
    USER_CODE = 5
    DRAW = 6
    BUCKET = 7
    BATCHES = 8
    PACKING = 9


def samples_at(order: Order, epoch: int, positions: np.ndarray) -> np.ndarray:
    """Return the index of the sample at each of an epoch's `positions`. Those past its end wrap around."""
    positions = np.asarray(positions % order.size)
    return shuffled(order, positions, order.size, (order.seed, epoch)) if order.shuffle else positions


def shuffled(order: Order, positions: np.ndarray, size: int | np.ndarray, stream: Stream) -> np.ndarray:
    """Map positions through a shuffle of range(size), in the order's blocks. Each may have its own size and stream."""
    if order.block_length == 1:
        return permute(positions, size, derive(Purpose.SHUFFLE, *stream))
    return _in_shuffled_blocks(order, _place_in_lanes(order, positions, size, stream), size, stream)


def choose_blocks(count: int, bytes_per_sample: int, chunk_length: int) -> tuple[int, int]:
    """Choose the samples in a block, and the blocks that a lane mixes at a time, for block order.

    A block is a whole number of the `chunk_length` samples that are decoded together, unless that leaves the dataset
    too few blocks to mix.
    """
    chunk_bytes = max(1, bytes_per_sample) * chunk_length
    length = max(1, min(chunk_length * max(1, BLOCK_BYTES // chunk_bytes), count // MIXED_BLOCKS))
    affordable = LANE_BYTES // max(1, length * bytes_per_sample)
    return length, min(max(affordable, MIXED_BLOCKS // LANES), MOST_LANE_BLOCKS)


def _place_in_lanes(order: Order, positions: np.ndarray, size: int | np.ndarray, stream: Stream) -> np.ndarray:
    """Map positions to places in the sequence of shuffled blocks.

    Positions go to the lanes in turn. Each lane owns one stretch of that sequence, and shuffles it one window of
    `lane_blocks` blocks at a time.
    """
    turn, lane = np.divmod(positions, LANES)
    share, longer_lanes = size // LANES, size % LANES
    lane_start, lane_length = lane * share + np.minimum(lane, longer_lanes), share + (lane < longer_lanes)
    width = order.block_length * order.lane_blocks
    # Lanes change windows at different times, which spreads the reading. Odd ends join their neighbours.
    stagger = lane * width // LANES
    last = np.maximum((lane_length - stagger) // width - 1, 0)
    window = np.clip((turn - stagger) // width, 0, last)
    start = np.where(window == 0, 0, stagger + window * width)
    stop = np.where(window == last, lane_length, stagger + (window + 1) * width)
    key = derive(Purpose.LANE, *stream, lane, window)
    places: np.ndarray = lane_start + start + permute(turn - start, stop - start, key)
    return places


def _in_shuffled_blocks(order: Order, places: np.ndarray, size: int | np.ndarray, stream: Stream) -> np.ndarray:
    """Return the sample at each place of the sequence in which whole blocks are shuffled."""
    whole_blocks = np.atleast_1d(size // order.block_length)
    # The incomplete last block is not permuted; turning the whole sequence moves it about.
    turned_by = (derive(Purpose.ROTATION, *stream) % (whole_blocks + 1).astype(np.uint64)).astype(np.int64)
    block, within = np.divmod((places + turned_by * order.block_length) % size, order.block_length)
    whole = block < whole_blocks
    moved = permute(block * whole, np.maximum(whole_blocks, 1), derive(Purpose.SHUFFLE, *stream))
    samples: np.ndarray = np.where(whole, moved, block) * order.block_length + within
    return samples
