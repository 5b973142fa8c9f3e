"""How long the target takes for a step, by the step's number of tokens."""

import statistics
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from spectre.speculation.arrays import Floats
from spectre.speculation.policy.acceptance import PRIOR_WEIGHT

# The sizes that are timed on an engine which gives no start-up measurement.
UNMEASURED_SIZES = sorted({factor << power for factor in (1, 3) for power in range(13)})
# A GPU's clock varies while it is timed at start-up. So a size that no real step has had is taken
# to cost this share less than it measured, which gets it a try if it is nearly the best.
UNTRIED_DISCOUNT = 0.05
# When a size in use takes longer than expected, the cause is usually common to all sizes, such
# as a busy device. So all are scaled by this share of the error, and so are a drafter's prices.
COMMON_GAIN = 0.25
# A step counts as at most this much slower than expected, because one stall is no lasting change.
MOST_SLOWDOWN = 0.5
# A size averages its own error over this many steps. One that no step has had for so long is then
# forgotten over about as many again.
FRESH_STEPS = 48
# Where nothing was measured at start-up, a larger size that has been tried again is forgotten this
# many times more slowly. Otherwise its tries would cost a large batch several percent.
PATIENCE = 16


def _rising(seconds: Floats) -> Floats:
    """Lowers each time to the least of those that follow it."""
    return np.minimum.accumulate(seconds[::-1])[::-1].copy()


class CostCurve:
    """The times that were measured at start-up."""

    def __init__(
        self,
        measured: Mapping[int, float] | None = None,
        padded_to: int = 0,
        depths: Mapping[int, float] | None = None,
        largest_graph: int = 0,
    ) -> None:
        """A step of up to `padded_to` tokens is padded to the next measured size.

        Some engines pad all requests of a step to the same number of drafts. `depths` has each
        such number, with the most requests that a step of it may have.

        A step of more tokens than the `largest_graph` may take the host far longer to launch. So
        the sizes on both sides of that edge are timed apart.
        """
        self.measured, self.depths = dict(measured or {}), dict(depths or {})
        self.largest_graph = largest_graph
        edge = (largest_graph, largest_graph + 1) if largest_graph else ()
        self._sizes = np.array(sorted(self.measured or {*UNMEASURED_SIZES, *edge}))
        self.padded_to = min(padded_to, int(self._sizes[-1]))
        seconds = np.array([self.measured.get(size, 1e-6) for size in self._sizes.tolist()])
        # A size that was measured badly must not look dearer than a larger one.
        self._seconds: Floats = _rising(seconds)
        self._padded = self._sizes.searchsorted(np.arange(self.padded_to + 1))

    def even_depths(self, batch: int) -> list[int]:
        """The depths that this batch can be padded to, from 0. Empty if it is not padded."""
        depths = sorted(depth for depth, most in self.depths.items() if depth and batch <= most)
        return depths and [0, *depths]

    def padded(self, tokens: int) -> int:
        return int(self._sizes[self._padded[tokens]]) if tokens <= self.padded_to else tokens

    def smooth(self, tokens: ArrayLike) -> Floats:
        """For a size that is only an average. Past the last measured one, time is in proportion."""
        beyond = np.maximum(np.divide(tokens, self._sizes[-1]), 1)
        return np.asarray(np.interp(np.asarray(tokens), self._sizes, self._seconds) * beyond)

    def exact(self, tokens: ArrayLike) -> Floats:
        tokens = np.asarray(tokens)
        if tokens.max() <= self.padded_to:
            return np.asarray(self._seconds[self._padded[tokens]])
        padded = self._seconds[self._padded[np.minimum(tokens, self.padded_to)]]
        return np.where(tokens <= self.padded_to, padded, self.smooth(tokens))

    def __call__(self, tokens: int) -> float:
        if tokens <= self.padded_to:
            return float(self._seconds[self._padded[tokens]])
        return float(self.smooth(tokens))

    @property
    def per_token(self) -> float:
        """Seconds for one more token, in a step so large that arithmetic bounds it."""
        return float((self._seconds[-1] - self._seconds[0]) / self._sizes[-1])


