"""A proxy in front of a server, which delays, breaks and counts requests. `relay.py` is its process."""

import json
import socket
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from .process import LOOPBACK, serving

FAULTS = ("503", "429", "500", "reset", "cut body", "stalled headers", "stalled body")
PAGES = ("200", "404")  # that a proxy which has lost its store may answer with


class Request(NamedTuple):
    method: str
    path: str  # as it was sent: quoted, and with its query
    range: str | None
    if_match: str | None
    fault: str | None
    status: int | None  # the server's, if it has answered


class Counts(NamedTuple):
    requests: int
    bytes: int  # of the answers, with their headers
    most_in_flight: int  # a request is in flight until its answer begins
    round_trips: int  # the longest chain of requests in which each came after the answer to the one before


@contextmanager
def proxy_to(url):
    with serving(f"{__package__}.relay", urlsplit(url).port) as ports:
        yield Proxy(*ports)


class Proxy:
    """Passes on requests that have no body. Any process may call its methods, which take effect at once."""

    def __init__(self, port, control_port):
        self.url, self._control = f"http://{LOOPBACK}:{port}", (LOOPBACK, control_port)

    def delay(self, seconds):
        """Holds back each request for this long."""
        self._call("delay", seconds)

    def break_one_in(self, count, faults=FAULTS, *, seed=0, matching=""):
        """Breaks requests at random, with each of the faults in turn. A count of 0 breaks none.

        Only those count whose first line, such as "GET /path HTTP/1.1", has a match for the regular expression.
        A stall lasts until the client hangs up.
        """
        assert set(faults) <= {*FAULTS, *PAGES}, faults
        self._call("break_one_in", count, faults, seed, matching)

    def go_down(self):
        """Resets all connections, and refuses new ones."""
        self._call("go_down")

    def come_up(self):
        self._call("come_up")

    def requests(self):
        return [Request(*request) for request in self._call("requests")]

    def counts(self):
        return Counts(*self._call("counts"))

    def forget(self):
        """Starts the list of requests and the counts anew."""
        self._call("forget")

    def restore(self):
        """Makes the proxy as it was at its start."""
        self.go_down()
        self.delay(0)
        self.break_one_in(0)
        self.forget()
        self.come_up()

    def _call(self, *command):
        with socket.create_connection(self._control) as connection, connection.makefile() as answer:
            connection.sendall(f"{json.dumps(command)}\n".encode())
            return json.load(answer)
