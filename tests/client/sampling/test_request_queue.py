"""The queue of planned requests: what is planned when, what is sent, and what outlives an interrupt."""

import gc
import weakref
from itertools import count, islice

import pytest

import loaderd as ld
from loaderd.protocol.messages import Cancel, Fill
from loaderd.protocol.requests import Bundle
from loaderd_client.sampling.sharded_plan import ShardedPlan
from loaderd_client.transport import bundling
from loaderd_client.transport.connection import Connection
from loaderd_client.transport.feed import DaemonFeed
from support import numbered, numbers_in


@pytest.fixture
def sent(monkeypatch):
    messages, send = [], Connection.send
    monkeypatch.setattr(Connection, "send", lambda self, message: (messages.append(message), send(self, message)))
    return messages


@pytest.mark.parametrize("most_batches", [64, 1], ids=["bundled", "singly"])
def test_the_next_pass_carries_on_with_what_was_read_ahead(tmp_path, address, monkeypatch, sent, most_batches):
    monkeypatch.setattr(bundling, "BUNDLE_BATCHES", most_batches)
    planned, requests = [], ShardedPlan.requests
    monkeypatch.setattr(ShardedPlan, "requests", lambda *given: (planned.append(given[2]), requests(*given))[1])
    with ld.Loader(numbered(tmp_path, 50), 4, True, address=address, framework="numpy") as loader:
        for epoch in range(4):
            assert sorted(numbers_in(loader)) == list(range(50))
            bundles = [Bundle.from_bytes(message.request) for message in sent if isinstance(message, Fill)]
            asked = [request for bundle in bundles for request in bundle.requests]
            assert asked[-1].epoch > epoch
    assert not any(isinstance(message, Cancel) for message in sent)
    places = [(request.epoch, position) for request in asked for position in request.positions]
    assert places == [divmod(number, 50) for number in range(len(places))]
    assert planned == list(range(len(planned)))


@pytest.mark.parametrize(("num_workers", "ahead"), [(0, 1), (1, 3)])
def test_a_sampler_is_drawn_from_once_and_no_further_than_the_read_ahead(tmp_path, num_workers, ahead):
    drawn = []
    sampler = (drawn.append(number) or number for number in count())
    with ld.Loader(numbered(tmp_path, 50), 2, sampler=sampler, num_workers=num_workers, framework="numpy") as loader:
        for done, batch in enumerate(islice(loader, 10), 1):
            assert numbers_in([batch]) == [2 * done - 2, 2 * done - 1]
            assert len(drawn) == 2 * (done + ahead)


@pytest.mark.parametrize("at", range(8))
def test_an_interrupt_at_any_draw_loses_neither_a_batch_nor_the_epoch(tmp_path, address, at):
    interrupts = [KeyboardInterrupt]

    class Interrupted:
        def __iter__(self):
            for number in range(8):
                if number == at and interrupts:
                    raise interrupts.pop()
                yield from [number] * (number < 7)

    with ld.Loader(numbered(tmp_path, 7), 2, sampler=Interrupted(), address=address, framework="numpy") as loader:
        batches, seen = iter(loader), []
        with pytest.raises(KeyboardInterrupt):
            seen.extend(batches)
        assert numbers_in([*seen, *batches]) == list(range(7))
        assert loader.state_dict()["epoch"] == 1


def test_an_interrupt_while_the_pass_ends_does_not_lose_its_last_batch(tmp_path, address, monkeypatch):
    def interrupted(self):
        monkeypatch.setattr(DaemonFeed, "end_pass", end_pass)
        raise KeyboardInterrupt

    with ld.Loader(numbered(tmp_path, 7), 2, address=address, framework="numpy") as loader:
        seen, end_pass = [next(batches := iter(loader))], DaemonFeed.end_pass
        monkeypatch.setattr(DaemonFeed, "end_pass", interrupted)
        with pytest.raises(KeyboardInterrupt):
            seen.extend(batches)
        assert numbers_in([*seen, *batches]) == list(range(7))


@pytest.mark.parametrize("sampler", [None, [0, 1, 2, 3, "no index"]], ids=["next epoch", "waiting error"])
def test_what_was_read_ahead_does_not_keep_the_loader_alive(tmp_path, address, sampler):
    loader = ld.Loader(numbered(tmp_path, 4), 2, sampler=sampler, address=address, framework="numpy")
    state = weakref.ref(loader._state)
    gc.disable()
    try:
        assert numbers_in(islice(loader, 2)) == [0, 1, 2, 3]
        del loader
        assert state() is None
    finally:
        gc.enable()
