"""Let one user's processes find the same memfd by a key, with no server and no file.

One of its holders listens on an abstract Unix socket that is named after the key. A newcomer connects only to learn
that holder's pid and user from the kernel, and opens the memfd through /proc. The holder does nothing for that, so it
may be busy or stopped, and /proc refuses other users. The name and the memory go with the last holder.
"""

import glob
import hashlib
import os
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from loaderd.system import memfd
from loaderd.system.descriptors import O_PATH

ATTEMPTS, RETRY_S = 25, 0.01  # whoever has the name may be still making the memfd, or on its way out
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the pid and the user at the other end of a Unix socket."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, user


class Rendezvous:
    """Holds, as `fd`, the memfd of all who give the same `label` and `key`. It is at first `length` bytes of zeros.

    A process that cannot reach the others gets one of its own. Raises OSError if it cannot have that either.
    """

    def __init__(self, label: str, key: object, length: int = 0) -> None:
        self._name = f"{label}-{hashlib.sha256(repr((key, length, _scope())).encode()).hexdigest()[:48]}"
        self._listener: socket.socket | None = None
        for _ in range(ATTEMPTS):
            if self.announce():
                break
            with suppress(OSError):
                self.fd = self._open_announced(length)
                return
            time.sleep(RETRY_S)
        with ExitStack() as on_failure:
            if self._listener:
                on_failure.enter_context(self._listener)
            self.fd = memfd.create(self._name)
            on_failure.callback(os.close, self.fd)
            if length:  # a newcomer may already have written to one that starts empty
                os.ftruncate(self.fd, length)
            on_failure.pop_all()

    def announce(self) -> bool:
        """Take over the name if nobody has it, and return whether this holder has it. Call it now and then."""
        if self._listener is None:
            with suppress(OSError), ExitStack() as on_failure:
                listener = on_failure.enter_context(_new_socket())
                listener.bind(f"\0{self._name}")
                listener.listen(socket.SOMAXCONN)
                self._listener = listener
                on_failure.pop_all()
        else:
            with suppress(OSError):  # or past newcomers would fill the backlog
                self._listener.accept()[0].close()
        return self._listener is not None

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        os.close(self.fd)

    def _open_announced(self, length: int) -> int:
        """Open the memfd of the process that has the name. Raises OSError unless both are this user's."""
        with _new_socket() as connection:
            connection.connect(f"\0{self._name}")
            pid, user = peer_of(connection)
        target = f"/memfd:{self._name} (deleted)"
        holder = "[0-9]*" if pid == os.getpid() else pid  # gVisor names the caller as every socket's peer
        for link in glob.iglob(f"/proc/{holder}/fd/*") if user == os.geteuid() else ():
            with suppress(OSError), ExitStack() as stack:
                if os.readlink(link) == target:
                    # By now the link may stand for another file, so that is pinned and checked before it is opened.
                    stack.callback(os.close, pinned := os.open(link, O_PATH))
                    path, status = f"/proc/self/fd/{pinned}", os.fstat(pinned)
                    if os.readlink(path) == target and status.st_uid == user and status.st_size >= length:
                        return os.open(path, os.O_RDWR)
        raise FileNotFoundError(target)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _scope() -> list[object]:
    """What processes must have in common to share: their user, their libraries and their view of pids."""
    scope: list[object] = [os.geteuid(), sys.prefix]
    with suppress(OSError):
        scope.append(os.stat(__file__).st_mtime_ns)  # an upgrade may change what the memory holds
        # When pid 1 started. Under gVisor, /proc/self/ns/pid would differ for every process.
        scope.append(Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[19:20])
    return scope
