"""Whichever of loaderd's processes is killed or stopped, the stream goes on unchanged."""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from itertools import islice

import psutil
import pytest
from service_tools import NUMPY, expected, is_alive, open_files, private_daemon, with_patch

import loaderd as ld
from loaderd.system.descriptors import closing_fd
from loaderd_client.transport import bundling, forking
from loaderd_client.transport.connection import Connection
from support import REPOSITORY, Served, numbered, numbers_in, wait_until

WIDE = 2**14  # so that batches are lent, not copied
each_signal = pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])


@pytest.fixture(autouse=True)
def small_bundles(monkeypatch):
    """Otherwise a few requests would cover an epoch, and a fault would come after all of the reading."""
    monkeypatch.setattr(bundling, "BUNDLE_BATCHES", 2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("wide"), 400, WIDE)


@pytest.fixture
def served(tmp_path, tmp_path_factory):
    with Served(tmp_path / "daemon", tmp_path_factory.getbasetemp(), "--workers", "2") as daemon:
        yield daemon


def stream_around(loader, *faults):
    """An epoch, with a few batches before each fault and most of them after the last."""
    batches, numbers = iter(loader), []
    for fault in faults:
        numbers += numbers_in(islice(batches, 3))
        fault()
    return numbers + numbers_in(batches)


def strike(processes, number):
    assert processes
    for process in processes:
        process.send_signal(number)


def settled_children(server, workers):
    """An indexer outlives its answer by a moment, in which the daemon also continues stopped processes."""
    wait_until(lambda: len(server.children()) == workers)
    return server.children()


def fork_server_of(parent):
    [server] = [child for child in parent.children() if "loaderd.daemon.private:main" not in child.cmdline()]
    return server


@each_signal
def test_workers_are_replaced(data, served, number):
    with ld.Loader(data, 8, address=served.address, **NUMPY) as loader:
        workers = settled_children(fork_server_of(psutil.Process(served.process.pid)), 2)
        assert stream_around(loader, lambda: strike(workers, number)) == expected(data)
        assert loader.stats().worker_restarts >= 1
    wait_until(lambda: len(served.status()["workers"]) == 2)


@each_signal
@pytest.mark.parametrize("transform", [None, dict], ids=["clean", "user code"])
def test_the_fork_server_and_its_workers(data, number, transform):
    before = set(psutil.Process().children())
    with ld.Loader(data, 8, num_workers=2, transform=transform, **NUMPY) as loader:

        def fault():
            own = set(psutil.Process().children()) - before - {private_daemon()}
            [server] = own if transform else private_daemon().children()
            strike([*settled_children(server, 2), server], number)

        assert stream_around(loader, fault) == expected(data)


@each_signal
@pytest.mark.parametrize("transform", [None, dict], ids=["clean", "user code"])
def test_the_private_daemon(data, number, transform):
    with ld.Loader(data, 8, num_workers=2, transform=transform, **NUMPY) as loader:
        assert stream_around(loader, lambda: strike([private_daemon()], number)) == expected(data)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_shared_daemon_restarts(data, served, number):
    def restart():
        served.process.send_signal(number)
        served.process.wait()
        served.start()

    with ld.Loader(data, 8, address=served.address, **NUMPY) as loader:
        kept = next(iter(loader))
        loader.set_epoch(0)
        assert stream_around(loader, restart) == expected(data)
    assert numbers_in([kept]) == expected(data)[:8]


def test_a_silent_shared_daemon_is_an_error_that_loses_nothing(data, served, monkeypatch):
    monkeypatch.setenv("LOADERD_WAIT", "0")
    with ld.Loader(data, 8, address=served.address, **NUMPY) as loader:
        batches, numbers = iter(loader), []
        served.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ld.DaemonError, match=f"no daemon answered at {served.address}"):
            for batch in batches:
                numbers += numbers_in([batch])
        served.process.send_signal(signal.SIGCONT)
        monkeypatch.delenv("LOADERD_WAIT")
        assert numbers + numbers_in(batches) == expected(data)


