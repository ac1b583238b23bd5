"""Find a step that takes ever longer."""

from itertools import accumulate, pairwise
from statistics import median

from loaderd_client.diagnosis.history import Finding, History, Span
from loaderd_client.stats import SHORTEST_STEP_S

GROWTH_MATTERS = 2.0
PERIOD_GROWTH_MATTERS = 1.5  # of step and wait together
STAGE = 1.3  # times that differ by less than this factor count as the same
WARM_UP_BATCHES = 16
SUSTAINED = 2  # snapshots
QUEUEING_SLACK = 0.15  # of the loop's time
SIZE_SLACK = 1.25


def find_step_growth(history: History) -> Finding | None:
    """Report a step that has doubled by stages.

    A single jump is left alone, since programs do that on purpose: they unfreeze layers, or begin another phase.
    """
    snapshots = [each for each in history.snapshots if each.batches >= WARM_UP_BATCHES]
    if len(snapshots) < 4 * SUSTAINED:
        return None
    late_s = min(each.typical_step_s for each in snapshots[-SUSTAINED:])
    if late_s < GROWTH_MATTERS * max(SHORTEST_STEP_S, min(each.typical_step_s for each in snapshots)):
        return None
    late = Span(snapshots[-SUSTAINED - 1], snapshots[-1])
    spans = [span for span in map(Span._make, pairwise(snapshots)) if span.seconds and _is_comparable(span, late)]
    if len(spans) < 3 * SUSTAINED:
        return None
    early = spans[: len(spans) // 4 + 1]
    early_s = median(span.last.typical_step_s for span in early)
    least_s = max(early_s, SHORTEST_STEP_S)
    # What the step never again fell below, which a slow spell does not raise.
    floors = accumulate((span.last.typical_step_s for span in reversed(spans)), min)
    is_gradual = sum(least_s * STAGE <= floor <= late_s / STAGE for floor in floors) >= SUSTAINED
    # A GPU works while the loop waits for data, so a loader that gets quicker makes the step look longer.
    is_slower = _period_s(late) >= PERIOD_GROWTH_MATTERS * median(map(_period_s, early))
    if not (late_s >= GROWTH_MATTERS * least_s and is_gradual and is_slower):
        return None
    name = "batch_fn" if history.is_export else "step"
    return Finding(
        "step",
        f"Your {name} keeps growing: from {early_s * 1000:,.1f} ms to {late_s * 1000:,.1f} ms over "
        f"{late.last.batches:,} batches. That is not the loader's time. Look for something that the {name} adds to and "
        "then goes through: a list or an array of results, a metric that is never reset, or a tensor that is carried "
        "over without detach().",
    )


def _is_comparable(span: Span, late: Span) -> bool:
    """Say whether a span had neither a calmer machine nor smaller batches, which would explain a quicker step."""
    if not late.seconds:
        return False
    is_calmer = _queued_fraction(span) + QUEUEING_SLACK < _queued_fraction(late)
    return not is_calmer and span.bytes_used / span.batches * SIZE_SLACK >= late.bytes_used / late.batches


def _queued_fraction(span: Span) -> float:
    return (span.last.usage.queued_s - span.first.usage.queued_s) / span.seconds


def _period_s(span: Span) -> float:
    return span.seconds / span.batches
