"""Find how many requests to have under way: enough to hide the latency, and no more than the store can serve."""

import asyncio
from collections import deque
from time import monotonic

LEAST, FIRST, MOST = 16, 64, 1024
STEP = 1.5
GAIN_MATTERS = 1.15  # of the rate, for a step
ROUND_TURNS = 3  # a round lasts until each place has been used so many times


class Concurrency:
    """A semaphore that tunes its own limit by hill climbing.

    While requests are queueing, it measures their rate in rounds. The limit goes up after a round in which more
    places were worth having, or fewer were not enough, and otherwise down.
    """

    def __init__(self) -> None:
        self.limit, self._running = FIRST, 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._rate, self._has_risen = 0.0, True  # in the last round
        self._began, self._finished = monotonic(), 0

    async def acquire(self, *, is_urgent: bool) -> None:
        if self._running < self.limit and not self._waiting:
            self._running += 1
            self._begin_round()  # the readers set the pace, so the rate says nothing of the limit
            return
        turn = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if is_urgent else self._waiting.append)(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._running -= 1
        self._finished += 1
        if self._finished >= ROUND_TURNS * self.limit:
            self._adjust(self._finished / (monotonic() - self._began))
        while self._waiting and self._running < self.limit:
            if not (turn := self._waiting.popleft()).cancelled():
                self._running += 1
                turn.set_result(None)

    def _adjust(self, rate: float) -> None:
        more, fewer = (rate, self._rate) if self._has_risen else (self._rate, rate)
        self._rate, self._has_risen = rate, more > GAIN_MATTERS * fewer or self.limit == LEAST
        self.limit = max(LEAST, min(round(self.limit * STEP if self._has_risen else self.limit / STEP), MOST))
        self._begin_round()

    def _begin_round(self) -> None:
        self._began, self._finished = monotonic(), 0
