"""What a mixture of many sources and positions costs, and how well each rank sees its shares."""

import operator
import time
from functools import partial, reduce
from itertools import islice

import numpy as np
import psutil

import loaderd as ld

from .measuring import afresh, heading, medians, seconds_since, show, take_turns

SOURCE_ROWS, WIDTH, BATCH_SIZE = 1000, 64, 64
SMALL_SIZE = 10**6
RESUMES = {"early": 0.001, "middle": 0.5, "late": 0.999}  # shares of the epoch
WINDOW, LISTED = 10_000, 20_000  # of each rank's samples: those that are counted at a time, and all
MB = 1e6


def write(folder, count):
    folder.mkdir()
    rows = np.arange(count * SOURCE_ROWS, dtype=np.int32).repeat(WIDTH).reshape(count, SOURCE_ROWS, WIDTH)
    for number, source in enumerate(rows):
        np.save(folder / f"{number}.npy", source)
    return [ld.dataset(x=ld.npy(f"{number}.npy").rows(), root=folder) for number in range(count)]


def zipf(count):
    return 1 / np.arange(1, count + 1)


def open_loader(sources, size, **keywords):
    """On a mixture of that size, or with None on the same sources added."""
    data = reduce(operator.add, sources) if size is None else ld.mix(sources, zipf(len(sources)), size=size)
    return ld.Loader(data, BATCH_SIZE, shuffle=True, framework="numpy", **keywords)


def pss_mb():
    this = psutil.Process()
    return sum(process.memory_full_info().pss for process in (this, *this.children(recursive=True))) / MB


def run(sources, size, seconds):
    began = time.perf_counter()
    with open_loader(sources, size) as loader:
        len(loader)  # which waits for the index
        indexed = time.perf_counter()
        next(batches := endless(loader))
        figures = {"first batch, s": seconds_since(began), "  of that, after len(loader)": seconds_since(indexed)}
        figures["PSS at the first batch, MB"] = pss_mb()
        for halves in 1, 2:
            began, samples = time.perf_counter(), 0
            while seconds_since(began) < seconds / 2:
                samples += len(next(batches)["x"])
            rate = samples / seconds_since(began)
            figures[f"PSS after {halves * seconds / 2:g} s, MB"] = pss_mb()
        return figures | {"samples a second": rate}


def endless(loader):
    while True:
        yield from loader


def save_states(sources, size):
    """For each place to resume at, a state and the batch that follows it."""
    saved = {}
    with open_loader(sources, size) as loader:
        for place, share in RESUMES.items():
            loader.set_epoch(0, skip_batches=int(share * (len(loader) - 2)))
            next(batches := iter(loader))
            saved[place] = loader.state_dict(), next(batches)["x"].copy()
    return saved


def resume(sources, size, state, expected):
    with open_loader(sources, size) as loader:
        len(loader)
        began = time.perf_counter()
        loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds = seconds_since(began)
        if not np.array_equal(batch["x"], expected):
            raise ValueError("the resumed loader gives another batch")
    return seconds


def largest_deviation(drawn, shares, window):
    """How far any source's share of any `window` consecutive draws is from its own."""
    count, last = len(drawn), len(drawn) - window
    keys = np.sort(drawn * count + np.arange(count))
    # A source's count is greatest in a window that starts at one of its draws, and least in one that starts just after.
    sources = np.r_[drawn, drawn, np.arange(len(shares))]
    starts = sources * count + np.r_[np.arange(count), np.arange(count) + 1, np.zeros(len(shares), int)].clip(max=last)
    counts = keys.searchsorted(starts + window) - keys.searchsorted(starts)
    return abs(counts / window - shares[sources]).max()


def listed(data, count, rank, world_size):
    """The sources of a rank's first samples."""
    with ld.Loader(data, BATCH_SIZE, True, rank=rank, world_size=world_size, framework="numpy") as loader:
        return np.fromiter(islice(loader.sampler, count), np.int64, count) // SOURCE_ROWS


def deviation_over_worlds(sources, weights, size, largest_world):
    """The largest that a world's first or last rank sees. Ranks take turns at one order, so it is listed once."""
    data, shares = ld.mix(sources, weights, size=size), weights / weights.sum()
    order = listed(data, LISTED * largest_world, 0, 1)
    if not np.array_equal(
        listed(data, LISTED, largest_world - 1, largest_world), order[largest_world - 1 :: largest_world]
    ):
        raise ValueError("a rank's samples are not its turns at the order")
    ranks = (order[rank::world][:LISTED] for world in range(1, largest_world + 1) for rank in {0, world - 1})
    return max(largest_deviation(drawn, shares, WINDOW) for drawn in ranks)


def report(folder, options):
    sources, size = write(folder / "sources", options.sources), options.size
    sizes = {"added with +": None, f"size={SMALL_SIZE:.0e}": SMALL_SIZE, f"size={size:.0e}": size}
    calls = {name: partial(run, sources, each, 4 * options.seconds) for name, each in sizes.items()}
    from_nothing = afresh(run, sources, size, options.seconds)["first batch, s"]  # which saves the scans for the rest
    added, *mixed = map(medians, take_turns(calls, options.rounds).values())
    heading(f"A mixture of {len(sources):,} sources", *sizes)
    show("first batch with no scan saved, s", "", "", from_nothing, form=".2f")
    for name in added:
        show(name, added[name], *(each[name] for each in mixed), form=",.2f" if added[name] < 50 else ",.0f")
    beyond = (each["first batch, s"] - added["first batch, s"] for each in mixed)
    show("first batch, beyond that of +, s", "", *beyond, form=".2f", target="under 1")

    calls = {
        place: partial(resume, sources, size, *saved) for place, saved in afresh(save_states, sources, size).items()
    }
    heading("Resuming it", *calls)
    seconds = map(np.median, take_turns(calls, options.rounds).values())
    show("from load_state_dict to the first batch, s", *seconds, form=".3f", target="under 1")

    # The nearer a share is to a half, the further chance takes it.
    weights = {"weights 1/n": zipf(len(sources)), "one has half": np.r_[len(sources) - 1, np.ones(len(sources) - 1)]}
    heading(f"Shares in {WINDOW:,} samples, worlds of 1 to {options.world}", *weights)
    points = (100 * afresh(deviation_over_worlds, sources, each, size, options.world) for each in weights.values())
    show("largest deviation, points", *points, form=".2f", target="under 2")
