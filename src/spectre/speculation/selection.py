"""How a round chooses its drafts, in numpy. `kernels/cuda/programs/rounds.py` is the GPU's."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.speculation import trees
from spectre.speculation.arrays import (
    MAX_DRAFTS,
    NO_ORIGIN,
    Branches,
    Floats,
    Ints,
    Lattice,
    Proposal,
    Selection,
    TokenRows,
)


class Candidates(NamedTuple):
    """One chain of drafts for each request."""

    origins: Ints
    tokens: NDArray[Any]  # [request, draft]
    chances: Floats  # of each draft, given those before it; 0 where there is none

    @property
    def expected(self) -> Floats:
        """How many of each one's drafts would be accepted, if all were verified."""
        return np.asarray(self.chances.cumprod(axis=1).sum(axis=1))


def follow(branches: Branches, texts: NDArray[np.int32], rows: Ints, lengths: Ints) -> Branches:
    """The drafts of each request's first valid branch. Its tokens are in that row of `texts`."""
    if branches.starts is None:
        return branches
    starts, tokens, chances = branches
    length, each = tokens.shape[2], np.arange(len(rows))
    places, used = np.arange(length), lengths[:, None] - starts
    positions = (starts[:, :, None] + places).clip(0, texts.shape[1] - 1)
    agrees = (texts[rows[:, None, None], positions] == tokens) | (places >= used[:, :, None])
    valid = agrees.all(axis=2) & (used > 0) & (used < length)
    branch = valid.argmax(axis=1)
    rest = used[each, branch][:, None] + places[:-1]
    present = (rest < length) & valid[each, branch][:, None]
    at = each[:, None], branch[:, None], rest * present
    return Branches(None, tokens[at][:, None], (chances[at] * present)[:, None])


def better_of(first: Candidates, second: Candidates) -> Candidates:
    """The chain with more expected tokens, or the first if they are level.

    As far as the two agree, a draft has the higher of their chances. So one proposer's sure start
    can be continued by the other's longer chain.
    """
    both = (first.tokens == second.tokens) & (first.chances > 0) & (second.chances > 0)
    shared = np.maximum(first.chances, second.chances) * both.cumprod(axis=1)
    first = first._replace(chances=np.maximum(first.chances, shared))
    second = second._replace(chances=np.maximum(second.chances, shared))
    wins = second.expected > first.expected
    return Candidates(
        np.where(wins, second.origins, first.origins),
        np.where(wins[:, None], second.tokens, first.tokens),
        np.where(wins[:, None], second.chances, first.chances),
    )


def likeliest(chances: Floats, prices: Floats) -> Ints:
    """How many drafts each request verifies: the batch's likeliest, while they beat their price.

    `chances[i, j]` is the chance that request i's draft j is accepted. It never rises
    along a row, so the likeliest drafts of the batch are the first few of each row.
    """
    flat = chances.ravel()
    order = (-flat).argsort(kind="stable")[: min(np.count_nonzero(flat), len(prices) - 1)]
    profits = np.append(0, flat[order].cumsum()) - prices[: len(order) + 1]
    count = len(order) - profits[::-1].argmax()  # of equal profits, the most drafts
    return np.bincount(order[:count] // chances.shape[1], minlength=len(chances))


def select(
    proposal: Proposal, texts: NDArray[np.int32], rows: Ints, lengths: Ints, vocab_size: int
) -> Selection:
    """`lengths` has the committed tokens of each of these rows of `texts`."""
    room, best = np.minimum(proposal.most, proposal.limits - lengths - 1), None
    depth = min(max((offer.deepest for offer in proposal.offers), default=0), MAX_DRAFTS)
    for places, origins, branches, *_ in proposal.offers:
        assert isinstance(branches, Branches)
        _, tokens, chances = follow(branches, texts, rows[places], lengths[places])
        shape, width = (len(rows), depth), min(tokens.shape[2], depth)
        own = Candidates(np.zeros(len(rows), np.int64), np.zeros(shape, np.int64), np.zeros(shape))
        own.origins[places], own.tokens[places, :width] = origins, tokens[:, 0, :width]
        own.chances[places, :width] = chances[:, 0, :width]
        # A negative id wraps round, and so fails the same comparison as one that is too large.
        usable = (own.tokens.view(np.uint64) < vocab_size) & (np.arange(depth) < room[:, None])
        own.chances[~usable] = 0
        best = own if best is None else better_of(best, own)
    if best is None or not depth:
        return Selection.nothing(len(rows))
    counts = likeliest(best.chances.cumprod(axis=1), proposal.prices)
    origins = np.where(best.chances[:, 0] > 0, best.origins, NO_ORIGIN)
    return Selection(TokenRows(counts, best.tokens), origins)


def select_trees(
    proposal: Proposal, texts: NDArray[np.int32], rows: Ints, lengths: Ints, vocab_size: int
) -> tuple[TokenRows, Ints, Ints]:
    """Each request's nodes, their ancestors, and the origin of its deepest."""
    sources: list[list[trees.Choices]] = [[] for _ in rows]
    for places, origins, found, *_ in proposal.offers:
        if isinstance(found, Lattice):
            for place, *own in zip(places, origins, *(a.tolist() for a in found), strict=True):
                sources[place].insert(0, trees.Choices(*own))
            continue
        assert isinstance(found, Branches)
        _, tokens, chances = follow(found, texts, rows[places], lengths[places])
        chains = tokens[:, 0].tolist(), chances[:, 0].tolist()
        for place, *own in zip(places, origins, *chains, strict=True):
            sources[place].append(trees.Choices.of_chain(*own))
    depths = np.minimum(proposal.limits - lengths - 1, proposal.tree_depth)
    each = zip(sources, proposal.most.tolist(), depths.tolist(), strict=True)
    grown = [trees.grow(*own, vocab_size) for own in each]
    tokens, chances, ancestors = trees.as_arrays(grown)
    deepest = np.bitwise_count(ancestors).argmax(axis=1)
    credit = [own[at].origin if own else NO_ORIGIN for own, at in zip(grown, deepest, strict=True)]
    return TokenRows(likeliest(chances, proposal.prices), tokens), ancestors, np.array(credit)
