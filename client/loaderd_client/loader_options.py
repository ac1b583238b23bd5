"""Check the Loader's arguments against each other, and turn the looser ones into definite values."""

import inspect
import os
import pickle
import random
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import cycle
from pathlib import PurePath
from typing import Any, Literal

import numpy as np

from loaderd.system.environment import variable
from loaderd.system.extras import require
from loaderd.system.limits import WORKERS_LIMIT, available_memory, computing_workers, plain_workers
from loaderd.system.paths import absolute
from loaderd.system.ranks import Ranks, task_ranks, torch_ranks
from loaderd.system.usage import resident_bytes
from loaderd_client.argument_checks import integer, one_of, size
from loaderd_client.bytecode import assigned_attributes
from loaderd_client.dataset import Dataset
from loaderd_client.devices.host import Delivery, NumpyDelivery, TorchDelivery
from loaderd_client.field_operations import Field

Kind = Literal["declared", "map", "iterable", "generator"]
LEAST_GROWTH_BYTES = 256 * 2**20
WRAPPERS_SEARCHED, WRAPPED_SEARCHED = 3, 32  # for generator objects: how deep, and how many members of a list
_SAY_HOW_TO_DIVIDE = (
    "Pass distributed=True to divide the samples among them, or distributed=False if that is what you want."
)


class _LeftOut(int):
    """The default of `shuffle`. It means False, but only a False that was passed stops a DataPipe's shuffles."""

    def __repr__(self) -> str:
        return "False"


SHUFFLE_LEFT_OUT: Any = _LeftOut()


def kind_of(dataset: Any) -> Kind:
    torch = sys.modules.get("torch")
    if isinstance(dataset, Dataset):
        return "declared"
    if torch and isinstance(dataset, torch.utils.data.IterableDataset):
        return "iterable"
    if inspect.isgenerator(dataset):
        raise TypeError("a generator runs only once; pass the function that makes it, without calling it")
    if isinstance(dataset, str | bytes | PurePath):
        example = "ld.dataset(x=ld.npy(path).rows())"
        raise TypeError(f"a Loader takes a dataset, not a path ({dataset!r:.80}). Declare its files, as in {example}.")
    if isinstance(dataset, type):
        raise TypeError(f"a Loader takes a dataset, not its class: pass {dataset.__name__}(...)")
    if isinstance(dataset, Field):
        raise TypeError("a Loader takes a dataset, not a Field: pass ld.dataset(x=field)")
    if hasattr(dataset, "__getitem__"):
        return "map"
    if isinstance(dataset, Iterable) and not isinstance(dataset, Iterator):
        return "iterable"
    if callable(dataset):
        return "generator"
    raise TypeError(
        "a Loader takes ld.dataset(...), a map-style dataset, an IterableDataset or a generator function, "
        f"not a {type(dataset).__name__}"
    )


def check_indexable(dataset: Any) -> None:
    """Raise if a dataset that is to be indexed from 0 has no length, or is a mapping of names, as of splits."""
    if not isinstance(dataset, Sized):
        raise TypeError(f"a {type(dataset).__name__} has no __len__, so it needs a sampler")
    if isinstance(dataset, Mapping) and isinstance(name := next(iter(dataset), None), str):
        try:
            dataset[0]
        except (KeyError, TypeError):
            raise TypeError(
                f"this {type(dataset).__name__} is indexed by names such as {name!r}, not by the samples' numbers. "
                "Pass one of its values, torch's StackDataset(**arrays) for a dict of arrays, or its keys as sampler=."
            ) from None


def check_batched_twice(dataset: Any, batch_size: int | None, *, is_loader: bool, is_reworked: bool) -> None:
    """Refuse to wrap each batch of another loader in a batch of one. Stacking several may be meant, and only warns."""
    torch, keras_utils = sys.modules.get("torch"), getattr(sys.modules.get("keras"), "utils", None)
    if isinstance(dataset, getattr(keras_utils, "Sequence", ())):  # which in Keras 3 is PyDataset
        remedy = "Pass batch_size=None"
    elif is_loader or (torch and isinstance(dataset, torch.utils.data.DataLoader)):
        if dataset.batch_size is None and dataset.batch_sampler is None:
            return
        remedy = "Pass its .dataset in its place, or batch_size=None"
    else:
        return
    mistake = f"a {type(dataset).__name__} gives whole batches, so batch_size={batch_size} adds a second batch axis"
    if batch_size == 1 and not is_reworked:
        raise TypeError(f"{mistake}. {remedy}.")
    if batch_size is not None:
        warnings.warn(f"{mistake}. {remedy}.", stacklevel=3)


def is_datapipe(dataset: Any) -> bool:
    """Say whether this is one of torch's DataPipes, and one whose graph can be followed."""
    torch = sys.modules.get("torch")
    if not torch or not isinstance(dataset, torch.utils.data.IterDataPipe | torch.utils.data.MapDataPipe):
        return False
    try:
        torch.utils.data.graph.traverse_dps(dataset)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        warnings.warn(
            f"torch cannot follow this DataPipe's graph ({error}), so its sharding_filter and shuffles get no "
            "settings. Keep what cannot be pickled out of its lists and dicts.",
            stacklevel=3,
        )
        return False
    return True


