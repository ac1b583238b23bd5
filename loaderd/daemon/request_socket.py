"""The ZeroMQ socket on which clients request batches and hear that their slots are filled."""

import asyncio
from collections.abc import Callable

import zmq

from loaderd.protocol.messages import MESSAGE_LIMIT, SLOT_LIMIT, Message
from loaderd.protocol.zeromq import new_context

BURST = 64  # messages handled before the loop's other work gets a turn
_READABLE, _NO_WAIT, _MORE = map(int, (zmq.POLLIN, zmq.DONTWAIT, zmq.SNDMORE))  # enums are slow to combine


class RequestSocket:
    """A ROUTER socket on the event loop, which addresses each client by its token."""

    def __init__(self, endpoint: str, on_message: Callable[[bytes, bytes], None]) -> None:
        """Bind the socket. `on_message` gets each sender's token and its message's bytes."""
        self._on_message, self._loop = on_message, asyncio.get_running_loop()
        self._context = new_context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger = 0
        self._socket.router_mandatory = True
        self._socket.maxmsgsize = MESSAGE_LIMIT
        self._socket.sndhwm = 2 * SLOT_LIMIT  # a client is owed at most one message a slot
        self._socket.bind(endpoint)
        self._is_read_scheduled = False
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._check_soon()

    def send(self, token: bytes, message: Message) -> bool:
        """Send a message without blocking.

        Returns False if the client is unreachable, which ROUTER hides by default.
        """
        try:
            self._socket.send(token, _NO_WAIT | _MORE)
            self._socket.send(message.encode(), _NO_WAIT)
        except zmq.ZMQError:
            return False
        finally:
            self._check_soon()
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._context.term()

    def _check_soon(self) -> None:
        """Schedule a read.

        The socket's descriptor signals only changes, and any call on the socket may consume the signal.
        """
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._is_read_scheduled = False
        for _ in range(BURST):
            if self._socket.closed or not int(self._socket.get(zmq.EVENTS)) & _READABLE:
                return
            token, *frames = self._socket.recv_multipart(_NO_WAIT)
            self._check_soon()  # before the handler, so that not even its failure leaves messages unread
            self._on_message(token, frames[0] if len(frames) == 1 else b"")
