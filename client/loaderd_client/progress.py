"""Progress bars for long scans and for exports."""

import sys
import threading
import time
from typing import Any

from loaderd.errors import printable
from loaderd.protocol.messages import Progress
from loaderd.system.environment import count_in

QUIET_S = 1.0  # a shorter scan shows nothing, and does not load tqdm


class ProgressBar:
    """Shows a scan's `Progress` messages, once the scan has taken long enough to need a bar."""

    def __init__(self, *, is_wanted: bool = True) -> None:
        self._is_wanted, self._began = is_wanted, time.monotonic()
        self._bar: Any = None
        self._label: str | None = None

    def show(self, progress: Progress) -> None:
        if progress.label != self._label:
            if time.monotonic() - self._began < QUIET_S:  # so many short scans do not each leave a line
                return
            self.close()
            self._bar = bar(
                f"indexing {progress.label}", progress.total, "file", progress.done, is_wanted=self._is_wanted
            )
            self._label, self._began = progress.label, time.monotonic()
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def bar(description: str, total: int | None, unit: str, done: int = 0, *, is_wanted: bool = True) -> Any:
    """Make a tqdm bar that starts no thread and does not touch multiprocessing.

    It shows on a terminal or in a notebook, and never in a file or a pipe.
    """
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """tqdm without its monitor thread, which would outlive the bar in a process that forks."""

        monitor_interval = 0

    # tqdm's own lock is multiprocessing's, which fixes the start method and may start a resource tracker.
    Bar.set_lock(threading.RLock())
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    is_off = not is_wanted or count_in("LOADERD_PROGRESS") == 0
    disable = True if is_off else False if in_notebook else None  # None asks whether it is a terminal
    return Bar(desc=printable(description), total=total, unit=unit, initial=done, miniters=1, disable=disable)
