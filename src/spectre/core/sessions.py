"""Keeping the two sides' views of a request in step."""

from collections.abc import Sequence
from itertools import takewhile

from spectre.core.messages import Branch

NO_DRAFTS = Branch(0, [], [])


def first_difference(held: Sequence[int], wanted: Sequence[int], start: int = 0) -> int:
    """Where a drafter cuts its session back. The two are known to agree before `start`."""
    end = min(len(held), len(wanted))
    while start < end and held[start] == wanted[start]:
        start += 1
    return start


def matching_branch(
    branches: Sequence[Branch], start: int, committed: list[int], most: int, vocab_size: int
) -> Branch:
    """The branch that foresaw `committed`, cut to `most` drafts and at any id the target lacks."""
    for branch in branches:
        if branch.start == start and branch.assumed == committed and branch.drafts:
            drafts = branch.drafts
            if len(drafts) <= most and max(drafts) < vocab_size:
                return branch
            drafts = list(takewhile(lambda token: token < vocab_size, drafts[: max(most, 0)]))
            return Branch(start, committed, drafts, branch.confidences)
    return NO_DRAFTS
