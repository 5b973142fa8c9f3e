"""How long one source takes for a job."""

import math

import numpy as np
from numpy.typing import ArrayLike

from spectre.speculation.arrays import Floats
from spectre.speculation.policy.cost import COMMON_GAIN, MOST_SLOWDOWN

# Only proportions, for the first job to scale. On a GPU, the host's work for a job takes about half
# as long as a small model's step. About 128 sessions or 512 tokens double the time of a step.
FIRST_PRICES = np.array([0.5, 1.0, 1 / 128, 1 / 512])
# A CPU is compute-bound from a few tokens on. At a GPU's prices, it would be asked for so many
# branches that no reply came in time to correct them.
FIRST_PRICES_ON_A_CPU = np.array([0.1, 1.0, 1 / 128, 1 / 4])


def _amounts(steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike) -> list[ArrayLike]:
    session_steps = np.multiply(steps, sessions)
    return [np.greater(steps, 0), steps, session_steps, session_steps * branches]


class JobTime:
    """Seconds of work, from four prices: for a job, for each of its steps, for each session in
    a step, and for each token.

    Each job's error is shared among the prices by their parts in its time. They are corrected by
    factors, so none can fall below zero.
    """

    def __init__(self) -> None:
        self._prices = np.zeros(len(FIRST_PRICES))
        self.samples = 0

    def __call__(self, steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike = 1) -> Floats:
        amounts = _amounts(steps, sessions, branches)
        return np.asarray(sum(map(np.multiply, self._prices.tolist(), amounts)))

    def add(
        self, seconds: float, steps: float, sessions: int, branches: int = 1, on_cpu: bool = False
    ) -> None:
        amounts, seconds = np.array(_amounts(steps, sessions, branches)), max(seconds, 1e-6)
        if not self._prices.any():
            first = FIRST_PRICES_ON_A_CPU if on_cpu else FIRST_PRICES
            self._prices = first * seconds / (amounts @ first)
        parts = self._prices * amounts
        error = min(math.log(seconds / parts.sum()), MOST_SLOWDOWN)
        self.samples += 1
        shares, gain = parts / parts.sum(), max(1 / self.samples, COMMON_GAIN)
        self._prices = self._prices * np.exp(gain * error * shares / (shares @ shares))
