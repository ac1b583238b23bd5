"""Packed rows a second, and the first batch after a resume, against Grain."""

import time
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np
from comparison.machine import CPUS

import loaderd as ld

from .documents import ROW, Documents, lengths_for
from .measuring import afresh, heading, medians, seconds_since, show, take_turns

BATCH_SIZE, ENDLESS = 32, 10**6  # rows; epochs
WAYS = {"with cuts": True, "whole": False}
# In times what is measured. loaderd's first epoch decodes the files, which Grain has done before its first batch.
WARM_UPS = {"Grain": 0.5, "loaderd": 2}
CHECKED_TOKENS = 2_000_000
RESUMES = {"early": 0.01, "late": 0.99}  # shares of the epoch
# Reading threads are far slower than any of these, and more workers than CPUs no faster.
GRAIN_SETTINGS = {
    f"MapDataset, {CPUS} workers": {"threads": 0, "workers": CPUS},
    "written source": {},
    f"written source, {CPUS} workers": {"workers": CPUS},
}


class LoaderdRows:
    """Batches of `tokens`, `segment_ids` and `positions`, for some epochs. Making it waits for the index."""

    def __init__(self, documents, split, batch_size, epochs):
        self._loader = ld.Loader(documents.declare().pack(ROW, split=split), batch_size, True, framework="numpy")
        self._epochs = epochs
        self.get_state, self.set_state = self._loader.state_dict, self._loader.load_state_dict
        self.close = self._loader.close
        len(self._loader)

    def __iter__(self):
        return (batch for _ in range(self._epochs) for batch in self._loader)


def grain_rows(*arguments, **setting):
    from .grain_packing import GrainRows  # so that Grain is not in loaderd's processes

    return GrainRows(*arguments, **setting)


def check(batches, documents, split):
    """Raises unless an epoch has the documents' tokens, in rightly numbered segments that are whole unless `split`."""
    segments = []
    for batch in batches:
        for tokens, ids, positions in zip(batch["tokens"], batch["segment_ids"], batch["positions"], strict=True):
            lengths = np.bincount(ids)[1:]
            numbered = np.arange(len(lengths)).repeat(lengths) + 1
            counted = np.concatenate([*map(np.arange, lengths)])
            if len(tokens) != ROW or (ids[: len(numbered)] != numbered).any() or (positions[ids > 0] != counted).any():
                raise ValueError("a row has wrong segment_ids or positions")
            segments += np.split(tokens.copy(), lengths.cumsum())[:-1]
    if not np.array_equal(np.sort(np.concatenate(segments)), np.sort(np.concatenate(documents))):
        raise ValueError("an epoch has other tokens than the documents")
    if not split and Counter(map(bytes, segments)) != Counter(map(bytes, documents)):
        raise ValueError("an epoch has other segments than the documents")


def check_an_epoch(contestant, documents, split):
    with closing(contestant(documents, split, BATCH_SIZE, 1)) as rows:
        check(rows, documents.load(), split)


def rows_per_second(contestant, documents, split, warm_up_s, seconds):
    with closing(contestant(documents, split, BATCH_SIZE, ENDLESS)) as rows:
        batches = iter(rows)
        for _ in islice(batches, 2 * CPUS):  # until every worker has started
            pass
        for span_s in warm_up_s, seconds:
            began, count = time.perf_counter(), 0
            while seconds_since(began) < span_s:
                count += len(next(batches)["tokens"])
        return count / seconds_since(began)


def race(documents, few, split, options):
    """Grain tries each setting once, and takes turns with loaderd in its fastest. Both are checked on `few`."""

    def turn(name, contestant):
        return partial(rows_per_second, contestant, documents, split, WARM_UPS[name] * options.seconds, options.seconds)

    tuned = {name: partial(grain_rows, **setting) for name, setting in GRAIN_SETTINGS.items()}
    trials = {name: afresh(turn("Grain", contestant)) for name, contestant in tuned.items()}
    for name, rate in trials.items():
        show(f"  a trial of Grain: {name}", rate, form=",.0f")
    contestants = {"Grain": tuned[max(trials, key=trials.get)], "loaderd": LoaderdRows}
    for contestant in contestants.values():
        afresh(check_an_epoch, contestant, few, split)
    return take_turns({name: turn(name, contestant) for name, contestant in contestants.items()}, options.rounds)


def report_rates(folder, corpora, options):
    for profile, documents in corpora.items():
        few = Documents(folder / f"few-{profile}", documents.format).write(lengths_for(profile, CHECKED_TOKENS))
        for way, split in WAYS.items():
            heading(f"Rows of {ROW} a second, {profile} documents, {way}", "median", "slowest", "fastest")
            rates = race(documents, few, split, options)
            for name, each in rates.items():
                show(name, np.median(each), min(each), max(each), form=",.0f")
            show(
                "loaderd against Grain", f"{np.median(rates['loaderd']) / np.median(rates['Grain']):.1f}x", target="10x"
            )


def save_states(contestant, documents, split):
    """For each place to resume at, a state and the tokens that follow it."""
    with closing(contestant(documents, split, BATCH_SIZE, 1)) as rows:
        states, following = [], []
        for batch in rows:
            states.append(rows.get_state())
            following.append(batch["tokens"][0].copy())
    steps = {place: int(share * (len(states) - 1)) for place, share in RESUMES.items()}
    return {place: (states[step], following[step + 1]) for place, step in steps.items()}


def resume(contestant, documents, split, state, expected):
    began = time.perf_counter()
    with closing(contestant(documents, split, BATCH_SIZE, 1)) as rows:
        made = time.perf_counter()
        rows.set_state(state)
        batch = next(iter(rows))
        seconds = {"from the state": seconds_since(made), "with its start": seconds_since(began)}
        if not np.array_equal(batch["tokens"][0], expected):
            raise ValueError("the resumed loader gives another batch")
    return seconds


def report_resuming(documents, options):
    """Grain has no workers here, whose start would count against it. Its own start loads all documents."""
    heading("The first packed rows after a resume, s", *RESUMES)
    for way, split in WAYS.items():
        for name, contestant in {"Grain": grain_rows, "loaderd": LoaderdRows}.items():
            saved = afresh(save_states, contestant, documents, split)
            calls = {place: partial(resume, contestant, documents, split, *each) for place, each in saved.items()}
            places = [*map(medians, take_turns(calls, options.rounds).values())]
            for span in places[0]:
                show(f"{name}, {way}, {span}", *(seconds[span] for seconds in places), form=".3f")
