"""The arrays in which proposers, the speculator and a device describe a round to each other."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

MAX_DRAFTS = 32  # that one request verifies in a round
NO_ROWS: Ints = np.zeros(0, np.int64)
NO_BRANCH = -(1 << 20)  # as a branch's start, it lies too far back to be valid
NO_ORIGIN = -1  # of a request that had no candidate


class Origin(IntEnum):
    """The kinds of proposer. Metrics give them in lower case."""

    DRAFTER = 0
    LOOKUP = 1
    PREDICTION = 2
    HISTORY = 3


class TokenRows(NamedTuple):
    """A few tokens for each request: its drafts, or what a verdict commits.

    Row `i` holds `tokens[i, : counts[i]]`. What follows in that row means nothing.
    """

    counts: NDArray[Any]
    tokens: NDArray[Any]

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
        return np.asarray(np.arange(self.tokens.shape[1]) < self.counts[:, None])

    def lists(self) -> list[list[int]]:
        pairs = zip(self.tokens.tolist(), self.counts.tolist(), strict=True)
        return [row[:count] for row, count in pairs]

    def take(self, rows: Ints | Bools) -> "TokenRows":
        return TokenRows(self.counts[rows], self.tokens[rows])


class Branches(NamedTuple):
    """Candidates for some requests. A branch is a position, and the tokens expected from there on.

    It is valid once its first token is committed, and for as long as the committed tokens agree
    with it. The rest of it are then drafts. Of a request's valid branches, the first counts.

    A proposer that has seen the last verdict gives one branch with no `starts`, which is all
    drafts. One that runs on the device gives tensors in place of arrays.
    """

    starts: Any  # [request, branch], or None
    tokens: Any  # [request, branch, token]
    chances: Any  # of each token, given those before it; 0 where the branch has ended


class Awaited(NamedTuple):
    """Branches that are still on their way. A round can be queued without them, and its device
    then waits for them at a mailbox.
    """

    take: Callable[[float], Branches | None]  # given the time: None until they are due
    seconds: float  # past the last verdict, after which the device need wait no more


class Offer(NamedTuple):
    """What one proposer has for a round."""

    places: Ints  # the requests that it has candidates for, as indices into the round's rows
    origins: Ints
    # A function is called by the device, after the last verdict, with each request's most drafts.
    branches: Branches | Callable[[Ints], Branches | None]
    deepest: int  # the most drafts that a request can get from it
    # [request, draft]: the chance that the drafts up to there are all accepted, as far as the host
    # can tell now, if the request has a valid branch.
    expected: Floats
    valid_share: float = 1.0  # of the requests, that are expected to have one
    awaited: Awaited | None = None  # if so, `branches` are blanks of the same shape


class Proposal(NamedTuple):
    """The candidates for a round, and how many of them the device may select."""

    offers: list[Offer]
    most: Ints  # drafts for each request
    limits: Ints  # the length at which each request ends
    # Item n is what verifying n drafts costs, in tokens. Where the step's size is fixed before the
    # drafts are known, all are 0, and the length alone counts.
    prices: Floats

    @classmethod
    def nothing(cls, rows: int) -> "Proposal":
        none = np.zeros(rows, np.int64)
        return cls([], none, none, np.zeros(1))

    @property
    def drafts(self) -> int:
        """The most that the round verifies."""
        return len(self.prices) - 1

    @property
    def awaited(self) -> Awaited | None:
        return next((offer.awaited for offer in self.offers if offer.awaited), None)

    def completed_by(self, branches: Branches) -> "Proposal":
        filled = [o._replace(branches=branches) if o.awaited else o for o in self.offers]
        return self._replace(offers=filled)


class Selection(NamedTuple):
    """The drafts that a round verifies."""

    drafts: TokenRows
    origins: NDArray[Any]

    @classmethod
    def nothing(cls, rows: int) -> "Selection":
        return cls(TokenRows.empty(rows), np.full(rows, NO_ORIGIN))

    def padded(self, rows: int) -> "Selection":
        """With more requests at its end, which have no drafts."""
        if rows == len(self.origins):
            return self
        (counts, _), origins = Selection.nothing(rows)
        tokens = np.zeros((rows, self.drafts.tokens.shape[1]), np.int64)
        own = slice(len(self.origins))
        counts[own], tokens[own], origins[own] = *self.drafts, self.origins
        return Selection(TokenRows(counts, tokens), origins)

    def take(self, rows: Ints | Bools) -> "Selection":
        return Selection(self.drafts.take(rows), self.origins[rows])
