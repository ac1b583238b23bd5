"""A channel on the event loop. It never blocks, so that no peer can stall the daemon."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Callable

from loaderd.errors import ShortageError
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import Message, ProtocolError
from loaderd.system.descriptors import closing_fd

BACKLOG_LIMIT = 4096  # messages; a peer that leaves more unread is dropped

logger = logging.getLogger("loaderd")


class AsyncChannel:
    """The daemon's end of a channel to a client, a worker or a fork server.

    `on_message` borrows the descriptor, and must duplicate one that it keeps. `on_close` is called once.
    """

    def __init__(
        self, channel: Channel, on_message: Callable[[Message, int | None], None], on_close: Callable[[], None]
    ) -> None:
        self._channel, self._on_message, self._on_close = channel, on_message, on_close
        self._backlog: deque[tuple[Message, int | None]] = deque()
        self._loop, self._fd = asyncio.get_running_loop(), channel.socket.fileno()
        self._is_read_scheduled = False
        channel.socket.setblocking(False)
        self._loop.add_reader(self._fd, self._read)

    @property
    def is_closed(self) -> bool:
        return self._channel.is_closed

    def send(self, message: Message, fd: int | None = None) -> None:
        """Send a message, or queue it if the socket is full. The caller still owns `fd`.

        A peer with BACKLOG_LIMIT messages queued is closed, and messages to a closed one are discarded.
        """
        if self.is_closed or (not self._backlog and self._try_send(message, fd)):
            return
        if len(self._backlog) >= BACKLOG_LIMIT:
            self.close_soon()
            return
        self._backlog.append((message, None if fd is None else os.dup(fd)))
        self._loop.add_writer(self._fd, self._write)

    def drop(self, reason: Exception) -> None:
        """Log `reason` and close the channel."""
        logger.warning("dropped a peer: %s", reason)
        self.close()

    def close_soon(self) -> None:
        """Close on the loop's next turn, for callers in the middle of an update that `on_close` would disturb."""
        self._loop.call_soon(self.close)

    def close(self) -> None:
        if self.is_closed:
            return
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self._channel.close()
        while self._backlog:
            self._drop_oldest()
        self._on_close()

    def _read(self) -> None:
        try:
            message, fd = self._channel.receive(wait=False)
        except BlockingIOError:
            return
        except EOFError:
            self.close()
            return
        except (ProtocolError, ShortageError, OSError) as error:
            self.drop(error)
            return
        # After a reset uvloop calls a reader just once, so the EOF behind this message would never be seen.
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            self._loop.call_soon(self._read_again)
        try:
            with closing_fd(fd):
                self._on_message(message, fd)
        except ProtocolError as error:
            self.drop(error)

    def _read_again(self) -> None:
        self._is_read_scheduled = False
        if not self.is_closed:
            self._read()

    def _write(self) -> None:
        while self._backlog and self._try_send(*self._backlog[0]):
            self._drop_oldest()
        if not self._backlog:
            self._loop.remove_writer(self._fd)

    def _try_send(self, message: Message, fd: int | None) -> bool:
        """Send a message now. Returns False only if the socket is full and it must be tried again."""
        try:
            self._channel.send(message, fd)
        except BlockingIOError:
            return False
        except ConnectionError:
            pass  # its EOF follows, after whatever it sent last
        except (OSError, ValueError) as error:
            logger.warning("dropped a peer: %s", error)
            self.close_soon()
        return True

    def _drop_oldest(self) -> None:
        if (fd := self._backlog.popleft()[1]) is not None:
            os.close(fd)
