"""Find a source's length where asking for it changes nothing."""

import sys
from contextlib import suppress
from typing import Any


def harmless_length(source: Any) -> int | None:
    """Return the batches in a pass, or None. A sampler of the user's may draw random numbers to count its own."""
    with suppress(Exception):  # each kind of source has its own way of having no length
        if not is_data_loader(source):
            if hasattr(type(source), "__getitem__"):
                return len(source) if hasattr(source, "__len__") else int(source.num_batches)
        elif not isinstance(source.dataset, sys.modules["torch.utils.data"].IterableDataset):
            samplers = source.sampler, source.batch_sampler, getattr(source.batch_sampler, "sampler", None)
            if all(each is None or type(each).__module__.startswith("torch.") for each in samplers):
                return len(source)
    return None


def is_data_loader(source: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.DataLoader)
