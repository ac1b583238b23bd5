"""A channel on the daemon's own event loop."""

import asyncio
import os
import socket

import pytest
import uvloop

from loaderd.daemon.async_channel import AsyncChannel
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import Ping, Started


def test_a_reset_that_is_reported_for_good_is_the_end(monkeypatch):
    """As under gVisor."""

    def reset(*_):
        raise ConnectionResetError

    monkeypatch.setattr(socket.socket, "recvmsg", reset)
    channel, theirs = Channel.pair()
    with theirs, channel.socket, pytest.raises(EOFError):
        channel.receive()


def test_the_end_of_a_peer_is_seen_behind_its_last_messages_when_it_left_ours_unread():
    async def hear_out():
        channel, theirs = Channel.pair()
        heard, ended = [], asyncio.Event()
        AsyncChannel(channel, lambda message, _: heard.append(message.pid), ended.set).send(Ping())
        other = Channel(theirs)
        for pid in range(3):
            other.send(Started(pid))
        other.close()
        await asyncio.wait_for(ended.wait(), 3)
        return heard

    # uvloop's signal pipe lives as long as its process does.
    if not (child := os.fork()):
        is_right = False
        try:
            is_right = uvloop.run(hear_out()) == [0, 1, 2]
        finally:
            os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
