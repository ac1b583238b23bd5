"""An example of each message between a client and a daemon.

Fields are given by name and differ in value, so that swapping two of them changes the bytes. What passes only between
a daemon and its workers is left out, since those are always of one release.
"""

from loaderd.protocol import messages as m

_FROM_CLIENTS = [
    m.Hello(version=1),
    m.Open(
        label="caf\u00e9 \udcff.py",  # a file's name need not be UTF-8
        settings=b"settings",
        batch_size=64,
        prefetch=3,
        timeout_s=1.5,
        cache_bytes=-1,
        bundle_bytes=2**25,
        in_blocks=True,
    ),
    m.Adopt(pid=4321, workers=2, redoable=True),
    m.Dismiss(),
    m.AskStatus(),
    m.Fill(slot=5, request=b"request", fresh=True, worker=-1),
    m.Cancel(),
    m.Pace(waiting=0.25, cached=0.75),
    m.Ping(),
]
_FROM_DAEMONS = [
    m.Welcome(version=1, token=b"\x01token"),
    m.Progress(label="x", done=7, total=300),
    m.Opened(summary=b"summary", workers=2, ring_bytes=2**33, bundle_bytes=2**21),
    m.Adopted(),
    m.Refused(error=["DaemonError", "too many jobs"]),
    m.Buffer(slot=5, serial=9),
    m.Status(report={"pid": 1234, "uptime_s": 0.5, "jobs": [], "workers": [{"job": None}]}),
    m.Pong(),
    m.Filled(slot=5, serial=9, restarts=1),
    m.Failed(slot=5, error=["IndexError", "out of range"], fatal_position=70),
    m.Cancelled(slot=5),
]
EXAMPLES = {type(message).__name__: message for message in _FROM_CLIENTS + _FROM_DAEMONS}


def limits():
    return {"message bytes": m.MESSAGE_LIMIT, "slots": m.SLOT_LIMIT}


def record():
    return {name: message.encode().hex() for name, message in EXAMPLES.items()}
