"""Let one user's processes find the same memfd by a key, with no server and no file.

One of its holders listens on an abstract Unix socket that is named after the key. A newcomer connects only to learn
that holder's pid and user from the kernel, and opens the memfd through /proc. The holder does nothing for that, so it
may be busy or stopped, and /proc refuses other users. The name and the memory go with the last holder.
"""

import hashlib
import os
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress

from loaderd.system import memfd
from loaderd.system.descriptors import O_PATH

ATTEMPTS, RETRY_S = 10, 0.01  # a holder may be between `bind` and `listen`, or on its way out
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
        for attempts_left in reversed(range(ATTEMPTS)):
            with suppress(OSError):
                self.fd = self._open_announced()
                return
            with ExitStack() as unless_kept:
                self.fd = memfd.create(self._name)
                unless_kept.callback(os.close, self.fd)
                os.ftruncate(self.fd, length)
                if self.announce() or not attempts_left:
                    unless_kept.pop_all()
                    return
            time.sleep(RETRY_S)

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

    def _open_announced(self) -> int:
        """Open the memfd of the process that has the name. Raises OSError unless both are this user's."""
        with _new_socket() as connection:
            connection.connect(f"\0{self._name}")
            pid, user = peer_of(connection)
        target = f"/memfd:{self._name} (deleted)"
        for number in os.listdir(folder := f"/proc/{pid}/fd") if user == os.geteuid() else ():
            with suppress(FileNotFoundError), ExitStack() as stack:
                if os.readlink(f"{folder}/{number}") == target:
                    # By now the number may stand for another file, so that is pinned and checked before it is opened.
                    stack.callback(os.close, pinned := os.open(f"{folder}/{number}", O_PATH))
                    if os.readlink(path := f"/proc/self/fd/{pinned}") == target and os.stat(path).st_uid == user:
                        return os.open(path, os.O_RDWR)
        raise FileNotFoundError(target)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _scope() -> list[object]:
    """What processes must have in common to share: their user, their libraries and their view of pids."""
    scope: list[object] = [os.geteuid(), sys.prefix]
    with suppress(OSError):
        scope += os.stat(__file__).st_mtime_ns, os.readlink("/proc/self/ns/pid")  # an upgrade may change the layout
    return scope
