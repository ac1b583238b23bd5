"""Feed Keras's fit, evaluate and predict."""

from typing import Any

from loaderd.system.extras import require
from loaderd_client.argument_checks import integer
from loaderd_client.iteration.loader_state import LoaderState
from loaderd_client.loader import Loader


def keras(dataset: Any, batch_size: int, *, output: Any, steps: int | None = None, **keywords: Any) -> Any:
    """Make a `keras.utils.PyDataset` for `fit`, `evaluate` and `predict`. It also has `set_epoch`, `stats` and `close`.

    Args:
        dataset: Anything that `ld.Loader` takes.
        batch_size: The samples in a batch.
        output: The fields' names, arranged as Keras expects a batch: inputs, `(inputs, targets)` or `(inputs, targets,
            weights)`.
        steps: The batches in an epoch. A source without a length needs it; for others it makes epochs shorter.
        **keywords: The Loader's keywords, except `device` and `framework`. Pass `shuffle=True` for training, and never
            for `predict`.
    """
    for name in keywords.keys() & {"device", "framework"}:
        raise TypeError(f"ld.keras takes no {name}=: Keras moves and converts batches itself")
    for name in keywords.keys() & {"workers", "use_multiprocessing", "max_queue_size"}:
        reason = "it has worker processes of its own, and num_workers= sets how many"
        raise TypeError(f"ld.keras takes no {name}=: {reason}")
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
