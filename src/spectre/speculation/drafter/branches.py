"""A reply's branches as lists, for the code that works on one session at a time."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from spectre.protocol.packing import ABSENT, TOP_SCORE, UNKNOWN_SCORE, Array, Drafted, scores_of


class Branch(NamedTuple):
    passed: int  # how many pending drafts come before its tokens
    tokens: list[int]
    confidences: list[float]  # one for each token, or none


def to_arrays(sessions: Array, branches: Sequence[Sequence[Branch]]) -> Drafted:
    width = max(map(len, branches), default=0)
    length = max((len(branch.tokens) for own in branches for branch in own), default=0)
    passed = np.full((len(sessions), width), ABSENT, np.int8)
    tokens = np.full((len(sessions), width, length), ABSENT, np.int32)
    confidences = np.full(tokens.shape, np.nan)
    for row, own in enumerate(branches):
        for index, branch in enumerate(own):
            passed[row, index] = branch.passed
            tokens[row, index, : len(branch.tokens)] = branch.tokens
            confidences[row, index, : len(branch.confidences)] = branch.confidences
    scores = np.where(np.isnan(confidences), np.uint8(UNKNOWN_SCORE), scores_of(confidences))
    return Drafted(sessions, passed, tokens, scores)


def to_lists(drafted: Drafted) -> list[list[Branch]]:
    rows = zip(*(array.tolist() for array in drafted[1:]), strict=True)
    return [
        [_branch(*parts) for parts in zip(*row, strict=True) if parts[0] != ABSENT] for row in rows
    ]


def _branch(passed: int, padded: list[int], scores: list[int]) -> Branch:
    tokens = list(takewhile(lambda token: token != ABSENT, padded))
    scores = scores[: len(tokens)]
    return Branch(
        passed, tokens, [] if UNKNOWN_SCORE in scores else [s / TOP_SCORE for s in scores]
    )
