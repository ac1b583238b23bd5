"""Where a batch's time went: waiting for the disk, decoding, or user code."""

from __future__ import annotations

from resource import RUSAGE_THREAD, getrusage
from time import perf_counter

from loaderd.protocol.job import Report

_BLOCK_BYTES = 512  # the unit of ru_inblock
_BRIEF_S = 2e-5  # too short a time to have waited for storage in


class BatchStats:
    def __init__(self) -> None:
        """`resume` starts it."""
        self.skipped: list[tuple[int | str, str]] = []
        self.warnings: list[tuple[str, str]] = []
        self._disk_s = self._copy_s = self._decode_s = self._transform_s = 0.0
        self._blocks = 0
        self.is_substitute = False

    def resume(self) -> None:
        """The time since the last charge belongs to another batch."""
        self._time, self._usage = perf_counter(), getrusage(RUSAGE_THREAD)

    def skip(self, sample: int | str, reason: str) -> None:
        self.skipped.append((sample, reason))

    def substitute(self, sample: int | str) -> None:
        self.is_substitute = True
        self.warnings.append(("", f"every sample of a batch was skipped, so sample {sample} is a substitute for them"))

    def forget_samples(self) -> None:
        """The batch is begun again."""
        if self.skipped:
            self.skipped, self.is_substitute = [], False
            self.warnings = [warning for warning in self.warnings if warning[0]]

    def charge_reading(self, *, decoded: bool) -> None:
        wall, asleep, _ = self._lap()
        self._disk_s += asleep
        self._decode_s += wall - asleep if decoded else 0
        self._copy_s += 0 if decoded else wall - asleep

    def charge_user_code(self) -> None:
        wall, asleep, read_storage = self._lap(_BRIEF_S)
        self._disk_s += asleep if read_storage else 0
        self._transform_s += wall - asleep if read_storage else wall

    def charge_collation(self) -> None:
        self._decode_s += self._lap(_BRIEF_S)[0]

    def report(self, samples: int, bytes_used: int, *, is_exhausted: bool = False) -> Report:
        # Reading plain ranges is the disk's doing only if it had to fetch some; else it is a copy from memory.
        return Report(
            samples,
            self._disk_s + (self._copy_s if self._blocks else 0),
            self._decode_s + (0 if self._blocks else self._copy_s),
            self._transform_s,
            self._blocks * _BLOCK_BYTES,
            bytes_used,
            self.skipped,
            self.warnings,
            is_exhausted,
            self.is_substitute,
        )

    def _lap(self, brief_s: float = 0.0) -> tuple[float, float, bool]:
        """Its length, the part spent asleep, and whether it read storage. The kernel is not asked about a brief one."""
        began, self._time = self._time, perf_counter()
        if (wall := self._time - began) < brief_s:
            return wall, 0.0, False
        before, self._usage = self._usage, (after := getrusage(RUSAGE_THREAD))
        if after.ru_nvcsw == before.ru_nvcsw and after.ru_inblock == before.ru_inblock:
            return wall, 0.0, False
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        slept, preempted = after.ru_nvcsw - before.ru_nvcsw, after.ru_nivcsw - before.ru_nivcsw
        self._blocks += after.ru_inblock - before.ru_inblock
        # Time off the CPU is sleep or other processes' turns; the counts of each say roughly how it divides.
        asleep = max(0.0, wall - cpu) * slept / max(1, slept + preempted)
        return wall, asleep, after.ru_inblock > before.ru_inblock
