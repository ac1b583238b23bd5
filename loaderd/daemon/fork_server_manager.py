"""Launch the fork server whose workers read declared data, and launch it again if it is lost."""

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
    """Keeps one clean fork server running: one that holds no user code.

    It calls `on_failure` and gives up once LAUNCH_FAILURES_LIMIT of them in a row have started no worker.
    """

    def __init__(self, config: Config, supervisor: Supervisor, on_failure: Callable[[], None]) -> None:
        self._config, self._supervisor, self._on_failure = config, supervisor, on_failure
        self._running: tuple[subprocess.Popen[bytes], Pool] | None = None
        self.workers = config.workers
        self._failures = 0
        self._is_closed = False

    def pool(self, launched: Launched | None = None) -> Pool:
        """Return the fork server's pool. If none is running, adopt `launched` or launch one, and start its workers."""
        if self._running is None:
            config = self._config
            process, channel = launched or launch_fork_server(config.roots, config.disk_cache, config.disk_cache_size)
            self._running = process, Pool(channel, process.pid, self._on_lost, holds_user_code=False)
            self._supervisor.start_workers(self._running[1], range(self.workers))
        return self._running[1]

    def grow(self, workers: int) -> None:
        """Start further workers, so that there are at least so many from now on."""
        self._supervisor.start_workers(self.pool(), range(self.workers, workers))
        self.workers = max(self.workers, workers)

    def check(self) -> None:
        if self._running:
            self._running[1].check()

    def restart(self) -> None:
        """Replace the fork server, and with it every worker."""
        if self._running:
            self._running[1].close()

    def close(self) -> None:
        self._is_closed = True
        self.restart()

    def _on_lost(self, pool: Pool) -> None:
        assert self._running is not None
        process, self._running = self._running[0], None
        await_exit(process)
        if self._is_closed:
            return
        self._failures = 0 if pool.has_started_worker else self._failures + 1
        if self._failures >= LAUNCH_FAILURES_LIMIT:
            self._on_failure()
        else:
            logger.warning("the workers' fork server is gone (status %s), and is replaced", process.returncode)
            self.pool()