def with_shuffle(pipe: Any, shuffle: Any) -> Any:
    """Turn an IterDataPipe's shuffles on or off, unless `shuffle` was left out. True adds one if there is none."""
    from torch.utils.data.graph_settings import apply_shuffle_settings

    return pipe if shuffle is None or shuffle is SHUFFLE_LEFT_OUT else apply_shuffle_settings(pipe, bool(shuffle))


def choose_ranks(distributed: bool | None, rank: int | None, world_size: int | None) -> Ranks | None:
    """Return this loader's rank and world size, or None if it is not to be divided among ranks."""
    if (rank is None) != (world_size is None) or (rank is not None and distributed is False):
        raise ValueError("pass rank and world_size together, and not with distributed=False")
    if rank is not None and world_size is not None:
        if integer("rank", rank, least=0) >= integer("world_size", world_size, least=1):
            raise ValueError(f"rank {rank} does not exist in a world of {world_size}")
        return int(rank), int(world_size)
    if not distributed:
        return None
    if (run := torch_ranks() or task_ranks()) is None:
        raise ValueError(
            "distributed=True needs torch.distributed, or RANK and WORLD_SIZE as torchrun sets them, or a process "
            "that srun or mpirun has started. Otherwise pass rank= and world_size=."
        )
    if not 0 <= run[0] < run[1]:
        raise ValueError(f"the launcher's variables make this rank {run[0]}, which a world of {run[1]} does not have")
    return run


def refuse_several_ranks() -> None:
    """Raise if this is a torch run of several ranks. For a loader that was not told whether to divide its samples."""
    if (run := torch_ranks()) and run[1] > 1:
        raise ValueError(f"this is a run of {run[1]} ranks, and each would get every sample. {_SAY_HOW_TO_DIVIDE}")


def warn_of_several_tasks() -> None:
    """Warn if srun or mpirun has started several tasks. That is no error, since each may be a run of its own."""
    if not torch_ranks() and (run := task_ranks()) and run[1] > 1:
        warnings.warn(f"this is one of {run[1]} tasks, and each gets every sample. {_SAY_HOW_TO_DIVIDE}", stacklevel=3)


def warn_of_undivided_sampler() -> None:
    warnings.warn(
        "a sampler is never divided among ranks, and this one has no num_replicas, so every rank may get the same "
        "samples. Use a DistributedSampler, or shuffle= in place of the sampler. If it does shard, give it a "
        "num_replicas attribute.",
        stacklevel=3,
    )


def choose_seed(seed: int | None, generator: Any, *, is_distributed: bool) -> int:
    if seed is not None:
        return integer("seed", seed) % 2**64
    if is_distributed:
        return 0  # every rank must have the same
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**53))
    if torch := sys.modules.get("torch"):
        device = "cpu" if generator is None else generator.device
        return int(torch.randint(2**53, (), generator=generator, device=device))  # JSON keeps 53 bits everywhere
    return int(np.random.randint(2**53, dtype=np.int64))


def choose_delivery(framework: str, device: Any, pin_memory: bool) -> Delivery:
    if one_of("framework", framework, ("torch", "numpy")) == "numpy":
        if device is not None:
            raise ValueError("device= needs framework='torch'")
        return NumpyDelivery()
    torch = require("torch", extra="torch")
    target = torch.device("cpu" if device is None else device)
    if target.type == "cuda":
        from loaderd_client.devices import cuda, cuda_calls

        return cuda.CudaDelivery(cuda_calls.Gpu(target))
    if target.type != "cpu":
        return TorchDelivery(torch, lambda tensor: tensor.to(target))
    if pin_memory and torch.cuda.is_available():
        from loaderd_client.devices import cuda_calls, pinned

        return pinned.PinnedDelivery(cuda_calls.Gpu(torch.device("cuda")))
    return TorchDelivery(torch)


def choose_workers(num_workers: int | None, kind: Kind, local_ranks: int, *, has_code: bool) -> tuple[int, int]:
    """Return the workers to start, and how many declared data may have instead if it proves to need decoding, or 0."""
    if num_workers is None:
        if kind in ("iterable", "generator"):
            return 1, 0
        if has_code:
            return computing_workers(local_ranks, resident_bytes(os.getpid())), 0
        return plain_workers(local_ranks), computing_workers(local_ranks)
    if (workers := integer("num_workers", num_workers, least=0)) > WORKERS_LIMIT:
        raise ValueError(f"num_workers={workers} is over the limit of {WORKERS_LIMIT}")
    return min(workers, 1) if kind == "generator" else workers, 0


