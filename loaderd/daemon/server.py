"""The daemon's side of each client's conversation: greet it, admit its job, pass on its slots, and clean up."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import secrets
from functools import partial
from typing import Any

from loaderd.daemon.config import Config
from loaderd.daemon.control import Control
from loaderd.daemon.crew import COMMON_POOL, Crew
from loaderd.daemon.indexing import Indexing
from loaderd.daemon.job import Job, Slot
from loaderd.daemon.nursery import Nursery
from loaderd.daemon.peer import Peer
from loaderd.daemon.pool import Pool
from loaderd.daemon.scheduler import ANY_WORKER, Work
from loaderd.protocol import messages as m
from loaderd.protocol.channel import Channel
from loaderd.protocol.errors import DaemonError, error_to_wire, printable
from loaderd.protocol.machine import format_bytes

TICK_S = 0.1  # how often deadlines are checked
SMALLEST_RING_SLOTS = 2  # one is filled while the other is copied out
RING_SHARE = 4  # a ring may take up to this fraction of the memory that is left

logger = logging.getLogger("loaderd")


class Client:
    def __init__(self, daemon: Daemon, channel: Channel) -> None:
        self.token = b"\1" + secrets.token_bytes(15)  # ZeroMQ reserves identities that begin with a zero
        self.is_greeted = False
        self.job: Job | None = None
        self.indexing: Indexing | None = None
        self.peer = Peer(channel, partial(daemon.on_message, self), partial(daemon.on_gone, self))


class Daemon:
    def __init__(self, config: Config, endpoint: str) -> None:
        self._config, self._loop = config, asyncio.get_running_loop()
        self.finished: asyncio.Future[int] = self._loop.create_future()  # the exit status
        self._clients: dict[bytes, Client] = {}
        self._jobs: dict[int, Job] = {}
        self._job_numbers = itertools.count(1)
        self._crew = Crew(self._jobs, self._reply, self._check_budget)
        self._scheduler = self._crew.scheduler
        self._nursery = Nursery(config, self._crew, self._give_up)
        if config.workers:
            self._nursery.pool()
        self._control = Control(endpoint, self._on_control)
        self._tick()

    def attach(self, channel: Channel) -> None:
        client = Client(self, channel)
        self._clients[client.token] = client

    def stop(self, status: int = 0) -> None:
        if not self.finished.done():
            self.finished.set_result(status)

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.peer.close()
        self._nursery.close()
        self._control.close()

    def status(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "protocol": m.PROTOCOL_VERSION,
            "roots": list(self._config.roots),
            "jobs": [job.status() for job in self._jobs.values()],
            "workers": self._crew.status(),
            "memory": {"budget_bytes": self._config.memory_bytes, "used_bytes": self._charged_bytes()},
        }

    def on_message(self, client: Client, message: m.Message, fd: int | None) -> None:
        match message:
            case m.Hello():
                client.is_greeted = message.version == m.PROTOCOL_VERSION
                client.peer.send(m.Welcome(m.PROTOCOL_VERSION, client.token))
            case m.AskStatus() if client.is_greeted:
                client.peer.send(m.Status(self.status()))
            case m.Open() if client.is_greeted and client.job is None:
                self._open(client, message, fd)
            case m.Adopt() if client.job and client.job.is_open and fd is not None and not self._config.is_shared:
                self._adopt(client.job, message, fd)
            case m.Dismiss() if client.job and not self._config.is_shared:
                self._dismiss(client.job)
            case _:
                raise m.ProtocolError(f"a {type(message).__name__} message out of turn")

    def on_gone(self, client: Client) -> None:
        del self._clients[client.token]
        if client.indexing:
            client.indexing.stop()
        if job := client.job:
            del self._jobs[job.number]
            self._crew.act(self._scheduler.close_job(job.number))
            job.release()
            logger.info("job %d ended after %d samples", job.number, job.samples)
        if not self._config.is_shared:
            self.stop()

    def _open(self, client: Client, request: m.Open, declaration_fd: int | None) -> None:
        if len(self._jobs) >= self._config.max_jobs:
            self._refuse(client.peer, f"the daemon already runs its limit of {self._config.max_jobs} jobs")
            return
        if declaration_fd is None and self._config.is_shared:
            raise m.ProtocolError("a job without a declaration")
        job = client.job = Job(next(self._job_numbers), client.token, client.peer, request)
        self._jobs[job.number] = job
        self._scheduler.open_job(job.number)
        logger.info("job %d began: %s", job.number, printable(request.label[:200]))
        if declaration_fd is None:
            self._admit(job, b"", 0)
        else:
            client.indexing = Indexing(declaration_fd, self._nursery.pool, partial(self._on_indexing, job))

    def _on_indexing(self, job: Job, message: m.Message, fd: int | None) -> None:
        if isinstance(message, m.Resolved) and fd is not None:
            job.index_fd = os.dup(fd)
            self._admit(job, message.summary, message.sample_bytes * job.request.batch_size)
        else:
            job.peer.send(message)

    def _admit(self, job: Job, summary: bytes, batch_bytes: int) -> None:
        room, needed = self._config.memory_bytes - self._charged_bytes(), SMALLEST_RING_SLOTS * batch_bytes
        if needed > room:
            self._refuse(job.peer, self._no_room(f"batches of {format_bytes(batch_bytes)} need", needed, room))
            return
        allowed = max(needed, room // RING_SHARE)
        job.reserved_bytes = max(0, min(allowed, batch_bytes * job.request.prefetch * self._config.workers))
        job.is_open = True
        self._crew.act(self._scheduler.assign_pool(job.number, COMMON_POOL if self._config.workers else None))
        job.peer.send(m.Opened(summary, self._config.workers, allowed))

    def _check_budget(self, job: Job) -> None:
        if (excess := self._charged_bytes() - self._config.memory_bytes) > 0 and job.ring_bytes > job.reserved_bytes:
            self._refuse(
                job.peer, self._no_room("this job's ring has grown to", job.ring_bytes, job.ring_bytes - excess)
            )

    def _no_room(self, what: str, needed: int, room: int) -> str:
        remedy = "raise the daemon's --memory" if self._config.is_shared else "free some memory"
        return (
            f"{what} {format_bytes(needed)}, but only {format_bytes(max(room, 0))} of the daemon's "
            f"{format_bytes(self._config.memory_bytes)} are left. Use a smaller batch_size, or {remedy}."
        )

    def _charged_bytes(self) -> int:
        return sum(job.charged_bytes for job in self._jobs.values())

    def _adopt(self, job: Job, adoption: m.Adopt, fd: int) -> None:
        self._dismiss(job)

        def on_lost(pool: Pool) -> None:
            if job.own_pool is pool:
                job.peer.close()  # the client starts over, with a new fork

        job.own_pool = Pool(Channel.inherit(os.dup(fd)), on_lost, holds_user_code=True)
        self._crew.staff(job.own_pool, adoption.workers)
        self._crew.act(self._scheduler.assign_pool(job.number, job.own_pool.identity, is_redoable=adoption.redoable))
        job.peer.send(m.Adopted())

    def _dismiss(self, job: Job) -> None:
        if (pool := job.own_pool) is not None:
            job.own_pool = None
            self._crew.act(self._scheduler.cancel(job.number) + self._scheduler.assign_pool(job.number, None))
            pool.close()

    def _on_control(self, token: bytes, data: bytes) -> None:
        if (client := self._clients.get(token)) is None or (job := client.job) is None or not job.is_open:
            return
        try:
            match message := m.Message.decode(data):
                case m.Fill(slot=slot) if 0 <= slot < m.SLOT_LIMIT and not self._scheduler.holds(job.number, slot):
                    job.slots.setdefault(slot, Slot())
                    if message.fresh:
                        job.slots[slot].replace(None)
                    worker = ANY_WORKER if self._config.is_shared else message.worker
                    self._crew.act(self._scheduler.submit(Work(job.number, slot, message.request, worker)))
                case m.Cancel():
                    self._crew.act(self._scheduler.cancel(job.number))
                case _:
                    raise m.ProtocolError(f"a {type(message).__name__} message out of turn")
        except m.ProtocolError as error:
            logger.warning("dropped job %d: %s", job.number, error)
            client.peer.close()

    def _reply(self, job: Job, message: m.Message) -> None:
        if not self._control.send(job.token, message):
            self._loop.call_soon(job.peer.close)  # a client that lives reconnects, and asks again

    def _refuse(self, peer: Peer, reason: str) -> None:
        logger.info("refused a job: %s", reason)
        peer.send(m.Refused(error_to_wire(DaemonError(reason))))
        self._loop.call_soon(peer.close)

    def _give_up(self) -> None:
        logger.error(reason := "workers cannot start; the daemon's error output says why")
        for client in self._clients.values():
            self._refuse(client.peer, reason)
        self.stop(1)

    def _tick(self) -> None:
        self._crew.enforce_deadlines()
        self._nursery.check()
        self._loop.call_later(TICK_S, self._tick)
