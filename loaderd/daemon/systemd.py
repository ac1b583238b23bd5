"""Tell systemd that the daemon is ready, that it still runs, and that it is stopping. See sd_notify(3)."""

import asyncio
import logging
import os
import socket

HEARTBEATS_PER_DEADLINE = 3

logger = logging.getLogger("loaderd")


class Notifier:
    """Sends the daemon's state and watchdog heartbeats to the service manager. Does nothing unless one has asked."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no worker speaks for the daemon.
        address, deadline_us = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "0")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._heartbeat_s = int(deadline_us) / 1e6 / HEARTBEATS_PER_DEADLINE

    def ready(self) -> None:
        self._send("READY=1")
        if self._heartbeat_s:
            self._heartbeat()

    def close(self) -> None:
        self._send("STOPPING=1")

    def _heartbeat(self) -> None:
        """Send a heartbeat and schedule the next. They run on the event loop, so that they stop when it hangs."""
        self._send("WATCHDOG=1")
        asyncio.get_running_loop().call_later(self._heartbeat_s, self._heartbeat)

    def _send(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            logger.warning("the service manager did not get %s: %s", state, error)
