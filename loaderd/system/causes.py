"""Follow an exception back to what led to it."""

import inspect
import traceback
from collections.abc import Iterator


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and what led to it, but no exception that a caller just happens to be handling."""
    yield error
    seen, link = {id(error)}, error.__cause__ or error.__context__
    while link is not None and id(link) not in seen and not _is_handled_outside(link, error):
        yield link
        seen.add(id(link))
        link = link.__cause__ or link.__context__


def _is_handled_outside(earlier: BaseException, error: BaseException) -> bool:
    """Whether `earlier` was caught by a function that still runs, and that `error` has not yet reached."""
    catcher = earlier.__traceback__ and earlier.__traceback__.tb_frame
    is_running = any(frame is catcher for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return is_running and not any(frame is catcher for frame, _ in traceback.walk_tb(error.__traceback__))
