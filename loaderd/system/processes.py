"""See from /proc whether another process is getting on."""

from pathlib import Path
from typing import NamedTuple


class ProcessState(NamedTuple):
    """What a process is doing. Both fields are empty if it cannot be seen."""

    letter: str  # as ps shows it
    sleeps: str  # how often it has gone to sleep


def state_of(pid: int | None) -> ProcessState:
    try:
        lines = Path(f"/proc/{pid}/status").read_text("latin-1").split("\n")
    except OSError:
        lines = []
    fields = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return ProcessState(fields.get("State", "")[:1], fields.get("voluntary_ctxt_switches", ""))
