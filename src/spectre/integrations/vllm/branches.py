"""The branches that a queued step carries from the scheduler to the workers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.integrations.adapter import Proposed
from spectre.speculation.arrays import Branches

# Fills a slot that has no draft. It is verified like one, so any token would do.
PADDING = 0


class BranchTable(NamedTuple):
    """It travels as the `spectre_branches` of the scheduler's output."""

    names: list[str]  # of the requests
    starts: NDArray[np.int64]  # [request, branch]
    tokens: NDArray[np.int32]  # [request, branch, token]

    @classmethod
    def of(cls, proposed: Proposed[str], vocab_size: int) -> "BranchTable":
        offer, names = proposed.proposal.offers[0], proposed.requests
        if not isinstance(offer.branches, Branches):  # only the head has drafts
            return cls([], np.zeros((0, 0), np.int64), np.zeros((0, 0, 0), np.int32))
        starts, tokens, _ = offer.branches
        if len(offer.places) < len(names):
            names = [names[place] for place in offer.places.tolist()]
        # A drafter may send any id, and one that the model lacks would crash the worker.
        return cls(names, starts, np.where((tokens >= 0) & (tokens < vocab_size), tokens, PADDING))

    def follow(self, name: str, text: Sequence[int], heads: list[int], slots: int) -> list[int]:
        """Exactly what the device puts in one request's slots, which a grammar's masks must match.

        They hold the head's drafts, until a branch is written over them. This reads vLLM's own copy
        of the text, so an answer does not depend on the speculator's.
        """
        drafts = [max(token, PADDING) for token in heads] + [PADDING] * slots
        if name not in self.names:
            return drafts[:slots]
        place = self.names.index(name)
        branches = zip(self.starts[place].tolist(), self.tokens[place].tolist(), strict=True)
        for start, tokens in branches:
            used = len(text) - start
            if start >= 0 and 0 < used < len(tokens) and text[start:] == tokens[:used]:
                drafts[: len(tokens) - used] = tokens[used:]
                break
        return drafts[:slots]
