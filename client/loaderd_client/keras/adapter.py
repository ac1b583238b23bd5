"""Feed Keras's fit, evaluate and predict."""

from __future__ import annotations

from typing import Any

from loaderd.system.extras import require
from loaderd_client.argument_checks import integer
from loaderd_client.loader import Loader
from loaderd_client.loader_state import LoaderState


def keras(dataset: Any, batch_size: int, *, output: Any, steps: int | None = None, **keywords: Any) -> Any:
    """A `keras.utils.PyDataset`. It takes the Loader's keywords, and `steps` for a source that has no length.

    `output` is what Keras expects of a batch: inputs, `(inputs, targets)` or `(inputs, targets, weights)`.
    """
    for name in keywords.keys() & {"device", "framework"}:
        raise TypeError(f"ld.keras takes no {name}=: Keras moves and converts batches itself")
    for name in keywords.keys() & {"workers", "use_multiprocessing", "max_queue_size"}:
        raise TypeError(
            f"ld.keras takes no {name}=: it has worker processes of its own, and num_workers= sets how many"
        )
    if keywords.get("on_error") == "skip" and not keywords.get("equal_steps", True):
        raise ValueError("Keras needs every batch of an epoch, so on_error='skip' cannot go with equal_steps=False")
    if isinstance(output, tuple | list) and len(output) > 3:
        raise ValueError("output must be inputs, (inputs, targets) or (inputs, targets, weights); nest the inputs")
    require("keras", extra="keras")
    from loaderd_client.keras.py_dataset import KerasData

    state = Loader(dataset, batch_size, output=output, framework="numpy", **keywords)._state
    try:
        return KerasData(state, _choose_steps(state, steps))
    except BaseException:
        state.close()
        raise


def _choose_steps(state: LoaderState, steps: int | None) -> int:
    try:
        batches = len(state)
    except TypeError as error:
        if steps is None:
            raise TypeError(f"{error}. Pass steps=, the number of batches in an epoch.") from None
        return integer("steps", steps, least=1)
    if steps is not None and integer("steps", steps, least=1) > batches:
        raise ValueError(f"steps={steps}, but an epoch has only {batches} batches")
    if not batches:
        raise ValueError("an epoch has no batches: the dataset is empty, or drop_last leaves nothing of it")
    return batches if steps is None else int(steps)
