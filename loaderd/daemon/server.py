"""The daemon's side of each client's conversation: greet it, admit its job, pass on its slots, and clean up."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import os
import secrets
import time
from functools import partial
from typing import Any

from loaderd.daemon.async_channel import AsyncChannel
from loaderd.daemon.budget import Budget
from loaderd.daemon.config import Config
from loaderd.daemon.fork_server_manager import ForkServerManager
from loaderd.daemon.indexing import Indexing, check_declaration
from loaderd.daemon.job import Job, SharedFile, SlotMemory
from loaderd.daemon.pool import Pool
from loaderd.daemon.request_socket import RequestSocket
from loaderd.daemon.scheduler import ANY_WORKER, Scheduler, Work
from loaderd.daemon.supervisor import COMMON_POOL, Supervisor
from loaderd.errors import DaemonError, error_to_wire
from loaderd.protocol import messages as m
from loaderd.protocol.channel import Channel
from loaderd.protocol.launch import Launched
from loaderd.system.shortage import naming_shortages, require_descriptors
from loaderd.system.usage import resident_bytes

TICK_S = 0.1  # how often deadlines are checked
TICKS_PER_SECOND = 10
SPARE_CONNECTIONS = 64  # beyond one for each job: for `status`, and for jobs that are about to be refused
SPARE_DESCRIPTORS = 8  # always stay free: ZeroMQ aborts if it cannot accept a connection
JOB_DESCRIPTORS = 12  # to index a job and start its ring, so that a newcomer is refused before a running job is
JOBLESS_LIMIT_S = 30.0  # a shared daemon drops a connection that has opened no job for so long

logger = logging.getLogger("loaderd")


class Client:
    """One connection to the daemon, and its job once it has opened one."""

    def __init__(self, daemon: Daemon, channel: Channel) -> None:
        self.token = b"\1" + secrets.token_bytes(15)  # ZeroMQ reserves identities that begin with a zero
        self.is_greeted = False
        self.since = time.monotonic()
        self.job: Job | None = None
        self.indexing: Indexing | None = None
        self.peer = AsyncChannel(channel, partial(daemon.on_message, self), partial(daemon.on_gone, self))


class Daemon:
    """Serves clients on the running event loop, and ties together the budget, the supervisor and the fork server.

    Channel messages arrive at `on_message`, and ZeroMQ messages, such as Fill, at `_on_control`.
    """

    def __init__(self, config: Config, endpoint: str, fork_server: Launched | None = None) -> None:
        self._config, self._loop = config, asyncio.get_running_loop()
        self.finished: asyncio.Future[int] = self._loop.create_future()  # the exit status
        self._clients: dict[bytes, Client] = {}
        self._jobs: dict[int, Job] = {}
        self._job_numbers, self._began = itertools.count(1), time.monotonic()
        self._budget = Budget(config, self._jobs)
        self._supervisor = Supervisor(
            self._jobs, self._reply, self._on_grown, lambda job, error: self._refuse(job.peer, error)
        )
        self._fork_servers = ForkServerManager(config, self._supervisor, self._give_up)
        self._control = RequestSocket(endpoint, self._on_control)  # before workers can take the last threads
        if config.workers:
            _require_descriptors(config.workers)
            self._fork_servers.pool(fork_server)
        self._loop.set_exception_handler(self._start_over)
        self._timer = self._loop.call_later(TICK_S, self._tick, 1)

    @property
    def _scheduler(self) -> Scheduler:
        return self._supervisor.scheduler

    @property
    def is_ready(self) -> bool:
        """Whether at least one worker runs, and every other has either started or been refused by the machine."""
        return self._supervisor.size >= max(1, self._config.workers - self._supervisor.missing_workers)

    def attach(self, channel: Channel) -> None:
        """Take on a new client's channel. It is refused if connections or descriptors have run out."""
        client = Client(self, channel)
        self._clients[client.token] = client
        try:
            if len(self._clients) > (limit := self._config.max_jobs + SPARE_CONNECTIONS):
                raise DaemonError(f"the daemon already has its limit of {limit} connections")
            _require_descriptors(0)
        except DaemonError as refusal:
            self._refuse(client.peer, refusal)

    def stop(self, status: int = 0) -> None:
        """Resolve `finished` with this exit status. Whoever awaits it then calls `close`."""
        if not self.finished.done():
            self.finished.set_result(status)

    def close(self) -> None:
        self._timer.cancel()
        self._drop_clients()
        self._fork_servers.close()
        self._control.close()

    def status(self) -> dict[str, Any]:
        """Build the report that `loaderd status`, `top` and the metrics show."""
        return {
            "pid": os.getpid(),
            "protocol": m.PROTOCOL_VERSION,
            "uptime_s": round(time.monotonic() - self._began, 1),
            "roots": list(self._config.roots),
            "samples": self._supervisor.samples,
            "worker_restarts": self._supervisor.restarts,
            "jobs": [job.status() for job in self._jobs.values()],
            "workers": self._supervisor.status(),
            "memory": {
                "budget_bytes": self._config.memory_bytes,
                "used_bytes": self._budget.used_bytes,
                "index_bytes": self._budget.index_bytes,
                "cache_budget_bytes": self._config.cache_bytes,
                "cache_reserved_bytes": self._budget.cache_reserved_bytes,
                "cache_bytes": sum(file.filled_bytes for file in self._budget.caches),
                "daemon_bytes": resident_bytes(os.getpid()),
            },
        }

    def on_message(self, client: Client, message: m.Message, fd: int | None) -> None:
        """Handle a message from a client's channel. Raises ProtocolError if it comes out of turn."""
        try:
            match message:
                case m.Hello():
                    client.is_greeted = message.version == m.PROTOCOL_VERSION
                    client.peer.send(m.Welcome(m.PROTOCOL_VERSION, client.token))
                case m.AskStatus() if client.is_greeted:
                    self._send_status(client)
                case m.Reserve() if client.job and client.job.is_open and 0 < message.slots <= m.SLOT_LIMIT:
                    self._budget.reserve_bundles(client.job, message.slots, message.bundle_bytes)
                    self._send_status(client)
                case m.Open() if client.is_greeted and client.job is None:
                    self._open(client, message, fd)
                case m.Adopt() if client.job and client.job.is_open and fd is not None and not self._config.is_shared:
                    self._adopt(client.job, message, fd)
                case m.Dismiss() if client.job and not self._config.is_shared:
                    self._dismiss(client.job)
                case _:
                    raise m.ProtocolError(f"a {type(message).__name__} message out of turn")
        except DaemonError as refusal:
            self._refuse(client.peer, refusal)

    def on_gone(self, client: Client) -> None:
        """Release everything that a disconnected client held. A private daemon then stops."""
        del self._clients[client.token]
        if client.indexing:
            client.indexing.stop()
        if job := client.job:
            del self._jobs[job.number]
            job.release()
            self._supervisor.apply(self._scheduler.close_job(job.number))
            logger.info("job %d ended after %d samples", job.number, job.stats.samples, extra={"job": job.number})
        if not self._config.is_shared:
            self.stop()

    def _send_status(self, client: Client) -> None:
        own = {"dataset": job.identity, "bundle_bytes": job.bundle_bytes} if (job := client.job) else {}
        client.peer.send(m.Status(self.status() | own))

    def _open(self, client: Client, request: m.Open, declaration_fd: int | None) -> None:
        """Register a client's job, and start indexing it if its data is declared."""
        if request.batch_size < 1 or request.prefetch < 1 or not request.timeout_s >= 0:
            raise m.ProtocolError("a job with impossible numbers")
        if declaration_fd is not None or self._config.is_shared:
            check_declaration(declaration_fd)
        if len(self._jobs) >= self._config.max_jobs:
            raise DaemonError(
                f"the daemon already runs its limit of {self._config.max_jobs} jobs. "
                "Close loaders that are no longer used, or raise its --max-jobs."
            )
        _require_descriptors(JOB_DESCRIPTORS)
        timeout_s = self._config.timeout_for(request.timeout_s)
        job = client.job = Job(
            next(self._job_numbers), client.token, client.peer, request, timeout_s, self._config.workers
        )
        self._jobs[job.number] = job
        self._scheduler.open_job(job.number)
        logger.info("job %d began: %s", job.number, job.label, extra={"job": job.number})
        if declaration_fd is None:
            self._admit(job, None)
        else:
            client.indexing = Indexing(declaration_fd, self._fork_servers.pool, partial(self._on_indexing, job))

    def _on_indexing(self, job: Job, message: m.Message, fd: int | None) -> None:
        """Admit the job once its index is built, and pass anything else on to the client."""
        if isinstance(message, m.Resolved) and fd is not None:
            # Each job is indexed afresh, since files may have changed. Only then is an equal index used in its place.
            known = (other.index for other in self._jobs.values() if other.index)
            fd = next((index.fd for index in known if index.digest == message.digest), fd)
            job.index = SharedFile(message.digest, os.dup(fd), os.fstat(fd).st_size)
            job.identity = message.identity
            self._admit(job, message)
            return
        job.peer.send(message, fd)
        if isinstance(message, m.Refused):
            job.peer.close_soon()

    def _admit(self, job: Job, indexed: m.Resolved | None) -> None:
        if indexed and indexed.needs_decoding:
            job.workers = self._config.workers_for(math.ceil(indexed.samples / job.request.batch_size))
        if (more := job.workers - self._fork_servers.workers) > 0:
            try:
                _require_descriptors(more + job.workers * job.request.prefetch + JOB_DESCRIPTORS)  # channels and slots
            except DaemonError:
                job.workers = self._fork_servers.workers
        try:
            ring_bytes = self._budget.admit(job, indexed)
            if job.workers > self._fork_servers.workers:
                self._fork_servers.grow(job.workers)
        except DaemonError as refusal:
            self._refuse(job.peer, refusal)
            return
        job.is_open = True
        self._supervisor.apply(self._scheduler.assign_pool(job.number, COMMON_POOL if self._config.workers else None))
        job.peer.send(m.Opened(indexed.summary if indexed else b"", job.workers, ring_bytes, job.bundle_bytes))

    def _on_grown(self, job: Job) -> None:
        """Refuse a job whose slot has just grown, if memory or descriptors no longer suffice."""
        try:
            self._budget.check_growth(job)
            _require_descriptors(0)
        except DaemonError as refusal:
            self._refuse(job.peer, refusal)

    def _adopt(self, job: Job, adoption: m.Adopt, fd: int) -> None:
        """Start workers from the fork server that holds the client's user code, and send the job's work to them."""
        self._dismiss(job)
        _require_descriptors(adoption.workers)

        def on_lost(pool: Pool) -> None:
            if job.own_pool is pool:
                job.peer.close()  # the client starts over, with a new fork

        job.own_pool = Pool(Channel.inherit(os.dup(fd)), adoption.pid, on_lost, holds_user_code=True)
        job.needs_every_worker = not adoption.redoable
        self._supervisor.start_workers(job.own_pool, range(adoption.workers))
        actions = self._scheduler.assign_pool(job.number, job.own_pool.identity, is_redoable=adoption.redoable)
        self._supervisor.apply(actions)
        job.peer.send(m.Adopted())

    def _dismiss(self, job: Job) -> None:
        """Cancel the job's queued work and close its adopted fork server, if it has one."""
        if (pool := job.own_pool) is not None:
            job.own_pool = None
            self._supervisor.apply(self._scheduler.cancel(job.number) + self._scheduler.assign_pool(job.number, None))
            pool.close()

    def _on_control(self, token: bytes, data: bytes) -> None:
        """Handle a ZeroMQ message. One with an unknown token is ignored, and an invalid one drops its client."""
        if (client := self._clients.get(token)) is None:
            return
        job = client.job if client.job and client.job.is_open else None
        try:
            match message := m.Message.decode(data):
                case m.Fill(slot=n) if job and 0 <= n < m.SLOT_LIMIT and not self._scheduler.holds(job.number, n):
                    self._fill(job, message)
                case m.Cancel() if job:
                    self._supervisor.apply(self._scheduler.cancel(job.number))
                case m.Pace() if job and 0 <= message.waiting <= 1 and 0 <= message.cached <= 1:
                    job.stats.note_pace(message)
                case m.Ping():
                    client.peer.send(m.Pong())
                case _:
                    raise m.ProtocolError(f"a {type(message).__name__} message out of turn")
        except m.ProtocolError as error:
            client.peer.drop(error)

    def _fill(self, job: Job, fill: m.Fill) -> None:
        """Submit a client's request for a batch to the scheduler."""
        slot = job.slots.setdefault(fill.slot, SlotMemory())
        if fill.fresh:
            slot.replace(None)
        worker = ANY_WORKER if self._config.is_shared else fill.worker
        self._supervisor.apply(self._scheduler.submit(Work(job.number, fill.slot, fill.request, worker)))
        job.stats.note_pending(self._scheduler.pending(job.number))

    def _reply(self, job: Job, message: m.Message) -> None:
        if not self._control.send(job.token, message):
            job.peer.close_soon()  # a client that lives reconnects, and asks again

    def _refuse(self, peer: AsyncChannel, refusal: DaemonError) -> None:
        logger.info("refused a client: %s", refusal)
        peer.send(m.Refused(error_to_wire(refusal)))
        peer.close_soon()

    def _give_up(self) -> None:
        """Refuse every client and stop, because no fork server can start a worker."""
        logger.error(reason := "workers cannot start; the daemon's error output says why")
        for client in self._clients.values():
            self._refuse(client.peer, DaemonError(reason))
        self.stop(1)

    def _start_over(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Drop every client and replace the scheduler and the workers, after an uncaught exception.

        A callback has failed halfway, so the state may be wrong. Clients hold their positions, and come back.
        """
        logger.error("an internal error; starting over with every job", exc_info=context.get("exception"))
        try:
            self._drop_clients()
            self._supervisor.scheduler = Scheduler()
            self._fork_servers.restart()
        except Exception:
            logger.exception("starting over has failed too")
            os._exit(1)

    def _drop_clients(self) -> None:
        for client in list(self._clients.values()):
            client.peer.close()

    def _tick(self, number: int) -> None:
        """Enforce deadlines, and once a second restart missing workers, record statistics and drop jobless clients."""
        self._timer = self._loop.call_later(TICK_S, self._tick, number + 1)
        self._supervisor.enforce_deadlines()
        for rendezvous in filter(None, (job.rendezvous for job in self._jobs.values())):
            rendezvous.announce()  # sooner than a rank whose daemon has died can be back, and look for its cache
        if number % TICKS_PER_SECOND:
            return
        self._fork_servers.check()
        if any(client.indexing and client.indexing.is_starved for client in self._clients.values()):
            self._supervisor.make_room_for_indexer()
        else:
            self._supervisor.start_missing_workers()
        for client in list(self._clients.values()):
            if client.indexing:
                client.indexing.check()
            if job := client.job:
                job.stats.record(self._scheduler.pending(job.number))
                if job.own_pool:
                    job.own_pool.check()
            elif self._config.is_shared and time.monotonic() - client.since > JOBLESS_LIMIT_S:
                client.peer.close()


def _require_descriptors(count: int) -> None:
    with naming_shortages("the daemon has no room for this job"):
        require_descriptors(count + SPARE_DESCRIPTORS)
