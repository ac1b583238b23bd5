"""A pool against a fork server that the test plays, for moments too brief to strike in real processes."""

import asyncio
import os
from types import SimpleNamespace

from loaderd.daemon.pool import Pool
from loaderd.protocol.channel import Channel


def test_a_worker_that_was_stopped_before_it_started_is_given_up_with_its_fork_server():
    async def lose_the_fork_server():
        channel, theirs = Channel.pair()
        server, death = Channel(theirs), asyncio.get_running_loop().create_future()
        pool = Pool(channel, os.getpid(), lambda _: None, holds_user_code=False)
        pool.spawn(0, SimpleNamespace(on_dead=lambda _, how: death.set_result(how)))
        _, workers_end = server.receive()
        server.close()
        try:
            return await asyncio.wait_for(death, 10), pool.workers
        finally:
            os.close(workers_end)

    assert asyncio.run(lose_the_fork_server()) == ("died", {})
