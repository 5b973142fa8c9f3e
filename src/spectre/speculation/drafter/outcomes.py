"""Which results of a verification are worth drafting for, before its verdict is known."""

from collections.abc import Sequence
from typing import NamedTuple

CANDIDATES = 4  # tokens that a sampler reports for each position
UNLISTED = 0.02  # the chance of a draft that is not among them
NEGLIGIBLE = 0.004


class Outcome(NamedTuple):
    chance: float
    accepted: int
    token: int  # the correction or the bonus


def likeliest(
    pending: Sequence[int],
    candidates: Sequence[Sequence[int]],
    shares: Sequence[Sequence[float]],
    most: int,
) -> list[Outcome]:
    """`candidates` are the drafter's own choices in place of each pending draft, and after them."""
    found, reached = [], 1.0
    for accepted, draft in enumerate([*pending, -1]):
        passes = UNLISTED
        for token, share in zip(candidates[accepted], shares[accepted], strict=True):
            if token != draft:
                found.append((reached * share, accepted, token))
            elif share > passes:
                passes = share * (1.35 - 0.35 * share)  # a small model is too modest
        reached *= passes
    found.sort(reverse=True)
    kept = found[:1] + [each for each in found[1:most] if each[0] > NEGLIGIBLE]
    return list(map(Outcome._make, kept))


def share_out(wanted: list[list[Outcome]], room: int) -> list[list[Outcome]]:
    """Each session keeps its likeliest outcome. The rest of `room` goes to the likeliest of all."""
    others = sorted((each.chance for own in wanted for each in own[1:]), reverse=True)
    if (spare := max(room - len(wanted), 0)) >= len(others):
        return wanted
    return [own[:1] + [each for each in own[1:] if each.chance > others[spare]] for own in wanted]
