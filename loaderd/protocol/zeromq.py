"""Start ZeroMQ safely. It aborts the whole process if it cannot get a thread or a descriptor."""

from typing import Any

import zmq

from loaderd.system.shortage import naming_shortages, require_descriptors, require_threads, wait_out

# It takes two threads and seven descriptors. The rest is a margin for other ranks, which start at the same moment.
THREADS, DESCRIPTORS = 4, 16


def new_context() -> zmq.Context[Any]:
    """Make a context, or raise ShortageError. Make its first socket at once, since that starts the threads."""
    wait_out(_check_room)
    return zmq.Context()


def _check_room() -> None:
    with naming_shortages("ZeroMQ cannot start"):
        require_descriptors(DESCRIPTORS)
        require_threads(THREADS)
