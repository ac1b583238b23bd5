"""Every control message. None holds sample bytes, and each is a flat record that is checked when it arrives.

    client ──channel──► daemon      Hello, Open, Adopt, Dismiss, AskStatus
    client ◄─channel─── daemon      Welcome, Progress, Opened, Adopted, Refused, Buffer, Status, Pong
    client ──ZeroMQ───► daemon      Fill, Cancel, Pace, Ping
    client ◄─ZeroMQ──── daemon      Filled, Failed, Cancelled
    daemon ──channel──► fork server Spawn, Reap
    daemon ◄─channel─── fork server Reaped
    daemon ──channel──► worker      Resolve, Share, Serve, Task, Forget
    daemon ◄─channel─── worker      Started, Progress, Reading, Resolved, Done, Refused, Starved

"+fd" marks a message that carries a descriptor.
"""

# Annotations are evaluated here, since they are the types that `decode` checks.
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform, get_origin

import msgpack

PROTOCOL_VERSION = 1
MESSAGE_LIMIT = 16 * 2**20  # bytes; a sampler's batch is the only message that grows
SLOT_LIMIT = 1024  # for each job
PACE_INTERVAL_S = 1.0
NO_CULPRIT, SHORTAGE = -1, -2  # after the second, the same batch may well succeed
ATTACH_SOCKET, CONTROL_SOCKET = "attach.sock", "control.sock"


class ProtocolError(Exception):
    """A peer sent something that is no message, or one that it may not send."""


@dataclass_transform(frozen_default=True)
class Message:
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
    version: int


class Welcome(Message):
    version: int
    token: bytes  # the identity that the client's ZeroMQ socket must have


class Refused(Message):
    error: list[str]


class Open(Message):
    """+fd: the declaration's parcel, if the data is declared."""

    label: str
    settings: bytes
    batch_size: int
    prefetch: int  # batches in flight for each worker
    timeout_s: float  # for one batch; 0 for none
    cache_bytes: int  # the most that its decoded cache may take, or -1 for what the daemon allows
    bundle_bytes: int  # how large a request for several batches it would like to make; 0 if it makes none
    in_blocks: bool


class Progress(Message):
    label: str
    done: int
    total: int


class Opened(Message):
    summary: bytes
    workers: int
    ring_bytes: int  # how much the job's slots may hold
    bundle_bytes: int  # reserved for each of them


class Adopt(Message):
    """+fd: a fork server that holds the user's code. It replaces the job's earlier one."""

    pid: int
    workers: int
    redoable: bool  # False for iterables: their batches depend on the worker's past


class Adopted(Message):
    pass


class Dismiss(Message):
    """End the adopted fork server."""


class AskStatus(Message):
    pass


class Status(Message):
    report: dict[str, Any]


class Buffer(Message):
    """+fd: a slot's new memory. It is sent before the Filled that first uses it."""

    slot: int
    serial: int


class Fill(Message):
    """Hands a slot to the daemon, which answers with exactly one of Filled, Failed and Cancelled."""

    slot: int
    request: bytes
    fresh: bool  # drop the slot's memory first
    worker: int  # the number of the worker that must do it, or -1


class Cancel(Message):
    """Return every slot that no worker has begun."""


class Pace(Message):
    """How the client has fared since its last such message."""

    waiting: float  # the share of its time that it spent waiting for batches
    cached: float  # the share of their bytes that did not come from storage


class Ping(Message):
    """Its Pong comes over the channel, which shows that both sockets work."""


class Pong(Message):
    pass


class Filled(Message):
    slot: int
    serial: int
    restarts: int  # of workers, since the job began


class Failed(Message):
    slot: int
    error: list[str]
    fatal_position: int  # of a sample that kept killing workers; or else NO_CULPRIT or SHORTAGE


class Cancelled(Message):
    slot: int


class Spawn(Message):
    """+fd: the new worker's channel, which gets a Starved if the machine cannot start one."""

    number: int


class Reap(Message):
    """Kill this worker if it lives, and wait for it."""

    pid: int


class Reaped(Message):
    pid: int
    exit_code: int


class Started(Message):
    pid: int


class Resolve(Message):
    """+fd: a declaration."""

    careful: bool


class Resolved(Message):
    """+fd: its index."""

    summary: bytes
    digest: bytes  # of the index
    decoded_digest: bytes  # of what the decoded cache would hold
    sample_bytes: int
    decoded_bytes: int
    window_bytes: int  # for block order
    samples: int
    reachable_bytes: int  # the part of `decoded_bytes` that those samples can fill


class Share(Message):
    """+fd: sparse memory that all workers use for the job which the next Serve names."""

    is_window: bool  # or else the decoded cache
    limit: int  # on the bytes that may be filled


class Serve(Message):
    """+fd: the job's index, if it has one. Precedes the job's first task."""

    job: int
    settings: bytes


class Task(Message):
    """+fd: the slot's memory, if it has any yet. A worker answers its tasks in order: Done, Refused or Starved."""

    job: int
    slot: int
    serial: int
    request: bytes
    careful: bool  # a worker died with this task: send Reading before each step


class Forget(Message):
    job: int


class Reading(Message):
    what: str
    position: int  # or -1


class Starved(Message):
    """The machine is short of something that a task, or a new worker, needs."""

    cause: str


class Done(Message):
    """+fd: larger memory, if the slot's was too small."""

    samples: int
    busy_s: list[float]  # on disk, decoding and user code
    retiring: bool  # it has grown too much, and takes no further task
