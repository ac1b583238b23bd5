"""Every control message. None holds sample bytes, and each is a flat record that is checked when it arrives.

    client ──channel──► daemon      Hello, Open, Reserve, Adopt, Dismiss, AskStatus
    client ◄─channel─── daemon      Welcome, Progress, Outlined, Opened, Adopted, Refused, Buffer, Status, Pong
    client ──ZeroMQ───► daemon      Fill, Cancel, Pace, Ping
    client ◄─ZeroMQ──── daemon      Filled, Failed, Cancelled
    daemon ──channel──► fork server Spawn, Reap
    daemon ◄─channel─── fork server Reaped
    daemon ──channel──► worker      Resolve, Share, Serve, Task, Forget
    daemon ◄─channel─── worker      Started, Progress, Reading, Outlined, Resolved, Done, Refused, Starved
    reader ──channel──► gateway     Listen

"+fd" marks a message that carries a descriptor.
"""

# Annotations are evaluated here, since they are the types that `decode` checks.
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform, get_origin

import msgpack

PROTOCOL_VERSION = 1
MESSAGE_LIMIT = 16 * 2**20  # bytes; a sampler's batch is the only message that grows
SLOT_LIMIT = 1024  # for each job
CLIENT_SLOTS = 5  # beyond those read ahead: the one that the client is taking batches from, and those that it has lent
SLOT_HEADROOM = 1.125  # a slot is this much larger than what it is made for, since batches vary a little
PACE_INTERVAL_S = 1.0
TRAFFIC_COUNTS = "requests", "retries", "network_bytes", "disk_cache_hits"  # that `Stats` and the status show
NO_CULPRIT, SHORTAGE = -1, -2  # after the second, the same batch may well succeed
ATTACH_SOCKET, CONTROL_SOCKET = "attach.sock", "control.sock"


class ProtocolError(Exception):
    """A peer sent something that is no message, or one that it may not send."""


@dataclass_transform(frozen_default=True)
class Message:
    """The base of all messages. A subclass becomes a dataclass, sent as its name and its fields in msgpack."""

    _kinds: ClassVar[dict[str, tuple[type["Message"], tuple[type, ...]]]] = {}

    def __init_subclass__(cls) -> None:
        # Each generated method delays the start of every process, so only the type checker keeps messages frozen.
        dataclass(repr=False, eq=False)(cls)
        hints: list[type] = list(cls.__annotations__.values())
        Message._kinds[cls.__name__] = cls, tuple(get_origin(hint) or hint for hint in hints)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{vars(self)}"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def encode(self) -> bytes:
        return msgpack.packb([type(self).__name__, *vars(self).values()], unicode_errors="surrogatepass")

    @staticmethod
    def decode(data: bytes) -> "Message":
        """Parse a message and check its fields' types. Raises ProtocolError if it is not a valid one."""
        try:
            name, *values = msgpack.unpackb(data, unicode_errors="surrogatepass")
            kind, types = Message._kinds[name]
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise ProtocolError(f"an unreadable message ({type(error).__name__})") from None
        if tuple(map(type, values)) != types:
            raise ProtocolError(f"a {name} message with the wrong fields")
        return kind(*values)


# Hello, Welcome and Refused keep their fields in every version, so that a mismatch can be reported.
class Hello(Message):
    """Client to daemon, first of all: states its protocol version. The answer is Welcome."""

    version: int


class Welcome(Message):
    """Daemon to client: states its own protocol version, and gives the client its token."""

    version: int
    token: bytes  # the identity that the client's ZeroMQ socket must have


class Refused(Message):
    """Daemon to client, or worker to daemon: the connection, job, index or task has failed with this error.

    `error_from_wire` rebuilds the exception.
    """

    error: list[str]


class Open(Message):
    """Client to daemon: start a job. The answer is Opened or Refused.

    +fd: the declaration's parcel, if the data is declared.
    """

    label: str
    settings: bytes
    batch_size: int
    prefetch: int  # batches in flight for each worker
    timeout_s: float  # for one batch; 0 for none
    cache_bytes: int  # the most that its decoded cache may take, or -1 for what the daemon allows
    bundle_bytes: int  # as in Reserve, for clients of the first release; 0 from later ones
    in_blocks: bool


class Progress(Message):
    """Indexer to daemon, and on to the client: how many files have been scanned."""

    label: str
    done: int
    total: int


class Outlined(Message):
    """Indexer to daemon, and on to a client that has declared a mixture or asked for lengths. +fd: their Outline."""


class Opened(Message):
    """Daemon to client: the job is indexed and admitted, with this much memory, and may send Fills."""

    summary: bytes
    workers: int
    ring_bytes: int  # how much the job's slots may hold
    bundle_bytes: int  # reserved for each of them


class Reserve(Message):
    """Client to daemon: set aside so many slots of up to this size, for bundles. The answer is a Status."""

    slots: int
    bundle_bytes: int


class Adopt(Message):
    """Client to private daemon: run this job on workers that hold the user's code. The answer is Adopted.

    +fd: the channel to their fork server. It replaces the job's earlier one.
    """

    pid: int
    workers: int
    redoable: bool  # False for iterables: their batches depend on the worker's past


