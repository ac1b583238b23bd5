"""What every order promises to ranks and to a resumed run, tested on the plans alone."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderd.order.epoch import samples_at
from loaderd.protocol.requests import Order, Outline
from loaderd_client.sampling.own_order import OwnOrder
from loaderd_client.sampling.plan import Shard

KINDS = ["weights", "mixture", "buckets", "buckets, tokens", "buckets, mixture", "buckets, tokens, mixture"]
KINDS += ["buckets, tokens, weights"]
EACH_KIND = pytest.mark.parametrize("kind", KINDS)
QUICK = settings(max_examples=20)
WORLDS = st.integers(1, 7)
RUNS = st.tuples(st.integers(1, 300), st.integers(1, 9), st.integers(0, 99), st.booleans())


@dataclass
class Run:
    kind: str
    count: int
    batch_size: int
    seed: int
    shuffle: bool
    max_tokens: int = 2000

    def __post_init__(self):
        generator = np.random.default_rng(self.seed)
        self.lengths = generator.lognormal(5, 1, self.count).astype(int).clip(0, self.max_tokens)
        self.weights = generator.random(self.count) + 0.01 if "weights" in self.kind else None
        self.sources = np.array([n for n in (self.count // 3, self.count - self.count // 3) if n])
        self.order = Order(self.count + 5 * ("mixture" in self.kind), self.seed, self.shuffle)

    def plan(self, rank=0, world=1, *, drop_last=False, equal_steps=True):
        is_mixture = "mixture" in self.kind
        own = OwnOrder(
            self.weights,
            (1.0, 2.0)[: len(self.sources)] if is_mixture else None,
            self.lengths if "buckets" in self.kind else None,
            None,
            self.max_tokens if "tokens" in self.kind else None,
        )
        shard = Shard(self.batch_size, drop_last, rank, world, equal_steps)
        return own.plan(shard, None, self.order.size, Outline(self.sources if is_mixture else None))

    def steps(self, plan, cursor=0, epoch=1):
        """Each batch's samples, and the cursor after it."""
        return [(self._samples(plan, each.request), each.cursor) for each in plan.requests(self.order, epoch, cursor)]

    def samples(self, world=1, cursor=0, steps=None, epoch=1, **keywords):
        ranks = (self.steps(self.plan(rank, world, **keywords), cursor, epoch)[:steps] for rank in range(world))
        return Counter(chain.from_iterable(batch for own in ranks for batch, _ in own))

    def _samples(self, plan, request):
        order_of = samples_at if request.indices else plan.drawn.samples_at
        return request.indices or order_of(self.order, request.epoch, np.array(request.positions)).tolist()


@EACH_KIND
@QUICK
@given(RUNS, WORLDS, st.booleans())
def test_ranks_take_equal_steps_and_as_many_as_the_length_says(kind, numbers, world, drop_last):
    run = Run(kind, *numbers)
    plans = [run.plan(rank, world, drop_last=drop_last) for rank in range(world)]
    steps = [run.steps(plan) for plan in plans]
    assert len({*map(len, steps), *(plan.length(run.order, 1) for plan in plans)}) == 1
    assert len({tuple(cursor for _, cursor in own) for own in steps}) == 1
    assert all(0 < len(batch) <= run.batch_size for own in steps for batch, _ in own)
    whole, taken = run.samples(), run.samples(world, drop_last=drop_last)
    if drop_last:
        assert taken <= whole and whole.total() - taken.total() < world * run.batch_size
        assert "tokens" in kind or all(len(batch) == run.batch_size for own in steps for batch, _ in own)
    else:
        assert whole <= taken and taken.total() - whole.total() < world


@EACH_KIND
@QUICK
@given(RUNS, WORLDS, st.booleans())
def test_without_equal_steps_the_length_holds_and_no_sample_is_added(kind, numbers, world, drop_last):
    run = Run(kind, *numbers)
    for plan in (run.plan(rank, world, drop_last=drop_last, equal_steps=False) for rank in range(world)):
        assert plan.length(run.order, 1) == len(run.steps(plan))
    assert run.samples(world, equal_steps=False) == run.samples()
    assert run.samples().total() == run.order.size


