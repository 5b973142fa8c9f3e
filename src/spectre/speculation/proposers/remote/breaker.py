"""The circuit breaker that keeps a failing drafter from costing a wait every round."""

from enum import Enum


class BreakerState(Enum):
    CLOSED = "closed"  # in use
    OPEN = "open"  # dropped for some rounds
    PROBING = "probing"  # given one session, which no round waits for


class Breaker:
    def __init__(self, misses: int, rounds: int) -> None:
        self.max_misses = misses
        self._rounds_open = rounds
        self.state = BreakerState.CLOSED
        self._misses = self._rounds_left = 0

    def hit(self) -> None:
        self._misses = 0

    def miss(self) -> None:
        self._misses += 1
        if self._misses >= self.max_misses:
            self.state, self._rounds_left, self._misses = BreakerState.OPEN, self._rounds_open, 0

    def round_passed(self) -> None:
        if self.state is BreakerState.OPEN:
            self._rounds_left -= 1
            if self._rounds_left <= 0:
                self.state = BreakerState.PROBING

    def probe_answered(self) -> None:
        if self.state is BreakerState.PROBING:
            # Until it meets a deadline, one miss is enough to drop it again.
            self.state, self._misses = BreakerState.CLOSED, self.max_misses - 1
