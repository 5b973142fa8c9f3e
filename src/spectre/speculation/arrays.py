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

MAX_DRAFTS = 32  # in a chain, or on one path of a tree
LONGEST_BRANCH = 1 + MAX_DRAFTS  # in tokens. A device compares all but its last with the text
MAX_NODES = 63  # in a tree, so that each has a bit in a signed word
MAX_CHAINS = 3  # proposers that give a tree one chain each. One more may give it a lattice
NO_STATE = -1  # in a lattice, where a candidate has nothing after it
NO_ROWS: Ints = np.zeros(0, np.int64)
NO_BRANCH = -(1 << 20)  # as a branch's start, it lies too far back to be valid
NO_ORIGIN = -1  # of a request that had no candidate


class Origin(IntEnum):
    """The kinds of proposer. Metrics give them in lower case."""

    DRAFTER = 0
    LOOKUP = 1
    PREDICTION = 2
    HISTORY = 3
    HEAD = 4


def from_a_model(origins: NDArray[Any]) -> Bools:
    """The other origins copy their drafts."""
    return np.asarray((origins == Origin.DRAFTER) | (origins == Origin.HEAD))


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


class Lattice(NamedTuple):
    """Candidates with runners-up, for a tree. Each array is [request, state, candidate].

    State 0 has the candidates that follow the last verdict, and each leads to the state that has
    its own. Those of a head that drafts a whole block at once all lead to the same state.
    """

    tokens: Any
    chances: Any  # of each token, given its path; 0 for one that is absent
    leads_to: Any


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
    # A function drafts on the device, after the last verdict. It takes the most that are needed.
    branches: Branches | Lattice | Callable[[int], Branches | Lattice | None]
    deepest: int  # the most drafts that a request can get from it
    # [request, draft]: the chance that each is accepted, the likeliest first, as far as the host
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
    tree_depth: int = 0  # the most drafts on a path. With 0, each request verifies a chain

    @classmethod
    def nothing(cls, rows: int) -> "Proposal":
        none = np.zeros(rows, np.int64)
        return cls([], none, none, np.zeros(1))

    @property
    def drafts(self) -> int:
        """The most that the round verifies."""
        return len(self.prices) - 1

    @property
    def has_trees(self) -> bool:
        return bool(self.tree_depth and self.offers)

    @property
    def awaited(self) -> Awaited | None:
        return next((offer.awaited for offer in self.offers if offer.awaited), None)

    def drafted(self, lengths: Ints) -> "Proposal":
        """Runs the proposers that are on the device. Requests have at least these lengths."""
        needed, offers = np.minimum(self.most, self.limits - lengths - 1), []
        for offer in self.offers:
            if not callable(source := offer.branches):
                offers.append(offer)
            elif found := source(int(needed[offer.places].max())):
                offers.append(offer._replace(branches=found))
        return self._replace(offers=offers)

    def completed_by(self, branches: Branches) -> "Proposal":
        filled = [o._replace(branches=branches) if o.awaited else o for o in self.offers]
        return self._replace(offers=filled)


class Selection(NamedTuple):
    """The drafts that a round verifies."""

    drafts: TokenRows  # of a tree, its longest path
    origins: NDArray[Any]
    others: NDArray[Any] | None = None  # how many more nodes each tree has

    @classmethod
    def nothing(cls, rows: int) -> "Selection":
        return cls(TokenRows.empty(rows), np.full(rows, NO_ORIGIN))

    @classmethod
    def of_trees(cls, nodes: TokenRows, ancestors: Ints, origins: NDArray[Any]) -> "Selection":
        ancestors = np.where(nodes.present, ancestors, 0)
        longest = ancestors[np.arange(len(origins)), np.bitwise_count(ancestors).argmax(axis=1)]
        on_path = longest[:, None] >> np.arange(ancestors.shape[1]) & 1
        depths = on_path.sum(axis=1)
        order = (-on_path).argsort(axis=1, kind="stable")[:, : depths.max()]
        path = TokenRows(depths, np.take_along_axis(nodes.tokens, order, axis=1))
        return cls(path, origins, nodes.counts - depths)

    @property
    def verified(self) -> NDArray[Any]:
        """How many drafts each request has in all."""
        return self.drafts.counts if self.others is None else self.drafts.counts + self.others

    def padded(self, rows: int) -> "Selection":
        """With more requests at its end, which have no drafts. Trees never share a step so."""
        if rows == len(self.origins):
            return self
        (counts, _), origins, _ = Selection.nothing(rows)
        tokens = np.zeros((rows, self.drafts.tokens.shape[1]), np.int64)
        own = slice(len(self.origins))
        counts[own], tokens[own], origins[own] = *self.drafts, self.origins
        return Selection(TokenRows(counts, tokens), origins)

    def take(self, rows: Ints | Bools) -> "Selection":
        others = None if self.others is None else self.others[rows]
        return Selection(self.drafts.take(rows), self.origins[rows], others)
