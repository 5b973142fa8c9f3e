"""The arrays in which an engine and the speculator describe a round to each other."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

KEY_SHIFT = 32
NO_KEY = -1
# Any token will do to fill a place, because a draft counts only if the target samples it too.
PADDING = 0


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


def key_of(length: Any, last_token: Any) -> Any:
    """A request's length and its last token as one number: of ints, arrays or tensors.

    A branch has the key that its request would have after the verdict that it guessed, so choosing
    a branch is one comparison.
    """
    return length << KEY_SHIFT | last_token


class BranchOffer(NamedTuple):
    """Drafts for a device that finds each request's branch itself, from the last verdict.

    A request verifies `counts` tokens of the branch that has its key. A place with no draft holds
    PADDING, and so does every place if no branch has that key.
    """

    counts: Ints
    keys: Ints  # [request, branch]
    tokens: Ints  # [request, branch, draft]

    @classmethod
    def empty(cls, rows: int) -> "BranchOffer":
        return cls.settled(np.full(rows, NO_KEY), TokenRows.empty(rows))

    @classmethod
    def settled(cls, keys: Ints, drafts: TokenRows) -> "BranchOffer":
        """For requests whose last verdict is known, so that each has one branch."""
        tokens = np.where(drafts.present, drafts.tokens, PADDING)[:, : drafts.counts.max(initial=0)]
        return cls(drafts.counts, keys[:, None], tokens[:, None])

    def choose(self, row: int, key: int, count: int) -> list[int]:
        """What the device finds for one request."""
        matches = np.flatnonzero(self.keys[row] == key)
        tokens = self.tokens[row, matches[0], :count].tolist() if len(matches) else []
        return tokens + [PADDING] * (count - len(tokens))


class StepTime(NamedTuple):
    """A step that has ended."""

    tokens: int
    prefill: int  # how many of those tokens were prompts
    seconds: float
    lead: float = 0.0  # the host's seconds from `launched` until the device began, if that is later


class PassedOver(NamedTuple):
    """Plain rounds that the speculator has not been told of."""

    rounds: int = 0
    seconds: float = 0.0  # of their steps
    ended: float = 0.0  # the time of the last one's verdict
