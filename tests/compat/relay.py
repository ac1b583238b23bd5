"""Stands between one client and a daemon, passes everything on, and keeps a copy."""

import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import zmq

from loaderd.protocol import messages as m

from .daemons import ATTACH_SOCKET, CONTROL_SOCKET, WAIT_S, shortened

# As in the first release: a longer message is in the packet's last descriptor, and the packet holds only a marker.
PACKET_BYTES, SPILLED = 32 * 2**10, b"\xc1"


@contextmanager
def relaying(daemon):
    """Yield an address for the client, and a list that collects each message with its descriptor's content."""
    with ExitStack() as stack:
        enter, heard = stack.enter_context, []
        address = enter(tempfile.TemporaryDirectory())
        front, back, context = enter(shortened(address)), enter(shortened(daemon.address)), enter(zmq.Context())
        context.linger = 0
        router, dealer = (enter(context.socket(kind)) for kind in (zmq.ROUTER, zmq.DEALER))
        listener, server = (enter(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in range(2))
        router.bind(f"ipc://{front}/{CONTROL_SOCKET}")
        listener.bind(f"{front}/{ATTACH_SOCKET}")
        listener.listen()
        listener.settimeout(WAIT_S)
        server.connect(f"{back}/{ATTACH_SOCKET}")

        def relay():
            with listener.accept()[0] as client, suppress(EOFError, ConnectionError):
                heard.append(_pass_packet(client, server))
                heard.append(_pass_packet(server, client))
                dealer.identity = heard[-1][0].token
                dealer.connect(f"ipc://{back}/{CONTROL_SOCKET}")
                heard.extend(_pass_all(client, server, router, dealer))

        relayed = enter(ThreadPoolExecutor()).submit(relay)
        try:
            yield address, heard
        finally:
            relayed.result()


def _pass_all(client, server, router, dealer):
    while ready := zmq.select([client.fileno(), server.fileno(), router, dealer], [], [], WAIT_S)[0]:
        for source, target in ((client, server), (server, client)):
            if source.fileno() in ready:
                yield _pass_packet(source, target)
        if router in ready:
            dealer.send(data := router.recv_multipart()[1])
            yield m.Message.decode(data), None
        if dealer in ready:
            router.send_multipart([dealer.identity, data := dealer.recv()])
            yield m.Message.decode(data), None


def _pass_packet(source, target):
    packet, fds, _, _ = socket.recv_fds(source, PACKET_BYTES, 2)
    if not packet:
        raise EOFError
    try:
        contents = [os.pread(fd, os.fstat(fd).st_size, 0) for fd in fds]
        socket.send_fds(target, [packet], fds)
    finally:
        for fd in fds:
            os.close(fd)
    data = contents.pop() if packet == SPILLED else packet
    assert (packet == SPILLED) == (len(data) > PACKET_BYTES), "a peer's packets have another limit"
    return m.Message.decode(data), contents[0] if contents else None