def test_an_error_in_connecting_again_loses_no_batch(tmp_path, served):
    data = numbered(tmp_path / "data", 200, WIDE)
    with ld.Loader(data, 8, address=served.address, **NUMPY) as loader:
        numbers = numbers_in([next(batches := iter(loader))])
        served.process.kill()
        served.process.wait()
        (tmp_path / "data").rename(tmp_path / "away")
        served.start()
        for _ in range(2):
            with pytest.raises(ld.DataError):
                for batch in batches:
                    numbers += numbers_in([batch])
        (tmp_path / "away").rename(tmp_path / "data")
        assert numbers + numbers_in(batches) == expected(data)


@pytest.mark.parametrize("source", [range(6), lambda: (yield from range(6))], ids=["mapped", "generator"])
def test_a_failed_fork_loses_no_batch(source, monkeypatch):
    def refuse(process):
        raise OSError(errno.ENOMEM, "no memory for a fork")

    with ld.Loader(source, 2, num_workers=1, framework="numpy") as loader:
        batches = iter(loader)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot start: memory has run out"):
            patch.setattr(multiprocessing.context.ForkProcess, "start", refuse)
            next(batches)
        assert loader.state_dict()["cursor"] == 0
        assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]


def test_data_that_changed_while_the_daemon_was_away_is_an_error(tmp_path, served):
    with ld.Loader(numbered(tmp_path / "data", 200, WIDE), 8, address=served.address, **NUMPY) as loader:
        served.process.kill()
        served.process.wait()
        numbered(tmp_path / "data", 100, WIDE)
        served.start()
        with pytest.raises(ld.DataError, match="from 200 to 100"):
            list(loader)


@pytest.mark.parametrize("method", ["submit", "answered", "close_job"])
def test_an_error_inside_the_daemon_costs_only_a_reconnection(tmp_path, data, method):
    program = with_patch(f"""
        import itertools
        from loaderd.daemon.scheduler import Scheduler
        sound, calls = Scheduler.{method}, itertools.count({method == "close_job"} * 5)
        Scheduler.{method} = lambda *args, **kwargs: 1 / 0 if next(calls) == 5 else sound(*args, **kwargs)
    """)
    with Served(tmp_path, tmp_path.parent, program=program) as served:
        with ld.Loader(data, 8, address=served.address, **NUMPY) as loader:
            assert stream_around(loader, lambda: ld.Loader(data, address=served.address, **NUMPY).close()) == expected(
                data
            )
        assert "ZeroDivisionError" in served.log.read_text()
        wait_until(lambda: not served.status()["memory"]["used_bytes"])


@each_signal
def test_the_indexer(tmp_path, number):
    """Its cache file is a pipe here, so it waits until the test has struck."""
    data = numbered(tmp_path / "data", 10)
    with Served(tmp_path, tmp_path) as served:

        def cached():
            ld.Loader(data, address=served.address, **NUMPY).close()
            return next((tmp_path / "cache").rglob("*.index"), None)

        cache = wait_until(cached)
        cache.unlink()
        os.mkfifo(cache)
        server = fork_server_of(psutil.Process(served.process.pid))
        workers = {worker["pid"] for worker in served.status()["workers"]}
        wait_until(lambda: len(server.children()) == len(workers))
        script = f"""
            import os, psutil
            with open({str(cache)!r}, "wb"):
                os.unlink({str(cache)!r})
                [indexer] = [c for c in psutil.Process({server.pid}).children() if c.pid not in {workers}]
                indexer.send_signal({int(number)})
        """
        with (
            subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)]) as striker,
            ld.Loader(data, 4, address=served.address, **NUMPY) as loader,
        ):
            assert numbers_in(loader) == expected(data)
        assert striker.returncode == 0


