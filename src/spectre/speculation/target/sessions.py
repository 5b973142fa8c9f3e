"""Keeping the two sides' views of a request in step."""

from collections.abc import Sequence
from itertools import takewhile

from spectre.protocol.messages import Branch

NO_DRAFTS = Branch(0, [], [])


def first_difference(held: Sequence[int], wanted: Sequence[int], start: int = 0) -> int:
    """Where a drafter cuts its session back. The two are known to agree before `start`."""
    end = min(len(held), len(wanted))
    while start < end and held[start] == wanted[start]:
        start += 1
    return start


def matching_branch(
    branches: Sequence[Branch],
    start: int,
    committed: list[int],
    most: int,
    vocab_size: int,
    *,
    late: bool = False,
) -> Branch:
    """The branch that foresaw `committed`, cut to `most` drafts and at any id the target lacks.

    Of a `late` one, some drafts may have been committed already.
    """
    for branch in branches:
        if branch.assumed == committed:
            used = 0
        elif late and (branch.assumed + branch.drafts)[: len(committed)] == committed:
            used = len(committed) - len(branch.assumed)
        else:
            continue
        if branch.start == start and 0 <= used < len(drafts := branch.drafts):
            if not used and len(drafts) <= most and max(drafts) < vocab_size:
                return branch
            drafts = drafts[used : used + max(most, 0)]
            drafts = list(takewhile(lambda token: token < vocab_size, drafts))
            return Branch(start, committed, drafts, branch.confidences[used:])
    return NO_DRAFTS
