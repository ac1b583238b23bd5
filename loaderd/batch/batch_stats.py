"""Measure where a batch's time went: waiting for the disk or the network, decoding, or user code."""

from resource import RUSAGE_THREAD, getrusage
from time import perf_counter

from loaderd.protocol.requests import Report, add_traffic

_BLOCK_BYTES = 512  # the unit of ru_inblock
_BRIEF_S = 2e-5  # too short a time to have waited for storage in


class BatchStats:
    """Collects one batch's timings, skipped samples and warnings for its `Report`.

    Each `charge_` method books the time since the last charge or `resume`. Call `resume` first.
    """

    def __init__(self) -> None:
        self.skipped: list[tuple[int | str, str]] = []
        self.warnings: list[tuple[str, str]] = []
        self._disk_s = self._copy_s = self._decode_s = self._transform_s = 0.0
        self._blocks = 0
        self._traffic: dict[str, float] = {}
        self.is_substitute = False

    def resume(self) -> None:
        """Start the clock. The time since the last charge is dropped, since it belongs to another batch."""
        self._time, self._usage = perf_counter(), getrusage(RUSAGE_THREAD)

    def skip(self, sample: int | str, reason: str) -> None:
        self.skipped.append((sample, reason))

    def substitute(self, sample: int | str) -> None:
        self.is_substitute = True
        self.warnings.append(("", f"every sample of a batch was skipped, so sample {sample} is a substitute for them"))

    def forget_samples(self) -> None:
        """Drop the record of skips and substitutes, for a batch that is begun again."""
        if self.skipped:
            self.skipped, self.is_substitute = [], False
            self.warnings = [warning for warning in self.warnings if warning[0]]

    def charge_reading(self, traffic: dict[str, float], *, decoded: bool) -> None:
        """Book the traffic's wait to the network, other sleep to the disk, and the rest to decoding or to copying."""
        wall, asleep, _ = self._lap()
        if traffic:
            if network_s := min(wall, traffic.get("network_s", 0)):  # threads may have waited side by side
                traffic, wall, asleep = traffic | {"network_s": network_s}, wall - network_s, max(0, asleep - network_s)
            add_traffic(self._traffic, traffic)
        self._disk_s += asleep
        self._decode_s += wall - asleep if decoded else 0
        self._copy_s += 0 if decoded else wall - asleep

    def charge_user_code(self) -> None:
        """Book the time to user code, less its sleep and its time in the kernel if it read from storage."""
        system_s = self._usage.ru_stime
        wall, asleep, read_storage = self._lap(_BRIEF_S)
        disk_s = min(wall, asleep + self._usage.ru_stime - system_s) if read_storage else 0
        self._disk_s += disk_s
        self._transform_s += wall - disk_s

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
            self._traffic,
        )

    def _lap(self, brief_s: float = 0.0) -> tuple[float, float, bool]:
        """End a lap, and return its length, the part spent asleep, and whether it read storage.

        The kernel is not asked about a lap shorter than `brief_s`.
        """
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
