"""The bars that indexing and exports show."""

from types import SimpleNamespace

import pytest

import loaderd as ld
from loaderd.protocol.messages import Progress
from loaderd_client import progress
from support import numbered


def test_many_short_scans_leave_at_most_a_line_a_second(monkeypatch, terminal):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now = 0
    bar = progress.ProgressBar()
    for source in range(100):
        now = source / 16
        bar.show(Progress(f"{source}.npy", 0, 1))
    bar.close()
    assert terminal.readouterr().err.count("\n") == 6


@pytest.fixture(params=[0, 1])
def export(request, tmp_path, monkeypatch):
    """Indexes and exports a dataset, with and without a daemon."""

    def export(**keywords):
        with ld.Loader(numbered(tmp_path, 8), 2, num_workers=request.param, framework="numpy", **keywords) as loader:
            ld.export(loader, tmp_path / "out")

    monkeypatch.setattr(progress, "QUIET_S", 0)
    return export


def test_a_terminal_gets_bars(export, terminal):
    export()
    shown = terminal.readouterr().err
    assert "indexing" in shown and "exporting" in shown


def test_a_log_gets_none(export, capfd):
    export()
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_loader_turns_them_off(export, terminal):
    export(progress=False)
    assert terminal.readouterr().err == ""


def test_so_does_the_environment(export, terminal, monkeypatch):
    monkeypatch.setenv("LOADERD_PROGRESS", "0")
    export()
    assert terminal.readouterr().err == ""
