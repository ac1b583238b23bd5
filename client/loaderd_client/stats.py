"""`stats()`: where the time went, which stage is the bottleneck, and what to do about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Literal, NamedTuple

from loaderd.errors import printable
from loaderd.system.sizes import format_bytes

Bottleneck = Literal["disk", "network", "decode", "transform", "consumer"]

TREND_MATTERS = 1.5
SHORTEST_STEP_S = 2e-3  # the time of a shorter step is mostly noise
IDLE_STEP_S = 1e-4  # a loop with shorter steps only measures the loader
SMALL_BATCH_S = 2e-4  # handing a batch over costs about this much
OVERREAD_MATTERS = 2.0
STARTUP_MATTERS = 0.3  # as a share of the whole run
GROWTH_MENTIONED_BYTES = 128 * 2**20
RETRIES_MATTER = 0.02  # as a share of the requests
SMALL_REQUEST_BYTES = 32 * 2**10  # such a request costs far more than its bytes do
FEW_REQUESTS = 16  # for a batch, to hide the latency
ADVICE: dict[Bottleneck, str] = {
    "consumer": "The bottleneck is the consumer: batches are ready before your step asks for them.",
    "disk": "The bottleneck is the disk. Try shuffle='blocks' for small samples, more num_workers, or faster storage.",
    "network": "The bottleneck is the network. With a disk_cache= that has room for the data, only epoch 1 needs it.",
    "decode": "The bottleneck is the CPU's work to decode, copy and collate. More num_workers help if cores are free.",
    "transform": (
        "The bottleneck is your transform or Dataset code. More num_workers help if cores are free; "
        "num_workers=0 lets a profiler see it."
    ),
}


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    sample: Any  # its index
    error: str


@dataclass(frozen=True)
class Stats:
    """The figures of a loader's whole run, from `stats()` of a Loader or of `ld.watch`. Printed, they read as advice.

    Attributes:
        samples: The samples that were handed out.
        batches: The batches that were handed out.
        samples_per_second: The rate over the time inside passes.
        wait_fraction: The part of the loop's time that was spent in `next()`, without each pass's first batch.
        startup_seconds: The total wait for those first batches.
        bottleneck: "consumer" if `wait_fraction` is under 0.15, or else the largest of `worker_seconds`.
        worker_seconds: The workers' time on "disk" (waiting for and reading from storage), "decode" (decoding, copying
            and collating) and "transform" (your code). A dataset in a bucket also has "network".
        bytes_read: The bytes read from storage, as the kernel counts them.
        bytes_used: The bytes in the arrays of batches.
        worker_restarts: How many times a worker was replaced.
        skipped: The index (`sample`) and the `error` of each skipped sample, up to 10,000.
        step_growth: How many times as long your step takes now as at the start.
        loader_growth: The same for the workers' time on a sample.
        step_seconds: Your loop's mean time between batches.
        passes: The passes that have handed out a batch.
        requests: The requests to object stores that batches took. Those of indexing are not counted.
        retries: How many of those repeated one that had failed.
        network_bytes: The bytes that they brought.
        disk_cache_hits: The reads that the disk cache served.
        memory_growth: The bytes by which this process and its workers had grown when they were last looked at.
        findings: The text of each warning so far, by its cause: "step", "memory", "worker memory", "page cache",
            "read amplification" or "cpu".
    """

    samples: int
    batches: int
    samples_per_second: float
    wait_fraction: float
    startup_seconds: float
    bottleneck: Bottleneck
    worker_seconds: dict[str, float]
    bytes_read: int
    bytes_used: int
    worker_restarts: int
    skipped: list[Skipped]
    step_growth: float
    loader_growth: float
    step_seconds: float
    passes: int
    requests: int = 0
    retries: int = 0
    network_bytes: int = 0
    disk_cache_hits: int = 0
    memory_growth: int = field(default=0, kw_only=True)
    findings: dict[str, str] = field(default_factory=dict, kw_only=True)

    _advice: ClassVar[Mapping[Bottleneck, str]] = ADVICE

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been delivered yet."
        parts = self._speed(), self._fetching(), self._reading(), self._trends(), self._faults(), self._findings()
        return "\n".join(chain(*parts))

    def _speed(self) -> Iterator[str]:
        rate = f"{self.samples:,} samples at {self.samples_per_second:,.0f} a second"
        if self.batches == self.passes:
            yield f"{rate}; no pass had a second batch, so nothing was read ahead."
        elif self.step_seconds < IDLE_STEP_S:
            yield f"{rate}. Your loop does next to nothing between batches, so that is the loader's top speed."
        else:
            yield f"{rate}; your loop waited for data {self.wait_fraction:.0%} of its time."
        if self.bottleneck != "consumer" and sum(self.worker_seconds.values()) < SMALL_BATCH_S * self.batches:
            yield "Batches are so quickly made that handing them over is the bottleneck. Use a larger batch_size."
        else:
            yield self._advice[self.bottleneck]
        if self.passes > 2 and self.startup_seconds > STARTUP_MATTERS * self.samples / self.samples_per_second:
            yield (
                f"Besides, each pass waited {self.startup_seconds / self.passes:.2g} s for its first batch. "
                "If workers run your code, persistent_workers=True saves starting them again."
            )

    def _fetching(self) -> Iterator[str]:
        if self.requests:
            yield f"Fetched {format_bytes(self.network_bytes)} over the network, in {self.requests:,} request(s)."
        if self.disk_cache_hits:
            yield f"The disk cache served {self.disk_cache_hits:,} read(s)."
        if self.retries > RETRIES_MATTER * self.requests:
            share = self.retries / self.requests
            yield f"{share:.0%} of the requests were retries: the store is throttling, or it or the network has faults."
        if self.bottleneck != "network":
            return
        if self.requests > self.samples / 2 and self.network_bytes < SMALL_REQUEST_BYTES * self.requests:
            yield "The requests are many and small. If samples share files, shuffle='blocks' fetches many at once."
        elif 0 < self.bytes_used * OVERREAD_MATTERS <= self.network_bytes:
            ratio = self.network_bytes / self.bytes_used
            yield f"That is {ratio:.1f} times what was used: try shuffle='blocks', or look for crops of big values."
        if self.samples < FEW_REQUESTS * self.batches and self.batches / 2 < self.requests:
            yield "A larger batch_size keeps more requests under way."

    def _reading(self) -> Iterator[str]:
        if not self.bytes_read:
            if self.bottleneck != "disk" and not self.requests:  # some file systems count no reads
                yield "Nothing had to be read from storage."
        elif not self.bytes_used:
            yield f"Read {format_bytes(self.bytes_read)} from storage."
        else:
            yield f"Read {format_bytes(self.bytes_read)} from storage for {format_bytes(self.bytes_used)} of batches."
            if self.bottleneck == "disk" and (ratio := self.bytes_read / self.bytes_used) >= OVERREAD_MATTERS:
                yield f"That is {ratio:.1f} times what was used: look for small scattered reads, or crops of big ones."

    def _trends(self) -> Iterator[str]:
        has_slowed = self.loader_growth >= TREND_MATTERS and self.bottleneck != "consumer"
        start = "in epoch 1" if self.passes > 1 else "at the start"
        if has_slowed:
            yield f"The loader has slowed: a sample now takes {self.loader_growth:.1f} times as long as {start}."
        if self.step_growth >= TREND_MATTERS:
            opening = "Besides," if has_slowed else "Over the run, the loader's share is unchanged;"
            yield (
                f"{opening} your step now takes {self.step_growth:.1f} times as long as {start}. "
                "Look for something that it keeps or accumulates."
            )

    def _faults(self) -> Iterator[str]:
        if self.worker_restarts:
            yield f"Workers were replaced {self.worker_restarts:,} time(s)."
        if self.skipped:
            yield f"{len(self.skipped):,} sample(s) were skipped; the first: {printable(self.skipped[0].error)}"

    def _findings(self) -> Iterator[str]:
        yield from (f"Warning: {text}" for text in self.findings.values())
        if self.memory_growth >= GROWTH_MENTIONED_BYTES and not self.findings.keys() & {"memory", "worker memory"}:
            yield f"Memory has grown by {format_bytes(self.memory_growth)}, which may be a warm-up or a cache."
        elif not self.findings and self.bottleneck == "consumer" and self.step_growth < TREND_MATTERS:
            yield "The loop looks healthy so far."
