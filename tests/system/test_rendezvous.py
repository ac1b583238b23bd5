"""One user's processes find the same memory by a key, whatever becomes of its other holders."""

import os
import signal
import socket
from contextlib import closing
from pathlib import Path

import pytest

from loaderd.system import locks, rendezvous
from loaderd.system.rendezvous import Rendezvous
from system.machines import forks

NOBODY = 65534


@pytest.fixture
def meet(tmp_path):
    return lambda key="": closing(Rendezvous("loaderd-test", (tmp_path, key), 8))


def hold(meet, report):
    with meet() as own:
        os.pwrite(own.fd, b"mine", 0)
        report(os.fstat(own.fd).st_ino)
        signal.pause()


def test_processes_that_start_together_get_one_memory_and_leave_nothing(meet):
    with forks(6, lambda report: hold(meet, report)) as (_, hear):
        assert len({hear() for _ in range(6)}) == 1
        with meet() as same, meet("other") as other:
            assert (os.pread(same.fd, 4, 0), os.pread(other.fd, 4, 0)) == (b"mine", bytes(4))
    assert same._name not in Path("/proc/net/unix").read_text("latin-1")
    with meet() as later:
        assert os.pread(later.fd, 4, 0) == bytes(4)


def test_a_stopped_holder_is_no_obstacle_and_a_dead_one_is_succeeded(meet):
    with forks(1, lambda report: hold(meet, report)) as ([first], hear):
        hear()
        os.kill(first.pid, signal.SIGSTOP)
        with meet() as second:
            assert not second.announce()
            first.kill()
            first.join()
            assert second.announce()
            with meet() as third:
                assert os.pread(third.fd, 4, 0) == b"mine"


def test_a_name_that_leads_nowhere_means_working_alone(meet):
    with meet() as earlier:
        name = earlier._name
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as taken:
        taken.bind(f"\0{name}")
        with meet() as one, meet() as another:
            assert not os.path.sameopenfile(one.fd, another.fd)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to run as two users")
@pytest.mark.parametrize("is_first", [True, False])
def test_two_users_do_not_share_even_under_one_name(meet, monkeypatch, is_first):
    def as_nobody(report):
        os.setuid(NOBODY)
        with meet() as own:
            report(os.fstat(own.fd).st_ino)
            signal.pause()

    monkeypatch.setattr(rendezvous, "_scope", list)
    if is_first:
        with forks(1, as_nobody) as (_, hear):
            theirs = hear()
            with meet() as own:
                assert os.fstat(own.fd).st_ino != theirs
    else:
        with meet() as own, forks(1, as_nobody) as (_, hear):
            assert os.fstat(own.fd).st_ino != hear()


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_lock_is_awaited_only_while_its_holder_gets_on(meet, monkeypatch, is_busy):
    def take(report):
        locks.try_lock(own.fd, 0)
        report(None)
        if not is_busy:
            signal.pause()  # as a frozen process seems
        while os.fstat(own.fd).st_size < 2 * locks.BRIEF_POLLS:
            pass

    def count_look(pid):
        os.write(own.fd, b"1")
        return real(pid)

    real = locks.state_of
    monkeypatch.setattr(locks, "state_of", count_look)
    with meet() as own, forks(1, take) as (_, hear):
        hear()
        assert locks.LockWaiter(own.fd, locks.BRIEF_POLLS).acquire(0) == is_busy
