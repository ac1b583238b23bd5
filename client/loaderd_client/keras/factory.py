"""Feed Keras's fit, evaluate and predict."""

from typing import Any

from loaderd.system.extras import require
from loaderd_client.argument_checks import integer
from loaderd_client.iteration.loader_state import LoaderState
from loaderd_client.keras import sources
from loaderd_client.keras.stale_copy import StaleCopyCheck
from loaderd_client.keras.stream import Stream
from loaderd_client.loader import Loader
from loaderd_client.transform_option import functions_in


def keras(dataset: Any, batch_size: int | None, *, output: Any, steps: int | None = None, **keywords: Any) -> Any:
    """Make a `keras.utils.PyDataset` for `fit`, `evaluate` and `predict`. It also has `set_epoch`, `stats` and `close`.

    Args:
        dataset: Anything that `ld.Loader` takes, a PyDataset or a generator. Its `on_epoch_begin` and `on_epoch_end`
            are called as Keras would call them.
        batch_size: The samples in a batch, or None if the dataset gives whole batches.
        output: The fields' names, arranged as Keras expects a batch: inputs, `(inputs, targets)` or `(inputs, targets,
            weights)`. None leaves batches as they are.
        steps: The batches in an epoch. A source without a length needs it, and goes on from one epoch to the next. For
            others it makes epochs shorter.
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

    if hooks := sources.hooks_of(dataset):
        keywords["persistent_workers"] = False  # only new workers see what a hook has changed
    keywords["num_workers"] = sources.choose_workers(dataset, keywords.get("num_workers"))
    source, runs_once = sources.for_loader(dataset, batch_size, keywords), sources.runs_once(dataset)
    state = Loader(source, batch_size, output=output, framework="numpy", **keywords)._state
    try:
        count, has_length = _choose_steps(state, steps)
        # Hooks and a sampler's `set_epoch` are there to prepare a new pass.
        goes_on = runs_once or not (has_length or hooks or state.plan.has_epochs())
        code = [dataset, *functions_in(keywords.get("transform")), keywords.get("collate_fn")]
        check = StaleCopyCheck(code, is_needed=bool(state.job.workers and state.job.code))
        stream = Stream(state, count, check, runs_once=runs_once) if goes_on else None
        return KerasData(state, count, stream, hooks, follows_length=steps is None)
    except BaseException:
        state.close()
        raise


def _choose_steps(state: LoaderState, steps: int | None) -> tuple[int, bool]:
    """Return the batches in an epoch, and whether the source has a length of its own."""
    try:
        batches = len(state)
    except TypeError as error:
        if steps is None:
            raise TypeError(f"{error}. Pass steps=, the number of batches in an epoch.") from None
        return integer("steps", steps, least=1), False
    if steps is not None and integer("steps", steps, least=1) > batches:
        raise ValueError(f"steps={steps}, but an epoch has only {batches} batches")
    if not batches:
        raise ValueError("an epoch has no batches: the dataset is empty, or drop_last leaves nothing of it")
    return batches if steps is None else int(steps), True
