"""The Loader: its arguments, its epochs and its position."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, Self

from loaderd.protocol.job import BATCH_LIMIT, Order, Settings
from loaderd_client import options
from loaderd_client.checks import one_of, whole
from loaderd_client.feed import DaemonFeed, Feed, Job
from loaderd_client.passes import Pass
from loaderd_client.plans import Dealing, Plan, Sampling, Share, Streaming
from loaderd_client.ring import Step
from loaderd_client.state import State
from loaderd_client.stats import Recorder, Stats

if TYPE_CHECKING:
    from loaderd.worker.user_code import UserCode

DECLARED_PREFETCH = 3  # for each worker: one batch being filled, one asked of the disk, one on its way
USER_CODE_PREFETCH = 2
# Nothing tells how large a map-style dataset's samples are, so its blocks have a fixed length.
USER_BLOCK_LENGTH, USER_LANE_BLOCKS, USER_LEAST_BLOCKS = 64, 16, 1024


class Loader:
    """Batches of a declared dataset, a map-style dataset, an IterableDataset or a generator function.

    A batch stays valid for as long as anything refers to it. One thread at a time may use a loader.
    The keywords are described in docs/loader.md.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | Literal["blocks"] | None = False,
        *,
        seed: int | None = None,
        num_workers: int | None = None,
        output: Any = None,
        framework: Literal["torch", "numpy"] = "torch",
        device: Any = None,
        pad: Any = None,
        transform: Callable[[Any], Any] | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        equal_steps: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        max_worker_growth: int | str | None = None,
        address: str | os.PathLike[str] | None = None,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        timeout: float = 0,
        generator: Any = None,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        in_order: bool = True,
        pin_memory_device: str = "",
    ) -> None:
        self.dataset, self.drop_last, self.batch_sampler, self.collate_fn = (
            dataset,
            drop_last,
            batch_sampler,
            collate_fn,
        )
        self.batch_size = None if batch_sampler is not None else batch_size
        self._kind = kind = options.kind_of(dataset)
        self._shuffle = one_of("shuffle", shuffle or False, (False, True, "blocks"))
        self._sampler = sampler if batch_sampler is None else batch_sampler
        is_stream = kind in ("iterable", "generator")
        options.check_sampling(is_stream, batch_size, self._shuffle, drop_last, sampler, batch_sampler)
        options.check_batching(
            dataset, batch_size is not None or batch_sampler is not None, output, pad, transform, collate_fn
        )
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}")

        shards_itself = self._sampler is not None or kind == "iterable"
        ranks = options.choose_ranks(distributed, rank, world_size, shards_itself=shards_itself)
        own_rank, world = ranks or (options.ranks_of_run() if shards_itself else None) or (0, 1)
        size = 1 if batch_size is None else whole("batch_size", batch_size, least=1)
        if size > BATCH_LIMIT:
            raise ValueError(f"batch_size {size:,} is over the limit of {BATCH_LIMIT:,}")
        self.num_workers = options.choose_workers(num_workers, kind)
        self._plan = self._make_plan(Share(size, bool(drop_last), own_rank, world, bool(equal_steps)))
        self._seed = options.choose_seed(seed, generator, is_distributed=ranks is not None)
        self._delivery_options = framework, device, pin_memory

        code: UserCode | None = None
        if kind != "declared" or transform or collate_fn or worker_init_fn:
            from loaderd.worker import user_code

            shard = options.generator_keywords(dataset, ranks) if kind == "generator" else {}
            code = user_code.UserCode(
                kind, dataset, transform, collate_fn, worker_init_fn, self.num_workers, own_rank, shard, bool(drop_last)
            )
            if self.num_workers and worker_init_fn is None:
                options.warn_of_stored_generators(dataset, transform)
        settings = Settings(
            output,
            pad,
            batched=batch_size is not None or batch_sampler is not None,
            skip_errors=one_of("on_error", on_error, ("raise", "skip")) == "skip",
            max_growth=options.choose_growth(max_worker_growth, self.num_workers),
        )
        default_prefetch = USER_CODE_PREFETCH if kind != "declared" else DECLARED_PREFETCH
        self._job = Job(
            dataset._declaration if kind == "declared" else None,
            code,
            settings,
            size,
            self.num_workers,
            default_prefetch if prefetch_factor is None else whole("prefetch_factor", prefetch_factor, least=1),
            float(timeout),
            options.choose_address(address, has_code=code is not None, workers=self.num_workers),
            bool(persistent_workers),
            options.start_method(multiprocessing_context),
        )

        self._position = self._next_start = (0, 0)  # each an epoch and a cursor
        self._saved_blocks: tuple[int, int] | None = None
        self._recorder = Recorder()
        self._is_closed = False
        self._feed: Feed | None = None
        self._current_pass: weakref.ref[Pass] | None = None
        self._finalizer: Callable[[], object] | None = None
        self._open_feed()

    def __iter__(self) -> Iterator[Any]:
        self._open_feed()
        return Pass(self)

    def __len__(self) -> int:
        return self._plan.length(self._order())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process starts a daemon of its own."""
        return vars(self) | dict.fromkeys(("_feed", "_current_pass", "_finalizer"))

    @property
    def sampler(self) -> Any:
        """The user's sampler; otherwise an object with `set_epoch`, which training loops call on it."""
        return self._sampler if self._sampler is not None and self.batch_sampler is None else _EpochSetter(self)

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass. A loaded position in that very epoch is kept."""
        if (epoch := whole("epoch", epoch, least=0)) != self._next_start[0]:
            self._position = self._next_start = epoch, 0
            self._current_pass = None
        for sampler in (self._sampler, getattr(self.batch_sampler, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out."""
        return self._state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass finishes the saved epoch, with the saved seed."""
        saved = self._state().continued_from(state)
        self._seed, self._saved_blocks = saved.seed, (saved.block_length, saved.lane_blocks)
        self._position = self._next_start = saved.epoch, saved.cursor
        self._current_pass = None
        self.set_epoch(saved.epoch)

    def stats(self) -> Stats:
        return self._recorder.stats(self._feed.worker_restarts if self._feed else 0)

    def close(self) -> None:
        """End the workers and any private daemon. Batches that were handed out stay valid."""
        self._is_closed = True
        if self._finalizer:
            self._finalizer()

    def _make_plan(self, share: Share) -> Plan:
        if self._sampler is not None:
            return Sampling(share, self._sampler, self.batch_sampler is not None, self._kind == "declared")
        if self._kind in ("iterable", "generator"):
            return Streaming(share, max(1, self.num_workers), self.dataset)
        if not isinstance(self.dataset, Sized):
            raise TypeError(f"a {type(self.dataset).__name__} has no __len__, so it needs a sampler")
        return Dealing(share)

    def _open_feed(self) -> Feed:
        if self._is_closed:
            raise ValueError("this Loader is closed")
        if self._feed is None:
            delivery = options.choose_delivery(*self._delivery_options)
            if self.num_workers:
                feed: Feed = DaemonFeed(self._job, delivery)
            else:
                from loaderd_client.local_feed import LocalFeed

                feed = LocalFeed(self._job, delivery)
            try:
                if feed.summary:
                    self.dataset._confirm(feed.summary)
            except BaseException:
                feed.close()
                raise
            self._feed, self._finalizer = feed, weakref.finalize(self, feed.close)
        return self._feed

    def _order(self) -> Order:
        summary = (self._feed or self._open_feed()).summary
        if summary:
            total, blocks = summary.count, (summary.block_length, summary.lane_blocks)
        else:
            total = len(self.dataset) if self._kind == "map" and isinstance(self.dataset, Sized) else 0
            blocks = max(1, min(USER_BLOCK_LENGTH, total // USER_LEAST_BLOCKS)), USER_LANE_BLOCKS
        if self._shuffle != "blocks":
            return Order(total, self._seed, bool(self._shuffle))
        return Order(total, self._seed, True, *(self._saved_blocks or blocks))

    def _state(self) -> State:
        order, summary = self._order(), (self._feed or self._open_feed()).summary
        named = self.dataset if self._kind == "generator" and hasattr(self.dataset, "__name__") else type(self.dataset)
        return State(
            summary.fingerprint if summary else named.__name__,
            order.size,
            self._plan.unit(self._shuffle),
            order.seed,
            order.block_length,
            order.lane_blocks,
            *self._position,
        )

    def _begin_pass(self, begun: Pass | None) -> tuple[int, int]:
        self._open_feed().end_pass()
        epoch, cursor = self._position = self._next_start
        self._next_start = epoch + 1, 0
        self._current_pass = None if begun is None else weakref.ref(begun)
        return epoch, cursor

    def _reached(self, by: Pass, epoch: int, cursor: int) -> None:
        if self._current_pass and self._current_pass() is by:
            self._position = epoch, cursor

    def _steps_after(self, epoch: int) -> Iterator[Step]:
        """Declared data is read on into later epochs. User code and samplers may be changed before those begin."""
        if self._job.code or not isinstance(self._plan, Dealing) or not len(self):
            return iter(())
        plan, order = self._plan, self._order()  # not `self`: the read-ahead must not keep the loader alive
        return (move.step for later in count(epoch + 1) for move in plan.moves(order, later, 0))


class _EpochSetter:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
