"""Running estimates of times and lengths."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A padded size that no real step has had is taken to cost this much less, so that it gets a try.
HOPE = 0.08


class Estimate:
    """A moving mean and deviation. `mean` is 0 until the first sample."""

    __slots__ = ("_weight", "deviation", "mean", "samples")

    def __init__(self, weight: float = 0.125) -> None:
        self._weight = weight
        self.mean = self.deviation = 0.0
        self.samples = 0

    def add(self, value: float) -> None:
        self.samples += 1
        # A plain mean at first, so that a cold first sample fades quickly.
        weight = max(self._weight, 1 / self.samples)
        error = value - self.mean if self.samples > 1 else value / 4
        self.deviation += weight * (abs(error) - self.deviation)
        self.mean += weight * (value - self.mean)

    def add_clipped(self, seconds: float, slack: float = 0.004, first: float = math.inf) -> None:
        """For a time: one stall says little about the next wait."""
        self.add(min(seconds, 4 * self.mean + slack) if self.samples else min(seconds, first))


class CostCurve:
    """Seconds for a step, by its number of tokens.

    The shape is measured at start-up. What it leaves out (context, host time) is learned from
    real steps, as one offset and a correction for each size.
    """

    def __init__(
        self, measured: Mapping[int, float] | None = None, padded_to: int = 0, width: int = 0
    ) -> None:
        """A step of up to `padded_to` tokens costs as much as the next measured size.

        With a `width`, every request takes that many tokens, however few drafts it has.
        """
        self.width, self.measured = width, dict(measured or {})
        # With nothing measured, a hopeful roofline stands in. The first step gives it a scale.
        measured = measured or {1 << power: 1e-6 * max(1, 2**power / 512) for power in range(13)}
        sizes = sorted(measured)
        # Past the last size, time is taken to grow in proportion.
        self._sizes = np.array([*sizes, sizes[-1] << 16], float)
        self._seconds = np.array([*(measured[size] for size in sizes), measured[sizes[-1]] * 65536])
        self._padded_to = min(padded_to, sizes[-1])
        self._padded = self._sizes.searchsorted(np.arange(self._padded_to + 1))
        self._hope = HOPE * (self._sizes <= self._padded_to)
        self._visits = np.zeros(len(self._sizes))
        self._offset = 0.0
        self._samples = 0
        self._refresh()

    def _refresh(self) -> None:
        # A size that was measured badly must not look dearer than a larger one.
        hoped = self._seconds * (1 - self._hope * 0.3**self._visits)
        rising = np.minimum.accumulate(hoped[::-1])[::-1]
        if not self.measured:  # there, the larger sizes are the guesses
            rising = np.maximum.accumulate(self._seconds)
        self._curve = np.maximum(rising + self._offset, 1e-6)

    def size(self, batch: int, drafts: ArrayLike) -> NDArray[np.float64]:
        """The tokens of a step that verifies so many drafts."""
        drafts = np.asarray(drafts)
        return np.asarray(batch * self.width + 0 * drafts if self.width else batch + drafts)

    def without_hope(self) -> "CostCurve":
        """For a use that only reads it."""
        self._hope *= 0
        self._refresh()
        return self

    def smooth(self, tokens: ArrayLike) -> NDArray[np.float64]:
        """For a number of tokens that is only an average."""
        return np.asarray(np.interp(np.asarray(tokens), self._sizes, self._curve))

    def exact(self, tokens: ArrayLike) -> NDArray[np.float64]:
        tokens = np.asarray(tokens)
        padded = self._sizes[self._sizes.searchsorted(np.minimum(tokens, self._padded_to))]
        return self.smooth(np.where(tokens <= self._padded_to, padded, tokens))

    @property
    def per_token(self) -> float:
        """In a step so large that arithmetic bounds it."""
        return float((self._curve[-2] - self._curve[0]) / self._sizes[-2])

    def by_drafts(self, batch: int, most: int) -> NDArray[np.float64]:
        """With no drafts, with one, and so on. A round is waiting for this, so it is looked up."""
        if self.width or batch + most > self._padded_to:
            return self.exact(self.size(batch, np.arange(most + 1)))
        return self._curve[self._padded[batch : batch + most + 1]]

    def __call__(self, tokens: int) -> float:
        return float(self.exact(tokens))

    def add(self, tokens: int, seconds: float) -> None:
        if tokens > self._sizes[-2]:
            return
        self._samples += 1
        index = self._sizes.searchsorted(tokens)
        self._visits[index] = visits = min(self._visits[index] + 1, 100)
        if visits < 8:
            self._refresh()
        expected = self(tokens)
        error = min(seconds - expected, expected / 2)  # one stall is not a lasting change
        if self._samples == 1 and not self.measured:
            self._seconds *= max(seconds, 1e-6) / expected
        elif self._samples <= 3:
            self._offset += error / self._samples
        else:
            own = max(0.5 / visits if self._hope[index] else 0, 0.05 if self.measured else 0.6)
            self._offset += (0.15 if self.measured else 0.05) * error
            self._seconds[index] += own * error
        self._refresh()


class Traffic:
    """How much prefill comes with the tokens that steps commit."""

    WEIGHT = 0.02

    def __init__(self) -> None:
        self._steps = self._prefilling = self._prefill = self._committed = 0.0

    def add(self, prefill: int, committed: float) -> None:
        keep = 1 - self.WEIGHT
        self._steps, self._prefilling = (
            keep * self._steps + 1,
            keep * self._prefilling + (prefill > 0),
        )
        self._prefill, self._committed = (
            keep * self._prefill + prefill,
            keep * self._committed + committed,
        )

    def prompt_tokens(self, committed: float) -> float:
        """0 until there is enough to go on."""
        return (
            self._prefill * committed / self._committed
            if self._steps > 12 and self._prefill > 1
            else 0.0
        )

    def prefilling_share(self, committed: float) -> float:
        """Of steps that each commit so many."""
        free = max(1 - self._prefilling / self._steps, 0.001)
        return max(1 - math.pow(free, committed * self._steps / self._committed), 1e-6)


class DraftCost:
    """Seconds for a drafter's job: so much a step, a row of a step, and a token."""

    def __init__(self) -> None:
        self._prices = [1.0, 1 / 128, 1 / 512]  # about a GPU's proportions
        self.samples = 0

    def seconds(self, steps: ArrayLike, rows: ArrayLike, tokens: ArrayLike) -> NDArray[np.float64]:
        step, row, token = self._prices if self.samples else (0.0, 0.0, 0.0)
        return np.asarray(
            np.multiply(step, steps) + np.multiply(row, rows) + np.multiply(token, tokens)
        )

    def add(self, seconds: float, *amounts: float) -> None:
        """Scales each price by its share of the error, so that none can fall below zero."""
        parts = [price * amount for price, amount in zip(self._prices, amounts, strict=True)]
        error = math.log(max(seconds, 1e-6) / sum(parts))
        self.samples += 1
        if self.samples == 1:
            steps = [error] * len(parts)
        else:
            # One stall says little about the next job.
            error = min(error, 0.5) * max(0.2, 1 / self.samples)
            steps = [error * part * sum(parts) / sum(p * p for p in parts) for part in parts]
        self._prices = [price * math.exp(s) for price, s in zip(self._prices, steps, strict=True)]

    def lean_to(self, other: "DraftCost", weight: float) -> None:
        if other.samples:
            pairs = zip(self._prices, other._prices, strict=True)
            self._prices = [own + weight * (theirs - own) for own, theirs in pairs]
