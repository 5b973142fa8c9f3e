"""The arrays in which an engine and the speculator describe a round to each other."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


class TokenRows(NamedTuple):
    """A few tokens for each request: its drafts, or what a verdict commits.

    Row `i` holds `tokens[i, : counts[i]]`. What follows in that row means nothing.
    """

    counts: Ints
    tokens: NDArray[np.int64 | np.int32]

    @classmethod
    def empty(cls, rows: int) -> "TokenRows":
        return cls(np.zeros(rows, np.int64), np.zeros((rows, 0), np.int64))

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "TokenRows":
        counts = np.fromiter(map(len, lists), np.int64, len(lists))
        rows = cls(counts, np.zeros((len(lists), counts.max(initial=0)), np.int64))
        rows.tokens[rows.present] = np.fromiter(chain.from_iterable(lists), np.int64)
        return rows

    @property
    def present(self) -> Bools:
        return np.arange(self.tokens.shape[1]) < self.counts[:, None]

    def lists(self) -> list[list[int]]:
        pairs = zip(self.tokens.tolist(), self.counts.tolist(), strict=True)
        return [row[:count] for row, count in pairs]

    def take(self, rows: Ints | Bools) -> "TokenRows":
        return TokenRows(self.counts[rows], self.tokens[rows])


class StepTime(NamedTuple):
    """A step that has ended."""

    tokens: int
    prefill: int  # how many of those tokens were prompts
    seconds: float
