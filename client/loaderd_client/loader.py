"""The Loader: it checks its arguments, chooses a plan and a job, and leaves the rest to its `LoaderState`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from loaderd.protocol.declaration import Declaration, WithLengths
from loaderd.protocol.requests import BATCH_LIMIT, Order, Outline, Settings
from loaderd.system.ranks import Ranks, local_ranks, torch_ranks
from loaderd_client import loader_options as options
from loaderd_client.argument_checks import integer, one_of
from loaderd_client.batching_options import checked_batching, fields_to_measure
from loaderd_client.disk_cache_options import choose_disk_cache
from loaderd_client.iteration.iterator import LoaderIterator
from loaderd_client.iteration.loader_state import LoaderState
from loaderd_client.pillow_settings import with_pillow_settings
from loaderd_client.sampling.own_order import OwnOrder
from loaderd_client.sampling.plan import Plan, Shard
from loaderd_client.sampling.sampler_view import EpochSetter, SamplerView
from loaderd_client.sampling.self_sharding import ShardingCheck
from loaderd_client.sampling.sharded_plan import ShardedPlan
from loaderd_client.sampling.user_plans import IterablePlan, SamplerPlan
from loaderd_client.stats import Stats
from loaderd_client.transform_option import Transform, checked_transform, functions_in, sample_transform
from loaderd_client.transport.feed import JobSpec

if TYPE_CHECKING:
    from loaderd.batch.user_code import UserCode

DECLARED_PREFETCH = 3  # for each worker: one batch being filled, one asked of the disk, one on its way
USER_CODE_PREFETCH = 2
_FIXED = frozenset(
    {"dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "collate_fn", "num_workers"}
    | {"pin_memory", "generator", "timeout", "prefetch_factor", "persistent_workers", "multiprocessing_context"}
)


class Loader:
    """Iterate over batches of a dataset, made ahead of time by worker processes. It can replace torch's DataLoader.

    Unlike there, arguments after `shuffle` are keyword-only, and workers run by default.

    Each `iter(loader)` starts a pass over the next epoch. After an error in a batch, `next()` goes on to the following
    one; after a lack of resources or an unreachable daemon, it tries the same batch again. A batch stays valid for as
    long as anything refers to it. Threads that share a loader take turns. Its processes end with `close()`, with the
    last reference to it, or with the program.

    Args:
        dataset: An `ld.dataset(...)` or `ld.mix(...)`, a map-style dataset, an IterableDataset or a generator function.
        batch_size: The samples in a batch, on each rank. None gives single samples, without collation.
        shuffle: True permutes the whole dataset anew in each epoch. "blocks" shuffles blocks of neighbours and mixes
            those, which is quicker for small rows on a disk. For an IterDataPipe, True and False turn its own
            shuffles on and off.
        weights: A number for each sample. An epoch is then `len(dataset)` draws with replacement, in their proportions.
        bucket_by: Make batches of similar length, by a declared field's name or by an array of each sample's length.
            They come in a shuffled order, or with `shuffle=False` from the longest to the shortest.
        max_tokens: With `bucket_by`, the most that a batch's count times its longest length may be. `batch_size` is
            then the most samples.
        seed: Decides the order and seeds your code. By default it is drawn from `generator`, or else from torch's
            global generator (NumPy's if torch is not imported); it is 0 when distributed.
        num_workers: The worker processes. By default one for each of this rank's CPUs, and at least 2 on a node; at
            most 8 if there is neither decoding nor code of yours, and 1 for an iterable. A generator function has at
            most 1. With 0, the same code runs in the caller.
        output: Arranges a batch: a field's name, or nested tuples and dicts of names. By default a dict of all fields.
        framework: "torch" for tensors, or "numpy" for arrays.
        device: The torch device to deliver tensors on. Copies to a GPU are started ahead of their use.
        pad: Pad arrays to the batch's longest with this value, or with a dict of values by field. Each padded field
            gets a `<field>_length`. Without it, samples of different shapes are an error.
        pad_multiple: With `pad`, round up to a multiple of this: a field's only axis, or its axes that vary.
        ragged: "concat" joins fields along their first axis, and gives each a `<field>_offsets` of shape `(B + 1,)`:
            declared fields whose length varies, and all arrays from your code. A dict such as `{"x": "concat"}`
            chooses the fields.
        transform: A function from a sample to a sample, or a dict of functions by field, such as `{"x": augment}`. It
            runs in the workers. torchvision's transforms get an `ld.image` field in the form that they need.
        distributed: True divides the samples among the ranks that torch.distributed, torchrun, mpirun or srun report.
            False gives each rank every sample. Left out, several ranks are an error (a warning under mpirun and srun),
            unless a sampler or an IterableDataset does the dividing.
        rank: This process's rank, given with `world_size` in place of `distributed=True`.
        world_size: The number of ranks, given with `rank`.
        equal_steps: Give all ranks equally many batches, by repeating a few samples and by substituting a batch whose
            samples were all skipped. With False, no sample comes twice.
        on_error: "raise", or "skip" to log an unreadable sample and leave it out of its batch.
        max_worker_growth: By how much memory a worker that runs your code may grow before it is replaced: bytes, or
            text such as "2GB". By default the workers share half of the available memory.
        cache: Keep decompressed and decoded data in memory between epochs: True, False or a size.
        disk_cache: A folder on a local disk, which keeps copies of remote and slow files for all ranks, jobs and runs.
            By default $LOADERD_DISK_CACHE; False for none. A shared daemon uses its own instead.
        disk_cache_size: The most that it may hold: bytes, or text such as "500GB". By default
            $LOADERD_DISK_CACHE_SIZE, or else half of the free space.
        address: A shared daemon's socket folder. By default $LOADERD_ADDRESS, or else the loader starts a private
            daemon. A shared daemon runs no code of yours.
        progress: Show a bar for a long scan of the files, and for `ld.export`. False and LOADERD_PROGRESS=0 turn it
            off, and it never goes into a file or a pipe.
        drop_last: Leave out an incomplete last batch.
        sampler: Yields the indices to read, in place of `shuffle`. It is never divided among ranks.
        batch_sampler: Yields a list of indices for each batch, in place of `batch_size`, `shuffle`, `sampler` and
            `drop_last`.
        collate_fn: Makes a batch from a list of samples, in place of the default collation.
        worker_init_fn: Called in each worker as it starts, with the worker's number.
        timeout: The seconds that a worker may spend on one batch before it is replaced. 0 is no limit.
        generator: A torch or NumPy generator, which is drawn from once for the default `seed`.
        prefetch_factor: The batches made ahead for each worker. By default 3 for declared data, otherwise 2. It is
            more where quick batches are requested together, and fewer if memory is short. If you set it, neither
            a sampler nor your code runs further ahead.
        pin_memory: Copy tensors to pinned memory in a thread, if there is a GPU. `device=` is quicker.
        persistent_workers: Keep the workers that run your code between passes, so they see no later change to the
            dataset.
        multiprocessing_context: How the workers that run your code start: "fork" (the default), "spawn", "forkserver",
            or such a context.
        in_order: Ignored; batches always come in order.
        pin_memory_device: Ignored.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | Literal["blocks"] | None = options.SHUFFLE_LEFT_OUT,
        *,
        weights: Any = None,
        bucket_by: Any = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        num_workers: int | None = None,
        output: Any = None,
        framework: Literal["torch", "numpy"] = "torch",
        device: Any = None,
        pad: Any = None,
        pad_multiple: int | None = None,
        ragged: Literal["concat"] | dict[str, str] | None = None,
        transform: Transform = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        equal_steps: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        max_worker_growth: int | str | None = None,
        cache: bool | int | str = True,
        disk_cache: str | os.PathLike[str] | Literal[False] | None = None,
        disk_cache_size: int | str | None = None,
        address: str | os.PathLike[str] | None = None,
        progress: bool = True,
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
        kind = options.kind_of(dataset)
        one_of("shuffle", shuffle, (None, False, True, "blocks"))
        is_batched = batch_size is not None or batch_sampler is not None
        is_stream = kind in ("iterable", "generator")
        is_pipe, source = options.is_datapipe(dataset), dataset
        if is_pipe and is_stream and shuffle != "blocks":
            source, shuffle = options.with_shuffle(dataset, shuffle), False
        options.check_sampling(is_stream, batch_size, shuffle, drop_last, sampler, batch_sampler)
        has_sampler = sampler is not None or batch_sampler is not None
        own_order = OwnOrder.checked(dataset, weights, bucket_by, max_tokens)
        own_order.check_with(batch_size, shuffle, has_other_order=has_sampler or is_stream)
        if weights is not None or (own_order.has_buckets and (shuffle is None or shuffle is options.SHUFFLE_LEFT_OUT)):
            shuffle = True
        if not (has_sampler or is_stream):
            options.check_indexable(dataset)
        transform = checked_transform(transform, dataset)
        is_reworked = transform is not None or collate_fn is not None or batch_sampler is not None
        options.check_batched_twice(dataset, batch_size, is_loader=isinstance(dataset, Loader), is_reworked=is_reworked)
        repeats = own_order.repeats_samples and kind == "declared"
        batching = Settings(output, pad, is_batched, pad_multiple=pad_multiple, ragged=ragged, repeats_samples=repeats)
        batching = checked_batching(dataset, batching, transform, collate_fn)

        shards_itself = has_sampler or kind == "iterable"
        ranks = options.choose_ranks(distributed, rank, world_size)
        self._assumes_one_rank = ranks is None and distributed is None and not shards_itself
        if self._assumes_one_rank:
            options.refuse_several_ranks()
            options.warn_of_several_tasks()
        own_ranks = ranks or (torch_ranks() if shards_itself else None) or (0, 1)
        ranks_here = local_ranks(own_ranks[1])

        # Training frameworks read these, as they would a DataLoader's.
        self.dataset, self.batch_sampler, self.collate_fn = dataset, batch_sampler, collate_fn
        self.batch_size, self.drop_last = batch_size if batch_sampler is None else None, bool(drop_last)
        has_code = kind != "declared" or any(each is not None for each in (transform, collate_fn, worker_init_fn))
        workers, decoding_workers = options.choose_workers(num_workers, kind, ranks_here, has_code=has_code)
        self.num_workers = workers
        self.pin_memory, self.generator, self.timeout = pin_memory, generator, _checked_timeout(timeout)
        self.prefetch_factor, self.persistent_workers = _choose_prefetch(prefetch_factor, kind), persistent_workers
        self.multiprocessing_context, self.worker_init_fn = multiprocessing_context, worker_init_fn
        self._sampler = sampler
        if kind == "iterable" and num_workers is None and not persistent_workers:
            options.warn_of_lost_progress(dataset)

        shard = Shard(_checked_batch_size(batch_size), self.drop_last, *own_ranks, bool(equal_steps))
        code = self._user_code(kind, source, transform, shard.rank, ranks) if has_code else None
        if code and is_pipe:
            from loaderd.batch.datapipes import PipeSettings

            is_undivided = distributed is False or not shards_itself  # the loader divides a MapDataPipe itself
            code.pipe = PipeSettings(source, (0, 1) if is_undivided else ranks, has_own_seed=seed is None)
        self._sharding_check = ShardingCheck(ranks, is_needed=kind == "iterable" and distributed is not False)
        self._sharding_check.run(code, is_starting=False)
        seed = options.choose_seed(seed, generator, is_distributed=ranks is not None)
        skip_errors = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        # An iterable has no length to keep, so only other ranks need its steps.
        substitutes = skip_errors and shard.equal_steps and (shard.world_size > 1 or not is_stream)
        max_growth = options.choose_growth(max_worker_growth, workers, ranks_here)
        measured = fields_to_measure(dataset, batching, transform) if kind == "declared" else []
        declaration = _declaration(dataset, measured, own_order.field) if kind == "declared" else None
        address = options.choose_address(address, has_code=has_code, workers=workers)
        settings = replace(batching, skip_errors=skip_errors, max_growth=max_growth, substitutes=substitutes)
        on_disk = choose_disk_cache(disk_cache, disk_cache_size, declaration, address, workers)
        job = JobSpec(
            declaration=declaration,
            code=code,
            settings=replace(settings, disk_cache=on_disk),
            batch_size=1 if max_tokens else shard.batch_size,  # for the memory that a batch is sure to need
            workers=workers,
            decoding_workers=decoding_workers,
            world_size=shard.world_size,
            prefetch=self.prefetch_factor,
            may_bundle=not is_stream and (prefetch_factor is None or not (has_code or has_sampler)),
            timeout_s=self.timeout,
            address=address,
            cache_bytes=options.choose_cache(cache),
            in_blocks=shuffle == "blocks",
            persistent_workers=bool(persistent_workers),
            start_method=options.start_method(multiprocessing_context),
            shows_progress=bool(progress),
        )
        make_delivery = partial(options.choose_delivery, framework, device, pin_memory)
        make_plan = partial(self._make_plan, kind, shard, own_order, job.settings.pad_multiple)
        state = LoaderState(dataset, job, make_plan, shuffle or False, seed, make_delivery)
        if ranks and shard.world_size > 1 and not state.plan.divides_samples():
            options.warn_of_undivided_sampler()
        if num_workers is None:  # the daemon has chosen, now that it knows the data
            self.num_workers = state.open_feed().workers
        self._state = state

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to change one of DataLoader's attributes, unless the change would take effect."""
        if "_state" in vars(self):
            if name in _FIXED:
                if value is getattr(self, name):
                    return
                raise ValueError(f"a Loader's {name} cannot be changed once it is made. Make a new Loader.")
            if name == "worker_init_fn" and self._state.job.code:  # Lightning assigns it
                self._state.job.code.worker_init_fn = value
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        """Start a pass. Its epoch is fixed at its first `next()`: one more than the last pass's, or `set_epoch`'s."""
        if self._assumes_one_rank:  # Lightning, for one, starts its ranks after the script has built its loaders
            options.refuse_several_ranks()
        self._sharding_check.run(self._state.job.code, is_starting=True)
        with self._state.lock:
            self._state.open_feed()
        return LoaderIterator(self._state)

    def __len__(self) -> int:
        """Count this rank's batches in a whole epoch. Raises TypeError if the iterable or sampler has no length."""
        return len(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def sampler(self) -> Any:
        """The user's sampler, or else a view of the loader's own order that has `set_epoch`."""
        if self._sampler is not None:
            return self._sampler
        return EpochSetter(self.set_epoch) if self._state.plan.is_stream else SamplerView(self.set_epoch, self._state)

    def set_epoch(self, epoch: int, *, skip_batches: int | None = None) -> None:
        """Set the epoch of the next pass, and pass it on to the sampler or the iterable.

        Args:
            epoch: The epoch, from 0. If `load_state_dict` has resumed inside this epoch, the pass still starts there.
            skip_batches: Begin the pass after this many batches, for trainers that resume from a count of steps.
        """
        epoch, state = integer("epoch", epoch, least=0), self._state
        with state.lock:
            if skip_batches is None:
                state.set_epoch(epoch)
            else:
                state.skip_to(epoch, integer("skip_batches", skip_batches, least=0))
            state.plan.set_sampler_epoch(epoch)
            if state.dataset_epoch:
                state.dataset_epoch.request(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the seed and the position after the last batch that was handed out, as a small JSON-ready dict."""
        return self._state.saved_state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position: the next pass finishes the saved epoch, with the saved seed.

        Args:
            state: What `state_dict` returned. One from another dataset or kind of order is a ValueError.
        """
        with self._state.lock:
            saved, plan = self._state.restore(state), self._state.plan
        if saved.cursor and plan.is_unrepeatable():
            warnings.warn(
                "the sampler draws a new order each time, so the rest of this epoch may repeat or miss samples. "
                "Use shuffle=True, or a sampler whose order follows from set_epoch.",
                stacklevel=2,
            )

    def stats(self) -> Stats:
        """Return throughput and timing statistics. Print them for the bottleneck and what to try."""
        return self._state.stats()

    def close(self) -> None:
        """End the workers and any private daemon. Batches that were handed out stay valid."""
        self._state.close()

    def _make_plan(
        self,
        kind: options.Kind,
        shard: Shard,
        own_order: OwnOrder,
        pad_multiple: int | None,
        order: Callable[[], Order],
        outline: Outline,
    ) -> Plan:
        if self.batch_sampler is not None:
            return SamplerPlan(shard, self.batch_sampler, is_batched=True, needs_integers=kind == "declared")
        if self._sampler is not None:
            return SamplerPlan(shard, self._sampler, is_batched=False, needs_integers=kind == "declared")
        if kind in ("iterable", "generator"):
            return IterablePlan(shard, max(1, self.num_workers), self.dataset)
        if own_order.is_plain:  # a map-style dataset may have no length until it is used
            return ShardedPlan(shard)
        return own_order.plan(shard, pad_multiple, order().size, outline)

    def _user_code(self, kind: options.Kind, source: Any, transform: Any, rank: int, ranks: Ranks | None) -> UserCode:
        from loaderd.batch.user_code import UserCode

        function, channels_first = sample_transform(transform, self.dataset)
        callables = function, self.collate_fn, self.worker_init_fn
        if self.num_workers and self.worker_init_fn is None:
            options.warn_of_stored_generators(self.dataset, *functions_in(transform), self.collate_fn)
        shard = options.generator_keywords(self.dataset, ranks) if kind == "generator" else {}
        return UserCode(kind, source, *callables, self.num_workers, rank, shard, self.drop_last, channels_first)


def _declaration(dataset: Any, measured: list[str], reported: str | None) -> Declaration:
    """Return what the daemon is to index, with the fields whose lengths it must find and the one to report."""
    declaration = with_pillow_settings(dataset._declaration)
    fields = tuple(dict.fromkeys(measured if reported is None else [*measured, reported]))
    return WithLengths(declaration, fields, reported) if fields else declaration


def _checked_batch_size(batch_size: int | None) -> int:
    size = 1 if batch_size is None else integer("batch_size", batch_size, least=1)
    if size > BATCH_LIMIT:
        raise ValueError(f"batch_size {size:,} is over the limit of {BATCH_LIMIT:,}")
    return size


def _checked_timeout(timeout: float) -> float:
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}")
    return float(timeout)


def _choose_prefetch(prefetch_factor: int | None, kind: options.Kind) -> int:
    if prefetch_factor is None:
        return DECLARED_PREFETCH if kind == "declared" else USER_CODE_PREFETCH
    return integer("prefetch_factor", prefetch_factor, least=1)