def choose_growth(limit: int | str | None, workers: int, local_ranks: int) -> int:
    if limit is None:
        return max(LEAST_GROWTH_BYTES, available_memory() // (2 * max(1, workers) * local_ranks))
    return integer("max_worker_growth", size("max_worker_growth", limit), least=1)


def choose_cache(cache: bool | int | str) -> int | None:
    """Return the decoded cache's size in bytes, or None to leave it to the daemon."""
    if isinstance(cache, bool | np.bool_):
        return None if cache else 0
    return size("cache, if it is not True or False", cache)


def choose_address(address: str | os.PathLike[str] | None, *, has_code: bool, workers: int) -> str | None:
    """Return the shared daemon's folder, or None if the loader has a private daemon or none."""
    chosen = variable("LOADERD_ADDRESS") if address is None else os.fspath(address)
    if not chosen or not workers:
        return None
    if not has_code:
        return absolute(chosen)
    reason = "a shared daemon runs no code of yours (a Dataset, transform, collate_fn or worker_init_fn)"
    if address is not None:
        raise ValueError(f"{reason}. Leave out address= to use a private one.")
    warnings.warn(f"{reason}, so this Loader uses a private daemon and not the one at {chosen}", stacklevel=3)
    return None


def start_method(context: Any) -> str:
    name = "fork" if context is None else context if isinstance(context, str) else context.get_start_method()
    return one_of("multiprocessing_context", name, ("fork", "spawn", "forkserver"))


def generator_keywords(function: Any, ranks: tuple[int, int] | None) -> dict[str, int]:
    """Return the keywords to call a generator function with: its rank and world size, if it takes them."""
    rank, world_size = ranks or (0, 1)
    if {"rank", "world_size"} <= (parameters := inspect.signature(function).parameters).keys():
        return {"rank": rank, "world_size": world_size}
    if ranks is None:
        return {}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        raise TypeError("in a distributed run a generator function must accept rank and world_size, to shard itself")
    return {"rank": rank, "world_size": world_size}


def check_sampling(
    is_stream: bool, batch_size: int | None, shuffle: object, drop_last: bool, sampler: Any, batch_sampler: Any
) -> None:
    if is_stream and (shuffle or sampler is not None or batch_sampler is not None):
        raise ValueError("an iterable has its own order, so it takes no shuffle, sampler or batch_sampler")
    if sampler is not None and shuffle:
        raise ValueError("a sampler has its own order, so it takes no shuffle")
    if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
        raise ValueError("a batch_sampler takes no batch_size, shuffle, sampler or drop_last")
    if batch_size is None and drop_last:
        raise ValueError("batch_size=None makes no batches, so it takes no drop_last")


def warn_of_stored_generators(*owners: Any) -> None:
    """Warn of a random generator object that the user's code holds.

    Each worker has a copy of it in the same state, so all draw the same numbers, in every epoch.
    """
    kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
    seeded = [module.random.__self__ for module in (random, np.random)]
    if torch := sys.modules.get("torch"):
        kinds, seeded = (*kinds, torch.Generator), [*seeded, torch.default_generator]
    for name, value in (held for owner in owners for held in _held_by(owner, WRAPPERS_SEARCHED)):
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom) and value not in seeded:
            warnings.warn(
                f"{name} is a random generator object. Every worker has a copy of it, so they all draw the same "
                "numbers, in every epoch. Use the global generators, which are seeded for each sample.",
                stacklevel=4,
            )
            return


def warn_of_lost_progress(iterable: Any) -> None:
    """Warn of an iterable that counts its passes or goes on with a generator, which a worker does only in its copy."""
    stored = assigned_attributes(type(iterable).__iter__)
    for name, value in getattr(iterable, "__dict__", {}).items():
        counts = name in stored and re.search("epoch|seed|passes", name) and not hasattr(iterable, "set_epoch")
        if counts or inspect.isgenerator(value) or isinstance(value, cycle):
            warnings.warn(
                f"{type(iterable).__name__}.{name} moves on with each pass, but a new worker starts from your copy, so "
                "every pass may be the same. Pass persistent_workers=True, or num_workers=0 as is DataLoader's "
                "default; num_workers=1 keeps it so.",
                stacklevel=3,
            )
            return


def _held_by(owner: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield an object's attributes and its code's variables, and those of the datasets and transforms that it wraps."""
    for function in (owner, getattr(type(owner), "__getitem__", None)):
        if inspect.isfunction(function):
            with suppress(ValueError):  # a variable that is not yet assigned
                used = inspect.getclosurevars(function)
                yield from ({**used.globals, **used.nonlocals}).items()
    owner = owner.__self__ if inspect.ismethod(owner) else owner
    for name, value in getattr(owner, "__dict__", {}).items():
        yield f"{type(owner).__name__}.{name}", value
        if depth and (callable(value) or name in ("dataset", "datasets", "transforms")):
            for inner in value[:WRAPPED_SEARCHED] if isinstance(value, list | tuple) else [value]:
                yield from _held_by(inner, depth - 1)
