"""Read a dataset again and again, each time with the next of its system calls failing. Run it under `command`.

strace fails a process's FAILING_CALL-th call of each kind on the data. So every attempt is a fork, which first makes
as many idle calls of one kind as move that failure to the wanted place. This reaches the calls of C libraries too.
"""

import ctypes
import itertools
import json
import logging
import os
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import loaderd as ld

FAILING_CALL = 70  # more than any attempt makes of one kind
_CALLS = "?open,openat,%%stat,getdents64,read,pread64,preadv,preadv2"
_LIBC = ctypes.CDLL(None, use_errno=True)


def command(folder, error, first, step):
    """Fail every `step`-th call from `first` on. `folder` holds `data`, and `datasets.pickle`.

    That gives each case's dataset, and the same over a copy of the data.
    """
    (folder / "data/idle").touch()
    paths = [f"--trace-path={path}" for path in (folder / "data", *(folder / "data").rglob("*"))]
    injection = [f"--trace={_CALLS}", f"--inject={_CALLS}:error={error}:when={FAILING_CALL}"]
    tracer = ["strace", "--follow-forks", "--seccomp-bpf", "--quiet=all", f"--output={os.devnull}", *injection, *paths]
    return [*tracer, sys.executable, "-P", __file__, folder, str(first), str(step)]


def samples_of(dataset):
    with ld.Loader(dataset, 2, framework="numpy", num_workers=0) as loader:
        batches = [{name: list(map(_plain, values)) for name, values in batch.items()} for batch in loader]
    return {name: [value for batch in batches for value in batch[name]] for name in batches[0]}


def _plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def _idle_calls(folder):
    """For each kind of call, a function that makes one on the data."""
    file = folder / "idle"
    folder_fd, fd = os.open(folder, os.O_RDONLY), os.open(file, os.O_RDONLY)

    def listing():
        if _LIBC.getdents64(folder_fd, ctypes.create_string_buffer(4096), 4096) < 0:
            raise OSError(ctypes.get_errno(), "getdents64")

    return {
        "open": lambda: os.close(os.open(file, os.O_RDONLY)),
        "stat": lambda: os.stat(file),
        "lstat": lambda: os.lstat(file),
        "fstat": lambda: os.fstat(fd),
        "listing": listing,
        "read": lambda: os.read(fd, 1),
        "pread": lambda: os.pread(fd, 1, 0),
        "preadv": lambda: os.preadv(fd, [bytearray(1)], 0),
    }


def _fails(call, times):
    """Make a call until it fails, and return whether it did."""
    try:
        for _ in range(times):
            call()
    except OSError:
        return True
    return False


def _in_a_fork(function, *arguments):
    """Whether the function returns true there."""
    if not (pid := os.fork()):
        status = 2
        try:
            status = int(not function(*arguments))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 1), f"an attempt ended with status {status}"
    return not status


def _report(case, place, dataset):
    try:
        outcome = samples_of(dataset)
    except ld.LoaderError as error:
        outcome = str(error)
    print(json.dumps([case, place, outcome]), flush=True)


def _attempt(case, place, dataset, call, earlier_calls):
    """Read with one call failing, and return whether reading came as far as that call."""
    assert earlier_calls < FAILING_CALL and not _fails(call, FAILING_CALL - 1 - earlier_calls)
    _report(case, place, dataset)
    return not _fails(call, earlier_calls + 1)


def _are_counted_together(one, other):
    return _fails(one, FAILING_CALL - 1) or _fails(other, 1)


def _distinct(calls):
    """Leave out the kinds that this C library makes with the same system call as an earlier kind."""
    kept = {}
    for kind, call in calls.items():
        if not any(_in_a_fork(_are_counted_together, call, other) for other in kept.values()):
            kept[kind] = call
    return kept


def main(folder, first, step):
    logging.disable()
    warnings.simplefilter("ignore")
    calls = _distinct(_idle_calls(folder / "data"))
    for case, (dataset, copy) in pickle.loads((folder / "datasets.pickle").read_bytes()).items():
        samples_of(copy)  # so that the forks find every module loaded
        os.environ["XDG_CACHE_HOME"] = str(cache := folder / f"cache of {case}")
        _in_a_fork(_report, case, "no call", dataset)
        for is_cached, (kind, call) in itertools.product([True] * cache.exists() + [False], calls.items()):
            for earlier in itertools.count(first, step):
                place = f"{kind} {earlier + 1}, {'with' if is_cached else 'without'} a cached index"
                if not is_cached:
                    shutil.rmtree(cache, ignore_errors=True)
                if not _in_a_fork(_attempt, case, place, dataset, call, earlier):
                    break
                if cache.exists():  # it must have kept nothing wrong
                    _in_a_fork(_report, case, f"no call, after {place}", dataset)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
