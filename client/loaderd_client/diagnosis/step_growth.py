"""Find a step that takes ever longer."""

from itertools import accumulate, pairwise, takewhile
from statistics import median

from loaderd_client.diagnosis.history import Finding, History, Span, typical_steps
from loaderd_client.stats import SHORTEST_STEP_S

GROWTH_MATTERS = 2.0
PERIOD_GROWTH_MATTERS = 1.5  # of step and wait together
STAGE = 1.3  # times that differ by less than this factor count as the same
WARM_UP_BATCHES = 16
SUSTAINED = 2  # snapshots
SIZE_SLACK = 1.25


def find_step_growth(history: History) -> Finding | None:
    """Report a step that has doubled by stages, without the time that other programs have taken from it.

    A single jump is left alone, since programs do that on purpose: they unfreeze layers, or begin another phase.
    """
    snapshots = [each for each in history.snapshots if each.batches >= WARM_UP_BATCHES]
    if len(snapshots) < 4 * SUSTAINED:
        return None
    shortest_s = max(SHORTEST_STEP_S, min(each.typical_step_s for each in snapshots))
    if snapshots[-1].typical_step_s < GROWTH_MATTERS * shortest_s:
        return None
    late = Span(snapshots[-SUSTAINED - 1], snapshots[-1])
    # Smaller batches would explain a quicker step.
    least_bytes = late.bytes_used / late.batches / SIZE_SLACK
    spans = [span for span in map(Span._make, pairwise(snapshots)) if span.bytes_used >= least_bytes * span.batches]
    if len(spans) < 3 * SUSTAINED:
        return None
    early = spans[: len(spans) // 4 + 1]
    early_s = median(span.last.typical_step_s for span in early)
    start_s, own_s = max(early_s, SHORTEST_STEP_S), [_own_step_s(spans, place) for place in range(len(spans))]
    if (late_s := min(own_s[-SUSTAINED:])) < GROWTH_MATTERS * start_s:
        return None
    # What the step never again fell below, which a slow spell does not raise.
    floors = accumulate((span.last.typical_step_s for span in reversed(spans)), min)
    halfway = [
        STAGE * start_s <= min(own, floor) and floor <= late_s / STAGE
        for own, floor in zip(own_s[::-1], floors, strict=True)
    ]
    # A GPU works while the loop waits for data, so a loader that gets quicker makes the step look longer.
    is_slower = _period_s(late) >= PERIOD_GROWTH_MATTERS * median(map(_period_s, early))
    if sum(halfway) < SUSTAINED or not is_slower:
        return None
    name = "batch_fn" if history.is_export else "step"
    return Finding(
        "step",
        f"Your {name} keeps growing: from {early_s * 1000:,.1f} ms to {late.last.typical_step_s * 1000:,.1f} ms over "
        f"{late.last.batches:,} batches. That is not the loader's time. Look for something that the {name} adds to and "
        "then goes through: a list or an array of results, a metric that is never reset, or a tensor that is carried "
        "over without detach().",
    )


def _own_step_s(spans: list[Span], place: int) -> float:
    """Return the least that a span's typical step would have taken on an idle machine.

    Every thread's wait for a CPU counts against it, since a step's threads also wait for each other.
    """
    last = spans[place].last
    began = last.batches - typical_steps(last.batches)
    covered = takewhile(lambda span: span.last.batches > began, (spans[each] for each in range(place, -1, -1)))
    return last.typical_step_s * (1 - max(span.queued_fraction for span in covered))


def _period_s(span: Span) -> float:
    return span.seconds / span.batches
