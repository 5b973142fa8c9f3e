"""Which results of a verification are worth drafting for, before its verdict is known."""

from collections.abc import Sequence
from typing import NamedTuple

CANDIDATES = 4  # tokens that a sampler reports for each position
UNLISTED = 0.02  # the chance of a draft that is not among them
NEGLIGIBLE = 0.004


class Outcome(NamedTuple):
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
    kept = [each for each in found[1:most] if each[0] > NEGLIGIBLE]
    return [Outcome(accepted, token) for _, accepted, token in found[:1] + kept]
