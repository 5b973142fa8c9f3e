"""Keeping the two sides' views of a request in step."""

from collections.abc import Sequence

from spectre.core.messages import Branch


def first_difference(held: Sequence[int], wanted: Sequence[int], start: int = 0) -> int:
    """Where a drafter cuts its session back. The two are known to agree before `start`."""
    end = min(len(held), len(wanted))
    while start < end and held[start] == wanted[start]:
        start += 1
    return start


def matching_drafts(
    branches: Sequence[Branch], start: int, committed: list[int], vocab_size: int
) -> list[int]:
    """The drafts of the branch that foresaw `committed`, up to any id the target lacks."""
    for branch in branches:
        if branch.start == start and branch.assumed == committed:
            for index, token in enumerate(branch.drafts):
                if token >= vocab_size:
                    return branch.drafts[:index]
            return branch.drafts
    return []
