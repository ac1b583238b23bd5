"""`ld.watch`, which diagnoses a loop that uses another loader.

Start at `watch`, below. `wrappers.py` makes what stands in for the loader, and `timer.py` times its batches, in other
processes through `relay.py`. `batch_meter.py` and `length.py` find the sizes of a batch and of a pass. `recorder.py`
works out where the time went, for the rules in `diagnosis/`.
"""

from typing import Any

from loaderd_client.watching.length import is_data_loader
from loaderd_client.watching.timer import timer_for
from loaderd_client.watching.wrappers import proxy, subclassed


def watch(batches: Any) -> Any:
    """Wrap any source of batches, to be warned once of each cause that slows the loop over it.

    It finds a step that grows, memory that grows, data that has outgrown the page cache, reads of many times the bytes
    used, and loading that is bound by the CPU. The result yields the same batches, passes on `len()` and other
    attributes, and has a `stats()` like a Loader's. docs/guides/slow-training.md explains each warning.

    Args:
        batches: A DataLoader, a generator, a Keras PyDataset or any other iterable. An `ld.Loader` or `ld.keras`
            watches itself, and is returned as it is.
    """
    kind = type(batches)
    if any(base.__module__.startswith("loaderd_client.") and "stats" in vars(base) for base in kind.__mro__):
        return batches
    if not (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")):
        remedy = " Call it, and pass what it returns." if callable(batches) else ""
        raise TypeError(f"watch takes something that yields batches, not a {kind.__name__}.{remedy}")
    wrap = subclassed if is_data_loader(batches) else proxy
    return wrap(batches, timer_for(batches))
