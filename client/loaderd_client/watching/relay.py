"""Bring timings back from the processes in which Keras runs a PyDataset."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakMethod


class Relay:
    """A pipe from child processes to a method in this one, which a thread calls until the relay is dropped."""

    def __init__(self, receive: Callable[[Any], None]) -> None:
        reader, self._writer = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._writer.fileno(), False)
        arguments = reader, WeakMethod(receive)
        threading.Thread(target=_deliver, args=arguments, name="loaderd-watch", daemon=True).start()

    def send(self, message: Any) -> None:
        """Send a message of under 4 KiB, which the kernel keeps apart from other writers'."""
        with suppress(OSError):  # the batch matters more than its timing
            self._writer.send(message)


def _deliver(reader: Connection, receiver: WeakMethod[Callable[[Any], None]]) -> None:
    with reader, suppress(EOFError):
        while True:
            message = reader.recv()
            with suppress(Warning):  # which may be set to raise, but has nobody to catch it here
                if receive := receiver():
                    receive(message)
            receive = None
