"""User code that crashes, hangs or raises: the stream is unchanged, or the error names the sample."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import threadpoolctl

import loaderd as ld
from differential import Made, assert_same, values
from loaderd.protocol.channel import Channel
from loaderd.worker.process import Worker
from support import numbered, wait_until

here_and_in_workers = pytest.mark.parametrize("num_workers", [0, 2])


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def once(marker, fault):
    if not marker.exists():
        marker.touch()
        fault()


def tensor(size):
    import torch

    return torch.ones(size)


def told(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


@pytest.mark.parametrize("fault", [segfault, sys.exit, lambda: time.sleep(600)], ids=["crash", "exit", "hang"])
def test_the_stream_survives_a_fault(tmp_path, fault):
    def draw(index):
        if index == 13 and os.getpid() != trainer:
            once(tmp_path / "happened", fault)
        return index, np.random.rand(2)

    trainer, keywords = os.getpid(), {"batch_size": 4, "shuffle": True, "seed": 0, "timeout": 1.5}
    with ld.Loader(Made(draw, 40), num_workers=2, **keywords) as loader:
        assert_same(list(loader), list(ld.Loader(Made(draw, 40), num_workers=0, **keywords)))
        assert loader.stats().worker_restarts >= 1


def test_declared_samples_are_the_same_when_read_again_one_by_one(tmp_path):
    for number in range(12):
        np.save(tmp_path / f"{number}.npy", np.arange(3 + number, dtype=">i2"))
    (tmp_path / "all").mkdir()
    np.save(tmp_path / "all/rows.npy", np.arange(24.0).reshape(12, 2))
    np.save(tmp_path / "all/labels.npy", np.arange(12))
    fields = {
        "ragged": ld.npy("{id}.npy", dtype="float32"),
        "window": ld.npy("{id}.npy").random_window(8),
        "row": ld.npy("all/rows.npy").rows(name="id"),
        "label": ld.npy("all/labels.npy").rows(name="id"),
        "name": ld.column("id"),
    }
    dataset, keywords = ld.dataset(root=tmp_path, **fields), {"batch_size": 4, "seed": 0, "pad": -1}
    expected = list(ld.Loader(dataset, num_workers=0, **keywords))
    assert "window_length" in expected[0] and "window_mask_length" not in expected[0]

    def scribble(sample):
        kept = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in sample.items()}
        sample["row"] += 1
        sample["ragged"] += 1
        return kept

    def crash_once(_):
        once(tmp_path / "crashed", segfault)

    for transform in (None, scribble):
        (tmp_path / "crashed").unlink(missing_ok=True)
        with ld.Loader(dataset, num_workers=1, transform=transform, worker_init_fn=crash_once, **keywords) as loader:
            assert_same(list(loader), expected)
            assert loader.stats().worker_restarts == 1
            loader.set_epoch(0)
            assert_same(list(loader), expected)


def test_a_sample_that_keeps_killing_workers_is_named(tmp_path):
    def transform(sample):
        return segfault() if sample["y"] == 6 else sample["y"]

    with ld.Loader(numbered(tmp_path, 12), 4, num_workers=2, transform=transform) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1, 2, 3]
        with pytest.raises(ld.DataError, match=r"sample 6 \(.*x_1.npy.*3 workers.*SIGSEGV"):
            next(batches)
        assert values(batches) == [8, 9, 10, 11]


def test_a_sample_that_always_hangs_is_named():
    loader = ld.Loader(Made(lambda index: time.sleep(600 * (index == 2)), 4), 4, num_workers=1, timeout=0.5)
    with loader, pytest.raises(ld.DataError, match="sample 2.*timeout of 0.5 s"):
        list(loader)


def test_killing_samples_can_be_skipped_even_as_substitutes():
    dataset = Made(lambda index: segfault() if index in (2, 3, 4) else index, 8)
    with ld.Loader(dataset, 2, num_workers=2, on_error="skip") as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1], [5], [5], [6, 7]]
        assert [skipped.sample for skipped in loader.stats().skipped] == [2, 3, 4]


@here_and_in_workers
def test_skipped_samples_are_logged_and_listed(num_workers, caplog):
    dataset = Made(lambda index: index + 0 // (index not in (1, 3, 4, 5)), 9)
    with ld.Loader(dataset, 3, num_workers=num_workers, on_error="skip") as loader:
        assert [batch.tolist() for batch in loader] == [[0, 2], [6], [6, 7, 8]]
        assert [sample for sample, error in loader.stats().skipped if "ZeroDivisionError" in error] == [1, 3, 4, 5]
    assert "skipped sample 4" in caplog.text and "sample 6 is a substitute" in caplog.text


@here_and_in_workers
def test_a_substitute_is_one_of_the_samplers_own_choices(num_workers):
    dataset = Made(lambda index: index + 0 // (index % 10), 40)
    with ld.Loader(dataset, sampler=[10, 17, 15, 20], num_workers=num_workers, on_error="skip") as loader:
        assert values(loader) == [17, 17, 15, 15]
        assert [skipped.sample for skipped in loader.stats().skipped] == [10, 20]


@pytest.mark.parametrize("sampler", [None, range(5)])
def test_skipping_everything_is_an_error(sampler):
    with pytest.raises(ld.LoaderError, match="every sample.*ZeroDivisionError"):
        list(ld.Loader(Made(lambda _: 1 / 0), 2, sampler=sampler, num_workers=0, on_error="skip"))


@here_and_in_workers
def test_an_exception_returns_with_its_type_traceback_and_index(num_workers):
    class Picky(Exception):
        def __init__(self, first, *, second):
            super().__init__(f"{first} and {second}")
            self.second = second

    def raising_line(index):
        raise errors[index]

    errors = [
        KeyError("key"),
        FileNotFoundError(2, "absent", "path"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        Picky(1, second=2),
        Picky(1, second=threading.Lock()),
        ld.DataError("path", "cause", "Remedy"),
        ConnectionError("the user's own"),
    ]
    with ld.Loader(Made(raising_line, len(errors)), num_workers=num_workers) as loader:
        batches = iter(loader)
        for index, error in enumerate(errors):
            with pytest.raises(type(error)) as caught:
                next(batches)
            assert str(caught.value) == str(error) and f"sample {index}" in told(caught.value)
            assert "raising_line" in (told(caught.value) if num_workers else caught.traceback[-1].name)
            assert "During handling" not in told(caught.value)
        assert not loader.stats().worker_restarts


@pytest.mark.parametrize(
    ("make", "keywords", "error", "message"),
    [
        (lambda _: next(iter(())), {}, RuntimeError, "sample 0 raised StopIteration"),
        (int, {"collate_fn": lambda _: 1 / 0}, ZeroDivisionError, "collate_fn for the samples 0; 1; 2"),
        (int, {"worker_init_fn": lambda _: 1 / 0, "num_workers": 1}, ZeroDivisionError, "worker_init_fn in worker 0"),
        (lambda _: threading.Lock(), {"num_workers": 1}, TypeError, "pickling a batch"),
        pytest.param(
            lambda i: tensor(1 + (i == 2)),
            {"num_workers": 1},
            ld.DataError,
            r"sample 2.*\(2,\).*sample 0.*pad=",
            marks=pytest.mark.torch,
        ),
        (lambda i: {"x": np.ones(1 + (i == 0))}, {}, ld.DataError, r"sample 0, field 'x'.*\(2,\).*sample 1"),
        (lambda i: None if i == 1 else 0.5, {}, ld.DataError, "sample 1.*type"),
        (lambda i: None if i == 1 else tensor(1), {}, ld.DataError, "sample 1.*type"),
        (lambda i: {"b" if i == 2 else "a": 0}, {}, ld.DataError, "sample 2.*keys"),
        (lambda i: [0] * (i // 2), {}, ld.DataError, "sample 2.*length"),
        (int, {"pad": 0}, TypeError, "dicts"),
        (lambda i: {"x": i}, {"output": "y"}, ValueError, r"'y'.*\['x'\]"),
    ],
)
def test_errors_say_where_they_came_from(make, keywords, error, message):
    with ld.Loader(Made(make), 3, **{"num_workers": 0} | keywords) as loader, pytest.raises(error, match=message):
        list(loader)


def test_a_batch_that_fails_as_a_whole_names_all_of_its_samples():
    with pytest.raises(ZeroDivisionError, match=f"the samples {'; '.join(map(str, range(64)))}.$"):
        list(ld.Loader(Made(int, 64), 64, num_workers=0, collate_fn=lambda _: 1 / 0))


def test_cuda_in_a_forked_worker_names_the_way_out(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)  # as after a trainer has used its GPU
    with ld.Loader(Made(lambda _: torch.cuda.init()), num_workers=1) as loader, pytest.raises(RuntimeError) as caught:
        list(loader)
    assert "device=" in told(caught.value) and "multiprocessing_context='spawn'" in told(caught.value)


def test_library_threads_are_capped_in_workers_only():
    import torch

    def threads(_=None):
        torch.ones(300, 300) @ torch.ones(300, 300), np.ones((300, 300)) @ np.ones((300, 300))
        return [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())]

    before = threads()
    with ld.Loader(Made(threads, 1), None, num_workers=1) as loader:
        assert list(loader) == [[1] * len(before)]
    assert threads() == before


def test_a_pass_that_is_left_early_lets_workers_finish_their_samples(tmp_path):
    def slow(index):
        if index:
            (tmp_path / f"began {index}").touch()
            wait_until((tmp_path / "leaving").exists)
            time.sleep(0.1)
            (tmp_path / f"began {index}").unlink()
        return index

    with ld.Loader(Made(slow, 100), num_workers=1) as loader:
        next(iter(loader))
        wait_until((tmp_path / "began 1").exists)
        (tmp_path / "leaving").touch()
    assert not list(tmp_path.glob("began *"))


def test_a_worker_may_be_asked_to_stop_inside_a_finalizer(tmp_path, monkeypatch):
    class Slow:
        def __del__(self):
            (tmp_path / "finalizing").touch()
            time.sleep(0.3)
            (tmp_path / "finalized").touch()

    def fill_and_finalize(*arguments, fill=Worker._fill):
        fill(*arguments)
        slow.append(Slow())

    def receive(*arguments, receive=Channel.receive, **keywords):
        slow.clear()
        return receive(*arguments, **keywords)

    slow = []
    monkeypatch.setattr(Worker, "_fill", fill_and_finalize)
    monkeypatch.setattr(Channel, "receive", receive)
    with ld.Loader(Made(int, 1), num_workers=1, persistent_workers=True) as loader:
        assert values(loader) == [0]
        wait_until((tmp_path / "finalizing").exists)
    assert (tmp_path / "finalized").exists()


TRAINER = """
import time, loaderd as ld
try:
    for batch in ld.Loader([0] + [600] * 9, None, num_workers=2, framework="numpy", transform=time.sleep):
        print("running", flush=True)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize(("number", "last_words"), [(signal.SIGKILL, ""), (signal.SIGINT, "interrupted\n")])
def test_nothing_outlives_a_trainer_whose_workers_are_busy(number, last_words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + TRAINER
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as trainer:
        assert trainer.stdout.readline() == "running\n"
        wait_until(lambda: len(psutil.Process(trainer.pid).children(recursive=True)) == 4)
        family = psutil.Process(trainer.pid).children(recursive=True)
        os.killpg(trainer.pid, number)
        assert trainer.stdout.read() == last_words
    assert not psutil.wait_procs(family, timeout=20)[1]