class LearnedCost(CostCurve):
    """A curve that every step corrects.

    A size that looks dear is avoided, so no step would ever correct it. Each size that is out of
    use therefore drifts back to a hopeful time, until it gets another try.
    """

    def __init__(self, start: CostCurve) -> None:
        super().__init__(start.measured, start.padded_to, start.depths, start.largest_graph)
        self._shape = self._seconds.copy()
        discounted = self._shape * (1 - UNTRIED_DISCOUNT * (self._sizes <= self.padded_to))
        self._untried_shape = np.maximum(discounted, self._shape[0])
        self._samples, self._patience = np.zeros(len(self._sizes)), np.ones(len(self._sizes))
        self._unused_steps, self._quickest = np.full((2, len(self._sizes)), np.inf)

    def _weights(self, tokens: int) -> Floats:
        """The say that each size has in the time of such a step."""
        place = np.interp(self.padded(tokens), self._sizes, np.arange(len(self._sizes)))
        return np.asarray(np.maximum(1 - np.abs(np.arange(len(self._sizes)) - place), 0))

    def add(self, tokens: int, seconds: float, *, prefill: bool = False) -> None:
        # Prompts need no logits, so their steps are a poor guide wherever there is a better one.
        if tokens > self._sizes[-1] or (prefill and self.measured):
            return
        weights = self._weights(tokens)
        nearest = int(weights.argmax())
        if self.measured and np.isinf(self._unused_steps[nearest]):  # the discount has done its job
            self._seconds[nearest] += self._shape[nearest] - self._untried_shape[nearest]
        if not self.measured and FRESH_STEPS < self._unused_steps[nearest] < np.inf:
            # Its time had become a hope, so the error is its own and says nothing of the others.
            self._samples[nearest], self._patience[nearest] = 0, PATIENCE
        expected = self(tokens)
        error = seconds - expected
        if self.measured or self._unused_steps[nearest] < FRESH_STEPS:
            error = min(error, MOST_SLOWDOWN * expected)
        self._samples = np.minimum(self._samples + weights, FRESH_STEPS)
        own_gains = weights / np.maximum(self._samples + PRIOR_WEIGHT * bool(self.measured), 1)
        # As one size forgets a stall, no other is lowered to less than this step shows possible.
        least = np.minimum(self._seconds, seconds * np.minimum(self._sizes / tokens, 1))
        if not prefill:
            common_error = min(error / expected, MOST_SLOWDOWN)
            self._seconds *= 1 + COMMON_GAIN * (1 - own_gains @ weights) * common_error
        self._seconds = np.maximum(self._seconds + own_gains * error, least)
        self._unused_steps += 1
        self._unused_steps[nearest] = 0
        self._quickest[nearest] = min(self._quickest[nearest], seconds)
        self._forget(nearest)

    def _forget(self, in_use: int) -> None:
        untried, stale = np.isinf(self._unused_steps), self._unused_steps > FRESH_STEPS
        self._samples *= 1 - stale / FRESH_STEPS
        seconds = self._seconds
        if self.measured:
            # What the sizes in use have in common is added to the shape that was measured.
            common = statistics.median((seconds - self._shape)[~stale].tolist())
            seconds += stale / FRESH_STEPS * (self._shape + common - seconds)
            seconds[untried] = self._untried_shape[untried] + common
            self._seconds = np.maximum(seconds, 1e-6)
            return
        # With no shape to go by, only the neighbours of a size in use drift, since a far larger
        # step is dear to try. The larger may be no slower, and the smaller as quick as it ever was.
        tried = np.flatnonzero(~untried)
        lower, upper = tried[:-1], tried[1:]
        over = stale[upper] & ~stale[lower]
        steps = FRESH_STEPS * self._patience[upper]
        seconds[upper[over]] += ((seconds[lower] - seconds[upper]) / steps)[over]
        under = np.flatnonzero(stale[:in_use])
        in_proportion = seconds[under + 1] * self._sizes[under] / self._sizes[under + 1]
        hoped = np.where(untried[under], in_proportion, self._quickest[under])
        seconds[under] += (hoped - seconds[under]) / FRESH_STEPS
        # More tokens never take less time, and an untried size may be as quick as any below it.
        seconds[untried] = np.inf
        seconds[: in_use + 1] = _rising(seconds[: in_use + 1])
        seconds[untried] = seconds.min()
        self._seconds = np.maximum.accumulate(seconds)
