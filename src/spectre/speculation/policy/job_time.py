"""How long one source takes for a job."""

import math

import numpy as np
from numpy.typing import ArrayLike

from spectre.speculation.arrays import Floats
from spectre.speculation.policy.cost import MOST_SLOWDOWN

# Only proportions, for the first job to scale. On a GPU, the host's work for a job takes about half
# as long as a small model's step. About 128 sessions or 512 tokens double the time of a step.
FIRST_PRICES = np.array([0.5, 1.0, 1 / 128, 1 / 512])
# The rest are standard deviations of logarithms, so 0.1 is about a tenth. This is how wrong each
# proportion may be at first, and how far a job's time may be from the truth.
FIRST_ERROR, NOISE = 0.7, 0.2
# From one job to the next, all prices move together as a drafter's own users come and go, which is
# followed within about four jobs. Their proportions move far more slowly.
COMMON_DRIFT, OWN_DRIFT = 0.06, 0.02


def _amounts(steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike) -> list[ArrayLike]:
    session_steps = np.multiply(steps, sessions)
    return [np.greater(steps, 0), steps, session_steps, session_steps * branches]


class JobTime:
    """Seconds of work, from four prices: for a job, for each of its steps, for each session in
    a step, and for each token.

    A Kalman filter follows the prices' logarithms, so none can fall below zero. It remembers what
    jobs of other shapes have shown while one shape is in use.
    """

    def __init__(self) -> None:
        self._prices = np.zeros(len(FIRST_PRICES))
        self._covariance = np.eye(len(FIRST_PRICES)) * FIRST_ERROR**2
        self.samples = 0

    def __call__(self, steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike = 1) -> Floats:
        amounts = _amounts(steps, sessions, branches)
        return np.asarray(sum(map(np.multiply, self._prices.tolist(), amounts)))

    def add(self, seconds: float, steps: int, sessions: int, branches: int = 1) -> None:
        amounts, seconds = np.array(_amounts(steps, sessions, branches)), max(seconds, 1e-6)
        if not self._prices.any():
            self._prices = FIRST_PRICES * seconds / (amounts @ FIRST_PRICES)
            self._covariance += 1  # nothing else is known of their common scale
        parts = self._prices * amounts
        error = min(math.log(seconds / parts.sum()), MOST_SLOWDOWN)
        self.samples += 1
        shares, covariance = parts / parts.sum(), self._covariance + COMMON_DRIFT**2
        # A proportion that no job shows anything about grows no more uncertain than at first.
        covariance += np.diag(OWN_DRIFT**2 * (covariance.diagonal() < FIRST_ERROR**2))
        linked = covariance @ shares
        gain = linked / (shares @ linked + NOISE**2)
        self._prices = self._prices * np.exp(gain * error)
        self._covariance = covariance - np.outer(gain, linked)

    def discount(self) -> None:
        """The next job will count about as much as all before it."""
        self._covariance = self._covariance + NOISE**2
