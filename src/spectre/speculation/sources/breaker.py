"""The circuit breaker that keeps a failing drafter from costing a wait every round."""

from enum import Enum


class State(Enum):
    CLOSED = "closed"  # in use
    OPEN = "open"  # dropped for some rounds
    PROBING = "probing"  # given one session, which no round waits for


class Breaker:
    def __init__(self, misses: int, rounds: int) -> None:
        self.max_misses = misses
        self._rest = rounds
        self.state = State.CLOSED
        self._misses = self._rounds_left = 0

    def hit(self) -> None:
        self._misses = 0

    def miss(self) -> None:
        self._misses += 1
        if self._misses >= self.max_misses:
            self.state, self._rounds_left, self._misses = State.OPEN, self._rest, 0

    def round_passed(self) -> None:
        if self.state is State.OPEN:
            self._rounds_left -= 1
            if self._rounds_left <= 0:
                self.state = State.PROBING

    def probe_answered(self) -> None:
        if self.state is State.PROBING:
            # Until it meets a deadline, one miss is enough to drop it again.
            self.state, self._misses = State.CLOSED, self.max_misses - 1
