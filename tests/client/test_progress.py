"""The bar that indexing shows."""

from types import SimpleNamespace

from loaderd.protocol.messages import Progress
from loaderd_client import progress


def test_many_short_scans_leave_at_most_a_line_a_second(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now = 0
    bar = progress.ProgressBar()
    for source in range(100):
        now = source / 16
        bar.show(Progress(f"{source}.npy", 0, 1))
    bar.close()
    assert capsys.readouterr().err.count("\n") == 6