@EACH_KIND
@QUICK
@given(RUNS, WORLDS, st.booleans(), st.data())
def test_a_resume_equals_the_unbroken_run(kind, numbers, world, drop_last, data):
    run, rank = Run(kind, *numbers), data.draw(st.integers(0, world - 1))
    steps = run.steps(plan := run.plan(rank, world, drop_last=drop_last))
    for done in range(1, len(steps), 1 + len(steps) // 6):
        assert plan.cursor_after(run.order, 1, done) == steps[done - 1][1] <= run.order.size
        assert run.steps(run.plan(rank, world, drop_last=drop_last), steps[done - 1][1]) == steps[done:]
    assert not run.steps(plan, plan.cursor_after(run.order, 1, len(steps) + 1))


@EACH_KIND
@QUICK
@given(RUNS, WORLDS, WORLDS, st.floats(0, 1))
def test_with_another_world_size_each_remaining_sample_comes_once(kind, numbers, before, after, progress):
    run = Run(kind, *numbers)
    done = int(progress * (run.plan(0, before).length(run.order, 1) - 1))
    cursor = run.plan(0, before).cursor_after(run.order, 1, done)
    assert run.samples(before, steps=done) + run.samples(after, cursor, equal_steps=False) == run.samples()


@pytest.mark.parametrize("kind", KINDS[2:])
def test_buckets_regroup_an_epoch_of_several_windows_and_pad_little(kind):
    run = Run(kind, 20_000, 8, 0, True, max_tokens=8000)
    steps = run.steps(plan := run.plan())
    drawn = Run(kind.split(", ")[-1], 20_000, 8, 0, True) if kind.endswith(("mixture", "weights")) else None
    assert run.samples() == (drawn.samples() if drawn else Counter(range(20_000)))
    lengths = [run.lengths[batch] for batch, _ in steps]
    padded = np.array([len(own) * own.max() for own in lengths])
    assert sum(map(sum, lengths)) / padded.sum() > 0.95
    assert "tokens" not in kind or padded.max() <= 8000
    assert abs(np.corrcoef(np.arange(len(lengths)), list(map(max, lengths)))[0, 1]) < 0.15
    for done in (1024, 1025, len(steps) - 1):
        assert plan.cursor_after(run.order, 1, done) == steps[done - 1][1]
        assert run.steps(run.plan(), steps[done - 1][1]) == steps[done:]
    shared = [run.steps(run.plan(rank, 3, equal_steps=False)) for rank in range(3)]
    assert [each[0] for step in zip_longest(*shared) for each in step if each] == [batch for batch, _ in steps]


@pytest.mark.parametrize("kind", ["buckets", "buckets, tokens"])
def test_each_epoch_has_as_many_batches_but_other_ones(kind):
    run = Run(kind, 5003, 16, 0, True)
    first, second = ({frozenset(batch) for batch, _ in run.steps(run.plan(), epoch=epoch)} for epoch in (0, 1))
    assert len(first) == len(second) and len(first & second) < len(first) / 2


def test_drop_last_leaves_out_other_samples_in_each_epoch():
    run = Run("buckets", 1003, 10, 0, True)
    dropped = [{*range(1003)} - {*run.samples(epoch=epoch, drop_last=True)} for epoch in range(4)]
    assert len(set().union(*dropped)) == 12


def test_unshuffled_buckets_go_from_long_to_short_whatever_the_seed():
    run = Run("buckets", 500, 10, 0, False)
    lengths = run.lengths[[index for batch, _ in run.steps(run.plan()) for index in batch]]
    assert (lengths[1:] <= 1.04 * lengths[:-1]).all()
    assert list(run.plan().indices(Order(500, 1), 5)) == list(run.plan().indices(run.order, 0))


def test_weights_are_kept_to_and_zero_is_never_drawn():
    weights = np.tile([0, 1e-3, 3e-3, 0, 6e-3], 20_000)
    plan = OwnOrder(weights, None, None, None, None).plan(Shard(1, False, 0, 1, True), None, 100_000, Outline())
    first, second = (np.array(list(plan.indices(Order(100_000, 0, True), epoch))) for epoch in (0, 1))
    shares = np.bincount(first % 5) / len(first)
    assert shares == pytest.approx([0, 0.1, 0.3, 0, 0.6], abs=0.005) and shares[0] == shares[3] == 0
    assert np.bincount(first // 10_000) == pytest.approx([10_000] * 10, rel=0.04)
    assert (first != second).mean() > 0.99
