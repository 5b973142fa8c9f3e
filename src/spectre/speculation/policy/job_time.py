"""How long one source takes for a job."""

import copy
import math

import numpy as np
from numpy.typing import ArrayLike

from spectre.settings import SHORT_CONTEXT
from spectre.speculation.arrays import Floats, Ints
from spectre.speculation.policy.cost import COMMON_GAIN, MOST_SLOWDOWN

# Only proportions, for the first job to scale. On a GPU, the host's work for a job takes about half
# as long as a small model's step. About 128 sessions or 512 tokens double the time of a step.
# So does reading the KV of about 24,000 tokens, but that price starts at half: if it were too high,
# contexts would be cut so short that no job could correct it.
FIRST_PRICES = np.array([0.5, 1.0, 1 / 128, 1 / 512, 1 / 48_000])
# A CPU is compute-bound from a few tokens on. At a GPU's prices, it would be asked for so many
# branches that no reply came in time to correct them.
FIRST_PRICES_ON_A_CPU = np.array([0.1, 1.0, 1 / 128, 1 / 4, 1 / 4000])


def _amounts(
    steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike, context: float
) -> list[ArrayLike]:
    session_steps = np.multiply(steps, sessions)
    amounts = [np.greater(steps, 0), steps, session_steps, session_steps * branches]
    return [*amounts, session_steps * context]


def long_contexts(seen: ArrayLike, lengths: Ints) -> Floats:
    """The tokens that have a price of their own. That for a session covers a short request's."""
    return np.asarray(np.multiply(seen, lengths > SHORT_CONTEXT), np.float64)


class JobTime:
    """Seconds of work, from five prices: for a job, for each of its steps, for each session in
    a step, for each token, and for each token of a long context that a step reads.

    Each job's error is shared among the prices by their parts in its time. They are corrected by
    factors, so none can fall below zero.
    """

    def __init__(self) -> None:
        self._prices = np.zeros(len(FIRST_PRICES))
        self.samples = 0
        # The next job's contexts are taken to be like those of the last few jobs' sessions.
        self._context = self._recent_sessions = 0.0

    def with_context(self, tokens: float) -> "JobTime":
        """The same prices, for sessions with that mean of `long_contexts`."""
        other = copy.copy(self)
        other._context = tokens
        return other

    def __call__(self, steps: ArrayLike, sessions: ArrayLike, branches: ArrayLike = 1) -> Floats:
        amounts = _amounts(steps, sessions, branches, self._context)
        return np.asarray(sum(map(np.multiply, self._prices.tolist(), amounts)))

    def add(
        self,
        seconds: float,
        steps: float,
        sessions: int,
        branches: int = 1,
        on_cpu: bool = False,
        context: float = 0.0,
    ) -> None:
        """`context` is the sessions' mean of `long_contexts`."""
        if sessions:
            self._recent_sessions = self._recent_sessions / 2 + sessions
            self._context += (context - self._context) * sessions / self._recent_sessions
        amounts = np.array(_amounts(steps, sessions, branches, context))
        seconds = max(seconds, 1e-6)
        if not self._prices.any():
            first = FIRST_PRICES_ON_A_CPU if on_cpu else FIRST_PRICES
            self._prices = first * seconds / (amounts @ first)
        parts = self._prices * amounts
        error = min(math.log(seconds / parts.sum()), MOST_SLOWDOWN)
        self.samples += 1
        shares, gain = parts / parts.sum(), max(1 / self.samples, COMMON_GAIN)
        self._prices = self._prices * np.exp(gain * error * shares / (shares @ shares))
