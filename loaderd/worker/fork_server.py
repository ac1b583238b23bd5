"""The single-threaded parent of workers. Each is forked from the same clean copy, so replacing one takes a moment."""

import gc
import multiprocessing
import os
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

import numpy.ma  # noqa: F401  (np.unique would import it in every worker)

from loaderd.batch.user_code import UserCode, limit_threads, reopen
from loaderd.errors import ShortageError
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import Reap, Reaped, Spawn, Starved
from loaderd.protocol.requests import DiskCacheSettings
from loaderd.storage.confinement import confine
from loaderd.system.descriptors import closing_fd
from loaderd.system.heap import release_free_heap
from loaderd.system.shortage import starting_process
from loaderd.worker.parent_death import continue_without_parent, die_with_parent
from loaderd.worker.process import Worker

STOP_SIGNAL = signal.SIGRTMIN  # SIGTERM's handler would be inherited by the processes that user code starts
STOP_GRACE_S = 1.0  # for a worker to finish its batch when the pass has ended


def serve_declarations(fd: int, roots: list[str], disk_cache: str | None, disk_cache_size: int | None) -> None:
    """Run the fork server for declared data, confined to `roots`. A daemon launches it as a clean process."""
    die_with_parent(os.getppid())
    confine(roots)
    _serve(Channel.inherit(fd), None, {}, DiskCacheSettings(disk_cache, disk_cache_size) if disk_cache else None)
    os._exit(0)


def serve_user_code(connection: socket.socket, code: UserCode, offsets: dict[int, int]) -> None:
    """Run the fork server for user code, in a process that a loader has forked from its trainer.

    `offsets` is what `readable_files` returned in the trainer.
    """
    continue_without_parent()  # SIGKILL would not do: it also comes when the thread that forked ends
    gc.freeze()  # collecting the trainer's garbage here would run its finalizers twice, and copy its pages
    os.setsid()  # Ctrl-C is for the trainer to handle
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # or it could have no children
    limit_threads()
    release_free_heap()  # or a leak could fill the trainer's freed memory without showing as growth
    _serve(Channel.inherit(connection.detach()), code, offsets, None)


def _serve(
    channel: Channel, code: UserCode | None, offsets: dict[int, int], disk_cache: DiskCacheSettings | None
) -> None:
    """Fork and reap workers as the daemon asks, and end them all when its channel closes."""
    # multiprocessing's fork, since it gives the managers and queues in a user's dataset connections of their own.
    context = multiprocessing.get_context("fork")
    workers: dict[int | None, BaseProcess] = {}
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                message, fd = channel.receive()
                with closing_fd(fd):
                    if isinstance(message, Spawn) and fd is not None:
                        arguments = fd, message.number, code, offsets, disk_cache, os.getpid()
                        worker = context.Process(target=_work, args=arguments)
                        if _start(worker, fd):
                            workers[worker.pid] = worker
                    elif isinstance(message, Reap):
                        channel.send(Reaped(message.pid, _end([workers.pop(message.pid)])[0]))
    finally:
        if code is not None:
            _ask_to_stop(list(workers.values()))
        _end(list(workers.values()))


def _start(worker: BaseProcess, fd: int) -> bool:
    """Start a worker, or else tell the daemon, over that worker's channel, what the machine lacks."""
    try:
        with starting_process("a worker"):
            worker.start()
    except ShortageError as shortage:
        with suppress(ConnectionError):  # the daemon no longer wants it
            os.write(fd, Starved(str(shortage)).encode())
        return False
    return True


def _work(
    fd: int,
    number: int,
    code: UserCode | None,
    offsets: dict[int, int],
    disk_cache: DiskCacheSettings | None,
    parent: int,
) -> None:
    die_with_parent(parent)
    reopen(offsets)
    worker = Worker(Channel.inherit(fd), number, code, disk_cache)
    signal.signal(STOP_SIGNAL, lambda *_: worker.stop())
    worker.run()
    signal.signal(STOP_SIGNAL, signal.SIG_IGN)  # multiprocessing still has the user's queues to flush


def _ask_to_stop(workers: list[BaseProcess]) -> None:
    """Signal the workers to stop after their batch, and wait up to `STOP_GRACE_S` for them.

    Killed at once, they could keep a lock of the user's for ever, or lose what they have put on a queue.
    """
    for worker in workers:
        if worker.pid is not None and worker.is_alive():
            os.kill(worker.pid, STOP_SIGNAL)
    deadline = time.monotonic() + STOP_GRACE_S
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))


def _end(workers: list[BaseProcess]) -> list[int]:
    """Kill the workers, and return their exit codes."""
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()
    return [worker.exitcode or 0 for worker in workers]
