"""The clean fork server, which the daemon launches itself and launches again if it is lost."""

from __future__ import annotations

import logging
import subprocess
from collections.abc import Callable

from loaderd.daemon.config import Config
from loaderd.daemon.pool import Pool
from loaderd.daemon.supervisor import Supervisor
from loaderd.protocol.launch import Launched, await_exit, launch_fork_server

LAUNCH_FAILURES_LIMIT = 8  # fork servers in a row that never produced a worker

logger = logging.getLogger("loaderd")


class ForkServerManager:
    def __init__(self, config: Config, crew: Supervisor, on_hopeless: Callable[[], None]) -> None:
        self._config, self._crew, self._on_hopeless = config, crew, on_hopeless
        self._running: tuple[subprocess.Popen[bytes], Pool] | None = None
        self._failures = 0
        self._is_closed = False

    def pool(self, launched: Launched | None = None) -> Pool:
        if self._running is None:
            process, channel = launched or launch_fork_server(self._config.roots)
            self._running = process, Pool(channel, process.pid, self._on_lost, holds_user_code=False)
            self._crew.staff(self._running[1], self._config.workers)
        return self._running[1]

    def check(self) -> None:
        if self._running:
            self._running[1].check()

    def renew(self) -> None:
        """Replace the fork server, and with it every worker."""
        if self._running:
            self._running[1].close()

    def close(self) -> None:
        self._is_closed = True
        self.renew()

    def _on_lost(self, pool: Pool) -> None:
        assert self._running is not None
        process, self._running = self._running[0], None
        await_exit(process)
        if self._is_closed:
            return
        self._failures = 0 if pool.has_worked else self._failures + 1
        if self._failures >= LAUNCH_FAILURES_LIMIT:
            self._on_hopeless()
        else:
            logger.warning("the workers' fork server is gone (status %s), and is replaced", process.returncode)
            self.pool()
