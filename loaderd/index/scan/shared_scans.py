"""Let the processes that index a field at the same time scan it once: one scans, and logs each result for the others.

The log is a memfd, so it needs neither a cache folder nor a file system with locks. It ends with the last of them.
"""

import fcntl
import os
import struct
import zlib
from contextlib import suppress

import msgpack

from loaderd.index.scan.scanner import ScanResult
from loaderd.system.locks import STALLED_POLLS, LockWaiter, unlock
from loaderd.system.rendezvous import Rendezvous

_HEADER = struct.Struct("QI")  # a record's length and CRC-32, since its writer may be killed halfway
_TURN = 0  # the lock that the scanning process holds


class SharedScans:
    """One process's end of the log that `key` names. If the log cannot be used, the process scans for itself."""

    def __init__(self, key: object) -> None:
        self._log: Rendezvous | None = None
        self._has_turn = self._is_complete = False
        self._read_bytes = 0
        with suppress(OSError):
            self._log = Rendezvous("loaderd-scans", key)
            fcntl.fcntl(self._log.fd, fcntl.F_SETFL, os.O_APPEND)

    def receive(self) -> dict[bytes, ScanResult]:
        """Wait while another process scans, and return its new results by their keys.

        If there are none, the caller is to scan what it lacks. The others then wait for it, unless one has finished.
        """
        if self._log is None or self._is_complete:
            return {}
        fd, results = self._log.fd, dict[bytes, ScanResult]()
        with suppress(OSError):
            self._has_turn = LockWaiter(fd, STALLED_POLLS).acquire(_TURN)
            self._log.announce()  # the last holder may have died
            if os.fstat(fd).st_size > self._read_bytes:
                self._end_turn()  # all read at once
                results = self._read(fd)
        return results

    def send(self, key: bytes, result: ScanResult) -> None:
        """Log a result, if it is this process's turn."""
        if self._has_turn:
            self._append([key, *result])

    def complete(self) -> None:
        """Tell the others to scan for themselves, and all at once, whatever the log lacks."""
        if self._has_turn:
            self._append([])
            self._end_turn()

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _append(self, fields: list[object]) -> None:
        assert self._log is not None
        record = msgpack.packb(fields, unicode_errors="surrogatepass")
        try:
            os.write(self._log.fd, _HEADER.pack(len(record), zlib.crc32(record)) + record)
        except OSError:  # a limit on the size of files applies to the log too
            self._end_turn()

    def _read(self, fd: int) -> dict[bytes, ScanResult]:
        results, end = {}, os.fstat(fd).st_size
        while (start := self._read_bytes + _HEADER.size) <= end:
            length, checksum = _HEADER.unpack(os.pread(fd, _HEADER.size, self._read_bytes))
            if not 0 < length <= end - start or zlib.crc32(record := os.pread(fd, length, start)) != checksum:
                break
            self._read_bytes = start + length
            if fields := msgpack.unpackb(record, unicode_errors="surrogatepass"):
                results[fields[0]] = ScanResult(*fields[1:])
            else:
                self._is_complete = True
        return results

    def _end_turn(self) -> None:
        assert self._log is not None
        self._has_turn = False
        unlock(self._log.fd, _TURN)
