"""Find out why a loop keeps waiting for its batches."""

from loaderd.system.sizes import format_bytes
from loaderd_client.diagnosis.history import Finding, History, Snapshot, Span

WAITING_WARNED_OF = 1 / 3  # of the loop's time
HALF_SPAN_S, HALF_SPAN_BATCHES = 5.0, 8  # a cause must show in two such spans in a row
DISK_MATTERS = 1 / 4  # of the work on a batch
AMPLIFICATION_MATTERS = 4.0  # for reads from storage; twice that for others, which are cheaper
READING_MATTERS = 20 * 2**20  # bytes a second; pipes and imports read less
COPYING_RATE = 100 * 2**20  # bytes for each second of work; decoders take in less
STORING_MATTERS = 0.1  # of the bytes loaded
DRIFT_BYTES = 2 * 2**20  # by which memory moves anyway


def find_cause_of_waiting(history: History) -> Finding | None:
    """Report the most specific cause that has kept the loop waiting for the last ten seconds or more."""
    last = history.snapshots[-1]
    middle = _half_a_span_before(last, history)
    if not (middle and (first := _half_a_span_before(middle, history))):
        return None
    halves, whole = (Span(first, middle), Span(middle, last)), Span(first, last)
    if any(half.wait_fraction < WAITING_WARNED_OF for half in halves):
        return None
    for cause, explain in _CAUSES.items():
        if all(explain(half, history) for half in halves) and (text := explain(whole, history)):
            waited = f"Your loop waited for data {whole.wait_fraction:.0%} of the last {whole.seconds:.0f} s."
            return Finding(cause, f"{waited} {text}")
    return None


def _amplification(span: Span, history: History) -> str | None:
    if not span.bytes_used:
        return None
    if called_for := _overread_bytes(span):
        # Decoding what is read may take the time, as for big pictures.
        is_decoding = not _is_disk_bound(span) and called_for < COPYING_RATE * sum(span.work_s.values())
        if is_decoding or _is_filling_a_cache(span, history, called_for):
            return None
        return (
            f"{_overread(called_for, span)}. The code loads more than a batch needs, such as a whole file or array for "
            "a few rows. Read only that part: file[key][rows], not file[key][:][rows]. ld.dataset's rows, windows and "
            "crops do so."
        )
    # Within memory, what is read around a sample is only early for later ones.
    if span.bytes_read >= AMPLIFICATION_MATTERS * span.bytes_used and _beyond_page_cache(span, history):
        return (
            f"{_overread(span.bytes_read, span)}. The data does not fit in the page cache, and each scattered read "
            "also brings its neighbours, which are dropped unused. Give a memory map madvise(MADV_RANDOM), or let "
            "ld.Loader read an ld.dataset, with shuffle='blocks' if samples are small."
        )
    return None


def _beyond_page_cache(span: Span, history: History) -> str | None:
    if not _is_disk_bound(span):
        return None
    wanted = max(span.bytes_used, span.counted("read_bytes")) or span.bytes_read
    in_a_pass = min(span.bytes_read, wanted) / span.batches * (history.pass_length or 0)
    if max(in_a_pass, span.last.bytes_read) <= (available := history.available_bytes()):
        return None  # a first pass over data that fits
    if in_a_pass > available:
        amount = f"a pass reads about {format_bytes(in_a_pass)} from storage"
    else:
        amount = f"{format_bytes(span.last.bytes_read)} have been read from storage"
    return (
        f"The data has outgrown the page cache: {amount}, at {format_bytes(span.bytes_read / span.seconds)} a second, "
        f"and memory has room for {format_bytes(available)}, beside the "
        f"{format_bytes(span.last.usage.processes[span.last.usage.trainer].memory_bytes)} that the main process holds. "
        f"{history.advice['disk']}"
    )


def _computing(span: Span, history: History) -> str | None:
    work_s = span.work_s
    computing_s = work_s.get("decode", 0) + work_s.get("transform", 0)
    if computing_s <= (1 - DISK_MATTERS) * sum(work_s.values()) or _is_filling_a_cache(span, history, span.bytes_used):
        return None
    advice = history.advice["decode" if work_s.get("decode", 0) > computing_s / 2 else "transform"]
    if called_for := _overread_bytes(span):
        advice += f" {_overread(called_for, span)}, so smaller files or chunks would save much of that work."
    return f"A batch takes {computing_s / span.batches * 1000:,.0f} ms of work. {advice}"


def _is_disk_bound(span: Span) -> bool:
    return span.bytes_read > 0 and span.work_s.get("disk", 0) >= DISK_MATTERS * sum(span.work_s.values())


def _overread_bytes(span: Span) -> int:
    """Return the bytes that calls to read have asked for, if they are many times those used. Otherwise 0."""
    read = span.counted("read_bytes")
    is_many = read >= max(2 * AMPLIFICATION_MATTERS * span.bytes_used, READING_MATTERS * span.seconds)
    return read if span.bytes_used and is_many else 0


def _is_filling_a_cache(span: Span, history: History, loaded: int) -> bool:
    """Say whether this is a first pass that keeps the bytes it has `loaded`, so that later ones will be quick."""
    if (length := history.pass_length) and span.first.batches >= length:
        return False
    work_s, kept = span.work_s, max(span.counted("memory_bytes"), span.counted("written_bytes"))
    if length and work_s.get("decode", 0) > sum(work_s.values()) / 2:  # only a Loader decodes, and it has a cache
        return span.bytes_used / span.batches * length < history.available_bytes()
    return kept > max(DRIFT_BYTES, STORING_MATTERS * loaded)


def _overread(read: int, span: Span) -> str:
    return (
        f"It reads {read / span.bytes_used:,.0f} times the bytes that it uses: {format_bytes(read)} for "
        f"{format_bytes(span.bytes_used)} of batches"
    )


def _half_a_span_before(last: Snapshot, history: History) -> Snapshot | None:
    spans = (Span(first, last) for first in reversed(history.snapshots))
    return next(
        (span.first for span in spans if span.seconds >= HALF_SPAN_S and span.batches >= HALF_SPAN_BATCHES), None
    )


_CAUSES = {"read amplification": _amplification, "page cache": _beyond_page_cache, "cpu": _computing}