class Adopted(Message):
    """Daemon to client: the job's tasks now go to the adopted fork server's workers."""


class Dismiss(Message):
    """Client to private daemon: cancel the job's queued work, and end its adopted fork server."""


class AskStatus(Message):
    """Client to daemon: asks for a Status."""


class Status(Message):
    """Daemon to client: its jobs, workers and memory, as `loaderd status --json` prints them.

    For a client whose job is indexed, "dataset" holds that dataset's Identity, and "bundle_bytes" what each of its
    slots may hold. A daemon that leaves the latter out knows neither Reserve nor bundles.
    """

    report: dict[str, Any]


class Buffer(Message):
    """Daemon to client: a slot has new memory. It is sent before the Filled that first uses it. +fd: that memory."""

    slot: int
    serial: int


class Fill(Message):
    """Client to daemon: make the requested batches in this slot.

    The slot is the daemon's until it answers, with exactly one of Filled, Failed and Cancelled.
    """

    slot: int
    request: bytes
    fresh: bool  # drop the slot's memory first
    worker: int  # the number of the worker that must do it, or -1


class Cancel(Message):
    """Client to daemon: give back every slot that no worker holds yet. The others come back when they are done."""


class Pace(Message):
    """Client to daemon: its waiting time and cache hits since its last Pace, for the status report."""

    waiting: float  # the share of its time that it spent waiting for batches
    cached: float  # the share of their bytes that did not come from storage


class Ping(Message):
    """Client to daemon, over ZeroMQ: asks for a Pong.

    That comes over the channel, which shows that both sockets work.
    """


class Pong(Message):
    """Daemon to client: its Ping has arrived."""


class Filled(Message):
    """Daemon to client: the batch is ready in this slot, in the memory that `serial` names."""

    slot: int
    serial: int
    restarts: int  # of workers, since the job began


class Failed(Message):
    """Daemon to client: this slot's batch could not be made, and why."""

    slot: int
    error: list[str]
    fatal_position: int  # of a sample that kept killing workers; or else NO_CULPRIT or SHORTAGE


class Cancelled(Message):
    """Daemon to client: this slot comes back without a batch, after a Cancel or the end of an adopted fork server."""

    slot: int


class Spawn(Message):
    """Daemon to fork server: fork a worker.

    +fd: the new worker's channel, which gets a Starved if the machine cannot start one.
    """

    number: int


class Reap(Message):
    """Daemon to fork server: kill this worker if it lives, and wait for it. The answer is Reaped."""

    pid: int


class Reaped(Message):
    """Fork server to daemon: this worker is dead. A negative exit code is the signal that killed it."""

    pid: int
    exit_code: int


class Started(Message):
    """Worker to daemon, first of all: it is ready for work."""

    pid: int


class Resolve(Message):
    """Daemon to worker: build an index. The answer is Resolved or Refused. +fd: the declaration.

    With `traces_crashes`, the worker sends Reading before it scans each file.
    """

    traces_crashes: bool


class Resolved(Message):
    """Indexer to daemon: the index is built, and the job has these memory needs. +fd: the index."""

    summary: bytes
    identity: dict[str, Any]
    digest: bytes  # of the index
    decoded_digest: bytes  # of what the decoded cache would hold
    sample_bytes: int
    decoded_bytes: int
    shuffle_buffer_bytes: int  # for block order
    samples: int
    reachable_bytes: int  # the part of `decoded_bytes` that those samples can fill
    needs_decoding: bool  # or else all values are plain bytes


class Share(Message):
    """Daemon to worker: use this shuffle buffer or decoded cache for the job that the next Serve names.

    +fd: its sparse memory, which all of the job's workers map.
    """

    is_shuffle_buffer: bool  # or else the decoded cache
    limit: int  # on the bytes that may be filled


class Serve(Message):
    """Daemon to worker, before a job's first Task: set up for this job. +fd: its index, if it has one."""

    job: int
    settings: bytes
    timeout_s: float  # for one batch; 0 for none


class Task(Message):
    """Daemon to worker: make the requested batches in this slot. +fd: the slot's memory, if it has any yet.

    A worker answers its tasks in order, each with Done, Refused or Starved.
    """

    job: int
    slot: int
    serial: int
    request: bytes
    traces_crashes: bool  # a worker died with this task: send Reading before each step


class Forget(Message):
    """Daemon to worker: this job has ended, so release its index, slots and files."""

    job: int


class Reading(Message):
    """Worker to daemon, under crash tracing: what it is about to work on, which is blamed if it dies."""

    what: str
    position: int  # or -1


class Starved(Message):
    """Worker or fork server to daemon: the machine is short of something that a task, or a new worker, needs."""

    cause: str


class Done(Message):
    """Worker to daemon: the batch of its oldest task is in the slot.

    +fd: larger memory, if the slot's was too small.
    """

    samples: int
    busy_s: list[float]  # on disk, decoding and user code
    retiring: bool  # it has grown too much, and takes no further task
    traffic: dict[str, float]  # as in a Report

    @property
    def total_s(self) -> float:
        return sum(self.busy_s) + self.traffic.get("network_s", 0)


class Listen(Message):
    """Reader to the gateway that it has launched: serve whoever knows this secret. +fd: the listening socket."""

    secret: bytes
