"""Running estimates of times and lengths."""

from bisect import bisect_left
from collections.abc import Mapping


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


class CostCurve:
    """Seconds for a step, by its number of tokens.

    The shape is measured at start-up. What it leaves out (context, host time, other work on
    the device) is learned from real steps, as one offset and a correction for each size.
    """

    def __init__(self, measured: Mapping[int, float] | None = None) -> None:
        measured = measured or dict.fromkeys((1 << power for power in range(13)), 0.0)
        self.sizes = sorted(measured)
        self._seconds = [measured[size] for size in self.sizes]
        self._offset = 0.0
        self._samples = 0

    def __call__(self, tokens: int) -> float:
        index = bisect_left(self.sizes, tokens)
        if index == len(self.sizes):
            return max(self._seconds[-1] * tokens / self.sizes[-1] + self._offset, 0.0)
        return max(self._seconds[index] + self._offset, 0.0)

    def add(self, tokens: int, seconds: float) -> None:
        index = bisect_left(self.sizes, tokens)
        if index == len(self.sizes):
            return
        self._samples += 1
        expected = self(tokens)
        # One stall must not look like a lasting change.
        error = min(seconds - expected, expected if self._samples > 1 and expected else seconds)
        self._offset += error * max(0.15, 1 / self._samples)
        if self._samples > 1:
            self._seconds[index] += error * 0.1
