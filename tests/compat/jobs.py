"""Jobs for a shared daemon, and the bytes that pass while their first batch is made.

Together they hold every kind of declaration, setting and value that a parcel carries between releases.
"""

import hashlib
import json
import struct
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import msgpack

import loaderd as ld
from loaderd.protocol import messages as m

from .relay import PACKET_BYTES, relaying
from .releases import check_imported_from
from .sources import make_loader, modules_for, plain

JOBS = {
    "containers": {"dataset": "containers", "shuffle": True},
    "media": {"dataset": "media"},
    "bfloat16": {"dataset": "bfloat16"},
    "dtypes": {"dataset": "dtypes"},
    "export": {"dataset": "export", "pad": 0},
    "padded": {"dataset": "ragged", "shuffle": True, "pad": {"x": -1}, "output": ("x", {"n": "x_length"}, "kind")},
    "unbatched table": {"dataset": "table", "batch_size": None},
    "ranks": {"dataset": "indexed", "shuffle": True, "rank": 1, "world_size": 3},
    "windows": {"dataset": "padded windows", "shuffle": True},
    "random window": {"dataset": "random window", "shuffle": True},
    "blocks": {"dataset": "gzip", "shuffle": "blocks", "cache": 2**20},
    "selections": {"dataset": "sum"},
    "split": {"dataset": "split by"},
    "sampler": {"dataset": "mask", "sampler": "short"},
    "skipping": {"dataset": "truncated", "batch_size": 6, "on_error": "skip"},
    "unreadable batch": {"dataset": "truncated", "batch_size": 6},
    "refused": {"dataset": "absent key"},
    "nearly a full packet": {"dataset": "csv", "output": {"n" * (PACKET_BYTES - 400): "x"}},
    "more than a packet": {"dataset": "named rows", "output": {"n" * PACKET_BYTES: "x"}},
}
# Some defaults depend on the machine. With a timeout, the client asks for each batch by itself.
_REPEATABLE = {"num_workers": 1, "prefetch_factor": 2, "max_worker_growth": 2**28, "timeout": 60}
_HEADER = struct.Struct("<QQ")  # of a parcel: the offset and the length of its manifest
_LONGEST_KEPT = 8192  # characters; of a longer text, only a digest is recorded


def run(root, name, most_batches=20, **keywords):
    """What a job delivers or raises, as JSON values."""
    try:
        with make_loader(root, {"batch_size": 4, "seed": 2**63 + 11} | JOBS[name] | keywords) as loader:
            loader.set_epoch(2)
            batches = [plain(batch) for batch in islice(loader, most_batches)]
            return {"batches": batches, "skipped": [skipped.sample for skipped in loader.stats().skipped]}
    except ld.DataError as error:  # its wording may differ between releases
        return {"DataError": Path(error.path).name, "key": error.key}


def run_all(root, names, **keywords):
    """Run those of the jobs whose libraries are installed."""
    return {name: run(root, name, **keywords) for name in names if all(map(find_spec, modules_for(JOBS[name])))}


def print_all(root, address, checkout, *names):
    """Print as JSON what the client in `checkout` gets from the daemon at `address`."""
    print(json.dumps(run_all(Path(root), names, address=address, num_workers=1)))
    check_imported_from(checkout)


def overhear(daemon, name):
    """Run a job up to its first batch. Returns that batch, and the bytes of the messages and parcels that led to it."""
    with relaying(daemon) as (address, heard):
        outcome = run(daemon.root, name, 1, address=address, **_REPEATABLE)
    found = {}
    for message, parcel in heard:
        if getattr(message, "slot", 0) == 0:  # the other slots are read ahead
            found = _lasting(message, parcel) | found
    texts = {label: data.hex() for label, data in sorted(found.items())} | {"outcome": json.dumps(outcome)}
    return {label: _as_recorded(text, daemon.root) for label, text in texts.items()}


def _lasting(message, parcel):
    """The bytes of a message and its parcel, without what depends on the process, the machine or the wording."""
    match message:
        case m.Hello() | m.Fill() | m.Filled():
            return {type(message).__name__: message.encode()}
        case m.Open():
            return {"Open": replace(message, label="").encode(), "declaration": parcel}
        case m.Opened():
            return {"summary": message.summary}
        case m.Buffer():
            return {"Buffer": message.encode(), "slot": _without_measurements(parcel)}
        case m.Refused(error=[kind, path, _, _, key]) | m.Failed(error=[kind, path, _, _, key]):
            return {type(message).__name__: replace(message, error=[kind, path, "", "", key]).encode()}
    return {}


def _without_measurements(slot):
    """A slot's parcel, with its report's times, bytes from storage and texts set to their types' empty values."""
    offset, length = _HEADER.unpack_from(slot)
    batch, report = msgpack.unpackb(slot[offset : offset + length])
    report[1:5] = [type(measured)() for measured in report[1:5]]
    report[6:8] = [[sample, type(error)()] for sample, error in report[6]], type(report[7])()
    manifest = msgpack.packb([batch, report])
    return _HEADER.pack(offset, len(manifest)) + slot[_HEADER.size : offset] + manifest


def _as_recorded(text, root):
    text = text.replace(bytes(root).hex(), "<root>").replace(json.dumps(str(root))[1:-1], "<root>")
    return text if len(text) <= _LONGEST_KEPT else f"SHA-256 {hashlib.sha256(text.encode()).hexdigest()}"
