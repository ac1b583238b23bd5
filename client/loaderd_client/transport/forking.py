"""Start the fork server: the copy of the trainer from which the workers for user code are forked."""

import multiprocessing
import warnings

from loaderd.batch.user_code import UserCode, readable_files
from loaderd.protocol.channel import Channel
from loaderd.protocol.launch import EXIT_WAIT_S
from loaderd.system.shortage import starting_process
from loaderd.worker.fork_server import serve_user_code


class ForkServer:
    """The trainer's handle on a fork server.

    The server runs until `channel` closes, so hand that to the daemon and then close this copy.
    """

    def __init__(self, code: UserCode, start_method: str) -> None:
        self.channel, theirs = Channel.pair()
        offsets = readable_files() if start_method == "fork" else {}
        context = multiprocessing.get_context(start_method)
        self._process = context.Process(target=serve_user_code, args=(theirs, code, offsets), daemon=True)  # type: ignore[attr-defined]
        try:
            with theirs, starting_process("the workers' fork server"), warnings.catch_warnings():
                # Python warns of any thread, and ZeroMQ's hold no lock that the child needs.
                warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork", DeprecationWarning)
                self._process.start()
        except BaseException:
            self.channel.close()
            raise
        self.pid: int = self._process.pid

    def await_exit(self) -> None:
        """Wait briefly for the process to leave, and then kill it."""
        self._process.join(EXIT_WAIT_S)
        self._process.kill()
        self._process.join()
        self._process.close()
