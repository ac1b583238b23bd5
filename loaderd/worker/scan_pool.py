"""Scan files in forked processes, since h5py and libsndfile hold a lock while they wait for a file.

ProcessPoolExecutor needs threads, and hangs if it cannot start one. This works with as many processes as it gets.
"""

import gc
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait

from loaderd.errors import ShortageError
from loaderd.index.scan.scanner import ScanRequest, ScanResult, scan_each
from loaderd.storage.registry import active_stores
from loaderd.system.shortage import descriptor_load, starting_process
from loaderd.worker.parent_death import die_with_parent

CHUNK_LIMIT = 256  # files for one call to a scanner
CHUNKS_AHEAD = 2  # for each scanner, so that none waits for its next
HEARTBEAT_S = 1.0  # ranks that wait for this scan take a long sleep for a frozen process
PIPES_LOAD = 0.5  # the share of the descriptors that pipes may fill; scanners inherit them

_Chunks = list[Sequence[ScanRequest]]
_Results = list[ScanResult]


class ScannerDied(Exception):
    """A scanner process has ended: a file crashed its library, or the kernel killed it."""


def scan_in_parallel(requests: Sequence[ScanRequest], scanners: int) -> Iterator[ScanResult]:
    """Yield `scan_file` of each request, in order."""
    size = max(1, min(CHUNK_LIMIT, len(requests) // (4 * scanners)))
    chunks = [requests[at : at + size] for at in range(0, len(requests), size)]
    gc.freeze()  # or each scanner's collector would copy this process's pages
    with ExitStack() as running:
        pipes: list[Connection] = []
        with suppress(ShortageError), starting_process("a scanner"):
            while len(pipes) < min(scanners, len(chunks)):
                pipes.append(_start(chunks, running))
                if descriptor_load(pipes[-1].fileno()) > PIPES_LOAD:
                    break
        if not pipes:
            yield from scan_each(requests)
            return
        for results in _dispatch(len(chunks), pipes):
            if isinstance(results, Exception):
                raise results
            yield from results


def _start(chunks: _Chunks, running: ExitStack) -> Connection:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    running.enter_context(ours)
    with theirs:
        (scanner := context.Process(target=_scan, args=(chunks, theirs, os.getpid()))).start()
    running.callback(scanner.close)
    running.callback(scanner.join)
    running.callback(scanner.kill)
    return ours


def _dispatch(count: int, pipes: list[Connection]) -> Iterator[_Results | Exception]:
    """Hand each chunk's number to a scanner that is free, and yield the outcomes in order."""
    unsent, outcomes = iter(range(count)), dict[int, _Results | Exception]()
    try:
        for pipe, number in zip(pipes * CHUNKS_AHEAD, unsent, strict=False):
            pipe.send(number)
        for due in range(count):
            while due not in outcomes:
                ready = wait(pipes, HEARTBEAT_S)
                for pipe in (pipe for pipe in pipes if pipe in ready):
                    done, outcomes[done], learned = pipe.recv()
                    active_stores().learn(learned)
                    if (following := next(unsent, None)) is not None:
                        pipe.send(following)
            yield outcomes.pop(due)
    except (EOFError, OSError):
        raise ScannerDied from None


def _scan(chunks: _Chunks, pipe: Connection, parent: int) -> None:
    die_with_parent(parent)
    stores = active_stores()
    stores.news()  # the parent knows these
    while True:
        number = pipe.recv()
        try:
            pipe.send((number, list(scan_each(chunks[number])), stores.news()))
        except Exception as error:
            pipe.send((number, error, {}))
