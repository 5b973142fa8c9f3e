"""The running requests as the host knows them: a row for each, in a few arrays."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.messages import Sampling
from spectre.speculation.arrays import MAX_DRAFTS, Bools, Ints, TokenRows


class Size(NamedTuple):
    """The most requests at once, the most tokens in one, and the target's vocabulary."""

    rows: int
    window: int
    vocab: int


class Hints(NamedTuple):
    """What a request brings for the proposers, beside its tokens."""

    sampling: Sampling = Sampling()
    prediction: Sequence[int] = ()
    tenant: bytes = b""  # earlier answers and a drafter's prefixes are shared only within one
    is_text: bool = True  # False if it has an image or the like, which no remote drafter can see


class Requests:
    def __init__(self, size: Size) -> None:
        self.size = size
        self.hints: dict[int, Hints] = {}  # has the rows that are in use, the oldest first
        # Zeros take no memory until they are written. Past a row's length is room for a verdict.
        self.tokens = np.zeros((size.rows, size.window + 2 * (1 + MAX_DRAFTS)), np.int32)
        # A request ends when its length reaches its limit. With a limit of 0 it gets no drafts.
        self.prompt, self.length, self.limit = np.zeros((3, size.rows), np.int64)
        self.serial = np.zeros(size.rows, np.int64)  # tells it from the row's earlier requests
        self.round = np.zeros(size.rows, np.int64)  # the number of the last one that it was in
        self._serials = itertools.count(1)

    def add(self, row: int, tokens: Sequence[int], prompt: int, limit: int, hints: Hints) -> None:
        self.tokens[row, : len(tokens)] = tokens
        self.prompt[row], self.length[row], self.limit[row] = prompt, len(tokens), limit
        self.serial[row], self.round[row], self.hints[row] = next(self._serials), 0, hints

    def remove(self, row: int) -> None:
        self.serial[row] = 0
        del self.hints[row]

    def in_use(self) -> Ints:
        return np.fromiter(self.hints, np.int64, len(self.hints))

    def still_there(self, rows: Ints, serials: Ints) -> Bools:
        return np.asarray(self.serial[rows] == serials)

    def room(self, rows: Ints) -> Ints:
        """How many drafts could still be committed, beside the bonus token."""
        return np.asarray(self.limit[rows] - self.length[rows] - 1)

    def read(self, rows: Ints, starts: Ints, count: int) -> NDArray[np.int32]:
        """So many tokens of each row. Those past its length mean nothing."""
        firsts = rows * self.tokens.shape[1] + starts
        return self.tokens.take(firsts[:, None] + np.arange(count), mode="clip")

    def write_past_end(self, rows: Ints, tokens: NDArray[Any]) -> None:
        ends = rows * self.tokens.shape[1] + self.length[rows]
        self.tokens.put(ends[:, None] + np.arange(tokens.shape[1]), tokens)

    def append(self, rows: Ints, new: TokenRows) -> None:
        self.write_past_end(rows, new.tokens)
        self.length[rows] += new.counts