def test_a_stalled_or_killed_client_harms_nobody_and_frees_everything(data, served, tmp_path_factory):
    idle = set(open_files(served.process.pid))
    folder = tmp_path_factory.mktemp("other")
    numbered(folder, 400, WIDE)
    with start_trainer(folder, f"address={served.address!r}") as trainer:
        trainer.send_signal(signal.SIGSTOP)
        with ld.Loader(data, 8, address=served.address, **NUMPY) as loader:
            assert numbers_in(loader) == expected(data)
        trainer.kill()
    wait_until(lambda: set(open_files(served.process.pid)) <= idle)
    status = served.status()
    assert not status["jobs"] and not status["memory"]["used_bytes"] and not status["worker_restarts"]
    for worker in status["workers"]:
        own = psutil.Process(worker["pid"])
        wait_until(lambda own=own: not any(path.endswith(".npy") for path in open_files(own.pid)))
        wait_until(lambda own=own: not any("memfd:" in m.path or m.path.endswith(".npy") for m in own.memory_maps()))


def start_trainer(folder, keywords, forks=False):
    """Returns once it is in the middle of an epoch. It has a session of its own, like a job in a terminal."""
    script = f"""
        import os, signal, sys, loaderd as ld
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.excepthook = lambda kind, *_: print(kind.__name__, file=sys.stderr)  # so any traceback is a helper's
        data = ld.dataset(x=ld.npy("x_{{n}}.npy").rows(), root={str(folder)!r})
        loader = ld.Loader(data, 8, framework="numpy", {keywords})
        batches = iter(loader)
        next(batches)
        if (child := os.fork() if {forks} else -1) == 0:
            os._exit(len(sys.stdin.read()))
        if child > 0:
            os.setpgid(child, child)  # not left to the child, which may not run before the group is killed
        print(child, flush=True)
        while True:
            for batch in loader:
                pass
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    trainer = subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], start_new_session=True, **pipes)
    trainer.child = int(trainer.stdout.readline())
    return trainer


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
@pytest.mark.parametrize("keywords", ["num_workers=2", "transform=dict, persistent_workers=True"])
def test_nothing_outlives_the_trainer_even_while_a_child_of_it_lives(tmp_path, number, keywords):
    """Its memory and sockets have no names, so they go with these processes."""
    numbered(tmp_path, 100, WIDE)
    with start_trainer(tmp_path, keywords, forks=True) as trainer:
        parent = psutil.Process(trainer.pid)
        [daemon] = [p for p in parent.children() if "loaderd.daemon.private:main" in p.cmdline()]
        settled_children(fork_server_of(daemon), 0 if "transform" in keywords else 2)
        helpers = [p for p in parent.children(recursive=True) if p.pid != trainer.child]
        [name] = {socket.laddr for socket in daemon.net_connections("unix") if socket.laddr}
        assert name.startswith("@")
        assert not [path for p in helpers if is_alive(p) for path in open_files(p.pid) if path.startswith("/dev/shm")]
        if number == signal.SIGKILL:
            daemon.suspend()  # even so
        os.killpg(trainer.pid, number)
        try:
            assert trainer.wait(30) == -number
        finally:
            trainer.kill()
        wait_until(lambda: not any(map(is_alive, helpers)))
        assert name not in [socket.laddr for socket in psutil.net_connections("unix")]
        assert is_alive(psutil.Process(trainer.child))
        trainer.stdin.close()
        errors = trainer.stderr.read()
        assert b"Traceback" not in errors and errors.count(b"KeyboardInterrupt") == (number == signal.SIGINT)
    wait_until(lambda: os.waitpid(trainer.child, 0))


@pytest.mark.parametrize("method", ["send", "receive"])
@pytest.mark.parametrize("is_after", [False, True], ids=["before", "after"])
def test_a_loader_survives_an_interrupt_around_any_message(data, address, monkeypatch, method, is_after):
    sound, calls = getattr(Connection, method), []

    def interrupted(*args, **kwargs):
        calls.append(None)
        is_due = len(calls) in (2, 5, 9)
        result = None if is_due and not is_after else sound(*args, **kwargs)
        if not is_due:
            return result
        with closing_fd(result and result[1]):
            raise KeyboardInterrupt

    with ld.Loader(data, 8, address=address, **NUMPY) as loader:
        monkeypatch.setattr(Connection, method, interrupted)
        batches, numbers, interrupts = iter(loader), [], 0
        while len(numbers) < 400:
            try:
                numbers += numbers_in([next(batches)])
            except KeyboardInterrupt:
                interrupts += 1
    assert (numbers, interrupts) == (expected(data), 3)


def test_a_loader_survives_a_real_interrupt_while_it_waits(tmp_path):
    trainer, flag = os.getpid(), tmp_path / "interrupted"

    def interrupt_once(sample):
        if sample["y"] == 0 and not flag.exists():
            flag.touch()
            os.kill(trainer, signal.SIGUSR1)
            time.sleep(60)
        return sample

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ld.Loader(numbered(tmp_path, 20), 4, transform=interrupt_once, framework="numpy") as loader:
            batches = iter(loader)
            with pytest.raises(KeyboardInterrupt):
                next(batches)
            assert numbers_in(batches) == list(range(20))
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.timeout(300)  # longer than the script waits, since its report names the processes that hang
def test_a_short_run_of_random_faults():
    script = REPOSITORY / "benchmarks" / "faults.py"
    done = subprocess.run([sys.executable, script, "--faults", "12", "--seed", "1"], capture_output=True, text=True)
    assert done.returncode == 0 and "nothing left" in done.stdout, done.stdout + done.stderr


def test_a_sample_that_kills_workers_is_named(tmp_path):
    def crash(sample):
        if sample["y"] == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    with ld.Loader(numbered(tmp_path, 12), 4, transform=crash, framework="numpy") as loader:
        first = next(batches := iter(loader))
        with pytest.raises(ld.DataError, match=r"sample 5\b.*3 workers in a row .* SIGKILL"):
            next(batches)
        assert numbers_in([first, *batches]) == [0, 1, 2, 3, 8, 9, 10, 11]


def test_an_iterable_cannot_be_redone():
    def numbers():
        yield 1
        os._exit(3)

    with ld.Loader(numbers, framework="numpy") as loader, pytest.raises(ld.DaemonError, match="status 3.*redone"):
        list(loader)


def test_a_fork_server_that_is_stopped_before_its_first_worker(data, monkeypatch):
    sound = forking.serve_user_code

    def stopped_at_birth(*arguments):
        signal.raise_signal(signal.SIGSTOP)
        sound(*arguments)

    monkeypatch.setattr(forking, "serve_user_code", stopped_at_birth)
    with ld.Loader(data, 100, transform=dict, **NUMPY) as loader:
        assert numbers_in(loader) == expected(data)


LINGERING = """
import os, sys, time
from pathlib import Path
import loaderd as ld
from loaderd.worker import fork_server
from loaderd_client.transport import forking

def linger():
    if not (marker := Path(sys.argv[1])).is_symlink():
        parent = os.getppid()
        marker.symlink_to(str(os.getpid()))
        while os.getppid() == parent:
            time.sleep(0.01)

if sys.argv[2] == "leaving fork server":
    forking.serve_user_code = lambda *arguments: (fork_server.serve_user_code(*arguments), linger())
else:
    fork_server._work = lambda *arguments, work=fork_server._work: (linger(), work(*arguments))
with ld.Loader(range(4), 2, num_workers=1, framework="numpy") as loader:
    list(loader)
    sys.stdin.read()
"""


@pytest.mark.parametrize("role", ["leaving fork server", "newborn worker"])
def test_a_stopped_helper_does_not_outlive_its_parent(tmp_path, role):
    marker = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", LINGERING, marker, role], stdin=subprocess.PIPE):
        wait_until(marker.is_symlink)
        helper = psutil.Process(int(os.readlink(marker)))
        helper.suspend()
        helper.parent().kill()
        wait_until(lambda: not is_alive(helper))
