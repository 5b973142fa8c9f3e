"""How long one source takes for a job."""

import math

import numpy as np
from numpy.typing import ArrayLike

from spectre.speculation.arrays import Floats
from spectre.speculation.policy.average import Average
from spectre.speculation.policy.cost import MOST_SLOWDOWN

# Only proportions, for the first job to scale: on a GPU, about 128 sessions or 512 tokens double
# the time of a small model's step. Jobs of other shapes then correct them.
FIRST_PRICES = (1.0, 1 / 128, 1 / 512)
# A drafter's own users come and go quickly, so the prices follow about this many jobs.
MEMORY_JOBS = 4


class JobTime:
    """Seconds of work: a price for each step, for each session in a step, and for each token."""

    def __init__(self) -> None:
        self._prices = np.zeros(len(FIRST_PRICES))
        self.samples = 0
        self.error = Average()  # of its predictions, as a share of them

    def __call__(self, steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike = 1) -> Floats:
        step, session, token = self._prices
        each_step = step + np.multiply(sessions, session + np.multiply(branches, token))
        return np.asarray(np.multiply(steps, each_step))

    def add(
        self, seconds: float, steps: int, sessions: int, branches: int = 1, *, held_up: bool = False
    ) -> None:
        """A job that was `held_up` by passing work counts only if it was quicker than expected."""
        amounts = steps * np.array([1, sessions, sessions * branches])
        seconds = max(seconds, 1e-6)
        if held_up and 0 < self._prices @ amounts < seconds:
            return
        self.samples = 1 if held_up and self.samples < 2 else self.samples + 1
        if not self._prices.any():
            self._prices = np.array(FIRST_PRICES) * seconds / (amounts @ FIRST_PRICES)
            return
        parts = self._prices * amounts
        error = min(math.log(seconds / parts.sum()), MOST_SLOWDOWN)
        self.error.add(abs(error))
        # Each price is scaled by its share of the blame, so none can fall below zero.
        blame = parts * parts.sum() / (parts @ parts)
        self._prices = self._prices * np.exp(blame * error / min(self.samples, MEMORY_JOBS))

    def move_towards(self, other: "JobTime", share: float) -> None:
        self._prices = self._prices + share * (other._prices - self._prices)

    def doubt(self) -> None:
        self.samples = min(self.samples, 1)
