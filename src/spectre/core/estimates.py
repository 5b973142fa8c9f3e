"""Running estimates of times and lengths."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray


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

    def add_clipped(self, seconds: float) -> None:
        """For a time: one stall says little about the next wait."""
        self.add(min(seconds, 4 * self.mean + 0.004) if self.samples else seconds)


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
        self.width = width
        measured = measured or dict.fromkeys((1 << power for power in range(13)), 0.0)
        sizes = sorted(measured)
        # Past the last size, time is taken to grow in proportion.
        self._sizes = np.array([*sizes, sizes[-1] << 16], float)
        self._seconds = np.array([*(measured[size] for size in sizes), measured[sizes[-1]] * 65536])
        self._padded_to = min(padded_to, sizes[-1])
        self._offset = 0.0
        self._samples = 0
        self.contention = Estimate()
        self._refresh()

    def _refresh(self) -> None:
        # A size that was measured badly must not look dearer than a larger one.
        rising = np.minimum.accumulate(self._seconds[::-1])[::-1]
        self._curve = np.maximum(rising + self._offset, 1e-6)

    def smooth(self, tokens: ArrayLike) -> NDArray[np.float64]:
        """For a number of tokens that is only an average."""
        return np.asarray(np.interp(np.asarray(tokens), self._sizes, self._curve))

    def exact(self, tokens: ArrayLike) -> NDArray[np.float64]:
        tokens = np.asarray(tokens)
        padded = self._sizes[self._sizes.searchsorted(np.minimum(tokens, self._padded_to))]
        return self.smooth(np.where(tokens <= self._padded_to, padded, tokens))

    def __call__(self, tokens: int) -> float:
        return float(self.exact(tokens))

    def expect(self, tokens: int, *, contended: bool) -> float:
        return max(self(tokens) + self.contention.mean * contended, 0.0)

    def add(self, tokens: int, seconds: float, *, contended: bool = False) -> None:
        """`contended`: a drafter was at work meanwhile, perhaps on the same device."""
        if contended:
            self.contention.add(seconds - self(tokens))
            return
        if tokens > self._sizes[-2]:
            return
        self._samples += 1
        expected, index = self(tokens), self._sizes.searchsorted(tokens)
        if self._samples == 1:
            self._offset += seconds - expected
        else:
            error = min(seconds - expected, expected / 2)  # one stall is not a lasting change
            self._offset += 0.15 * error
            self._seconds[index] += 0.05 * error
        self._refresh()
