"""The branches that a queued step carries from the scheduler to the workers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.integrations.adapter import Proposed
from spectre.protocol.messages import MAX_BRANCHES
from spectre.speculation.arrays import NO_BRANCH, Branches

# Fills a slot that has no draft. It is verified like one, so any token would do.
PADDING = 0


class BranchTable(NamedTuple):
    """It travels as the `spectre_branches` of the scheduler's output."""

    names: list[str]  # of the requests
    starts: NDArray[np.int64]  # [request, branch]
    tokens: NDArray[np.int32]  # [request, branch, token]

    @classmethod
    def of(cls, proposed: Proposed[str], vocab_size: int) -> "BranchTable":
        """A request's branches from all offers stand side by side, in the order of the offers."""
        offers = proposed.proposal.offers
        found = [(o.places, o.branches) for o in offers if isinstance(o.branches, Branches)]
        shapes = np.array([(0, 0), *(branches.tokens.shape[1:] for _, branches in found)])
        ends = shapes[:, 0].cumsum().tolist()
        starts = np.full((len(proposed.requests), ends[-1]), NO_BRANCH)
        tokens = np.full((*starts.shape, shapes[:, 1].max()), PADDING, np.int32)
        for (places, branches), (first, end) in zip(found, pairwise(ends), strict=True):
            starts[places, first:end] = branches.starts
            tokens[places, first:end, : branches.tokens.shape[2]] = branches.tokens
        # A drafter may send any id, and one that the model lacks would crash the worker.
        tokens[(tokens < 0) | (tokens >= vocab_size)] = PADDING
        present = np.flatnonzero((starts >= 0).any(axis=1))
        kept = present, slice(MAX_BRANCHES)  # as many as the device reads
        return cls(
            [proposed.requests[place] for place in present.tolist()], starts[kept], tokens[kept]
        )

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
