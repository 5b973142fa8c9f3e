"""Whose step comes next on a drafter: the targets' or its own users'."""

import math
from collections.abc import Iterable
from enum import Enum

from spectre.speculation.average import Average

# After a hold, this many times its length passes before the next: at most a quarter of the time.
HOLD_SPACING = 3


class Turn(Enum):
    DRAFT = "draft"  # draft jobs, with native decodes in the same step
    NATIVE = "native"  # native decodes, and one chunk of prefill of either kind
    HOLD = "hold"  # nothing: a repair is about to be asked for, and a step cannot be interrupted


class Turns:
    def __init__(self, fairness_interval: int) -> None:
        self._interval = fairness_interval
        self._drafts_in_a_row = 0  # steps that each left other work waiting
        self._step = {False: Average(), True: Average()}  # by whether it has a prefill
        self._hold_began: float | None = None
        self._next_hold = -math.inf
        self.hold_until = -math.inf

    def choose(
        self, now: float, *, drafts: bool, prefill: bool, queued: int, verdicts: Iterable[float]
    ) -> Turn:
        """`queued` steps are under way, and targets expect their verdicts at `verdicts`."""
        turn = Turn.NATIVE
        if self._drafts_in_a_row < self._interval:
            if drafts:
                turn = Turn.DRAFT
            elif self._holds(now, self._step[prefill].mean, queued, verdicts):
                return Turn.HOLD
        if self._hold_began is not None:
            self._next_hold = now + HOLD_SPACING * (min(now, self.hold_until) - self._hold_began)
            self._hold_began = None
        return turn

    def _holds(self, now: float, step: float, queued: int, verdicts: Iterable[float]) -> bool:
        """Whether a native step would still be running when a target asks for a repair."""
        if self._hold_began is not None:
            return now < self.hold_until
        decode = self._step[False].mean
        step_would_end = now + step + queued * decode
        # A verdict may be a little late, so each is waited for until one decode step past its time.
        due = [at + decode for at in verdicts if at < step_would_end and now < at + decode]
        if not due or now < self._next_hold:
            return False
        self._hold_began, self.hold_until = now, min(due)
        return True

    @property
    def left(self) -> int:
        """How many more draft steps may come in a row."""
        return self._interval - self._drafts_in_a_row

    def launched(self, turn: Turn, *, left_waiting: bool, steps: int = 1) -> None:
        """`left_waiting`: some work other than drafts was ready, and got no place in the step."""
        self._drafts_in_a_row = (
            self._drafts_in_a_row + steps if turn is Turn.DRAFT and left_waiting else 0
        )

    def timed(self, seconds: float, *, prefill: bool) -> None:
        self._step[prefill].add(seconds)
