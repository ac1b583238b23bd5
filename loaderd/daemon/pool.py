"""The workers of one fork server: start them, and tell when each is certainly dead."""

from __future__ import annotations

import itertools
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from loaderd.daemon.async_channel import AsyncChannel
from loaderd.errors import ShortageError
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import Message, Reap, Reaped, Spawn, Started, Starved
from loaderd.system.limits import oom_kills

OUT_OF_MEMORY = "was killed for lack of memory"
START_ATTEMPTS = 4  # a second apart, before a worker that the machine cannot start is reported
OOM_CHECKS_KEPT = 30  # a second apart. A large worker takes seconds to die once the kernel has counted it

_identities = itertools.count()


class Listener(Protocol):
    """Receives a worker's events. `Supervisor` listens to workers that make batches, and `Indexing` to indexers."""

    def on_started(self, worker: WorkerHandle) -> None: ...

    def on_message(self, worker: WorkerHandle, message: Message, fd: int | None) -> None: ...

    def on_dead(self, worker: WorkerHandle, how: str) -> None:
        """Handle a worker that is certainly dead, or never started. `how` completes "the worker ..."."""


class WorkerHandle:
    """The daemon's handle on one worker process, from the request to fork it until it has been reaped.

    `number` is its place in the pool, which its replacement takes over. `identity` is never reused.
    """

    def __init__(self, pool: Pool, number: int, listener: Listener, channel: Channel) -> None:
        self.identity, self.pool, self.number = next(_identities), pool, number
        self.pid: int | None = None
        self.start_error: ShortageError | None = None  # why the machine could not start it
        self._listener = listener
        self._is_ending = False
        self._how = ""  # why the daemon ended it, if it did
        self._is_reaped = False
        self.peer = AsyncChannel(channel, self._on_message, self._on_eof)

    @property
    def awaits_fork_server(self) -> bool:
        """Whether the fork server has yet to start or to reap this worker."""
        return self.pid is None or self._is_ending

    def end(self, how: str = "") -> None:
        """Have the fork server kill the worker. The listener hears `how` once it is dead."""
        if not self._is_ending:
            self._is_ending, self._how = True, how
            if self.pid is not None:
                self.pool.reap(self.pid)

    def reaped(self, exit_code: int | None) -> None:
        """Remove the dead worker from its pool and tell the listener, once."""
        if not self._is_reaped:
            self._is_reaped = True
            self.peer.close()
            self.pool.workers.pop(self.identity)
            self._listener.on_dead(self, self._how or self.pool.describe_exit(exit_code))

    def _on_message(self, message: Message, fd: int | None) -> None:
        if isinstance(message, Starved) and self.pid is None:
            self.start_error = ShortageError(message.cause)
            return
        if not isinstance(message, Started):
            if not self._is_ending:
                self._listener.on_message(self, message, fd)
            return
        self.pid, self.pool.has_started_worker, self.pool.boot_failures = message.pid, True, 0
        if self._is_ending:
            self.pool.reap(self.pid)
        else:
            self._listener.on_started(self)

    def _on_eof(self) -> None:
        if self.pid is None or not self.pool.is_alive:
            self.reaped(None)
        else:
            self.end()  # the fork server knows how it ended


class Pool:
    """The connection to one fork server, and the workers forked from it. `on_lost` is called when it closes."""

    def __init__(self, channel: Channel, pid: int, on_lost: Callable[[Pool], None], *, holds_user_code: bool) -> None:
        self.identity, self.holds_user_code = next(_identities), holds_user_code
        self.workers: dict[int, WorkerHandle] = {}
        self.has_started_worker = False
        self.boot_failures = 0  # workers in a row that died before they had started
        self._pid, self._on_lost = pid, on_lost
        self._oom_kills = deque([oom_kills()], maxlen=OOM_CHECKS_KEPT)
        self._server = AsyncChannel(channel, self._on_message, self._on_eof)

    @property
    def is_alive(self) -> bool:
        return not self._server.is_closed

    def spawn(self, number: int, listener: Listener) -> WorkerHandle:
        """Ask the fork server for a worker. `listener` hears when it has started, or that it could not."""
        channel, theirs = Channel.pair()
        with theirs:
            self._server.send(Spawn(number), theirs.fileno())
        worker = WorkerHandle(self, number, listener, channel)
        self.workers[worker.identity] = worker
        return worker

    def reap(self, pid: int) -> None:
        """Ask the fork server to kill a worker and report its exit code."""
        self._server.send(Reap(pid))

    def check(self) -> None:
        """Note the kernel's count of OOM kills, and send SIGCONT if a worker is still starting or ending.

        Call it once a second. Starting or ending takes a moment, unless a signal has stopped the worker or its server.
        """
        self._oom_kills.append(oom_kills())
        if any(worker.awaits_fork_server for worker in self.workers.values()):
            self.wake()

    def describe_exit(self, code: int | None) -> str:
        """Describe an exit code in words that complete "the worker ...".

        An OOM kill is inferred, since the kernel does not say whom it has killed for memory, only how many.
        """
        if code is None:
            return "died"
        if code >= 0:
            return f"exited with status {code}"
        if code == -signal.SIGKILL and oom_kills() > self._oom_kills[0]:
            return OUT_OF_MEMORY
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}" + " (perhaps for lack of memory)" * (-code == signal.SIGKILL)

    def wake(self) -> None:
        """Send SIGCONT to the fork server, and to the process group that it leads once it has started."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGCONT)
            self._wake_group()

    def close(self) -> None:
        """Close the channel, so that the fork server kills its workers and exits. Their EOFs then report them dead."""
        self.wake()
        self._server.close()

    def _wake_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGCONT)

    def _on_message(self, message: Message, fd: int | None) -> None:
        for worker in list(self.workers.values()):
            if isinstance(message, Reaped) and worker.pid == message.pid:
                worker.reaped(message.exit_code)

    def _on_eof(self) -> None:
        self._wake_group()  # a worker that was stopped at birth has not yet asked to die with its parent
        self._on_lost(self)
        for worker in list(self.workers.values()):
            # One that has not started holds no slot, and if a signal has stopped it, its EOF never comes.
            if worker.peer.is_closed or worker.pid is None:
                worker.reaped(None)
