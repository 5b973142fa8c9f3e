"""The branches that drafters have sent, until a round has been offered them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.messages import MAX_BRANCHES, MAX_DEPTH
from spectre.protocol.packing import Drafted
from spectre.speculation.arrays import NO_BRANCH, Bools, Branches, Ints
from spectre.speculation.policy.acceptance import NO_DRAFT
from spectre.speculation.proposers.remote.jobs import Asked
from spectre.speculation.requests import Requests

# A branch is the token that it follows, the guess at the bonus token, and then its drafts.
LONGEST = 2 + MAX_DEPTH


class Received(NamedTuple):
    """One reply's branches, with their scores."""

    asked: Asked
    rows: Ints
    serials: Ints
    starts: Ints
    tokens: NDArray[Any]
    scores: NDArray[Any]


class Replies:
    def __init__(self, requests: Requests) -> None:
        self._requests, rows = requests, requests.size.rows
        self._starts = np.zeros((rows, MAX_BRANCHES), np.int64)
        self._tokens = np.zeros((rows, MAX_BRANCHES, LONGEST), np.int32)
        self._chances = np.zeros((rows, MAX_BRANCHES, LONGEST), np.float32)
        self._width, self._length = np.zeros((2, rows), np.int64)
        # A reply is offered once, to the first round that its request has after this one.
        self._after = np.full(rows, -1)

    def waiting(self, rows: Ints) -> Bools:
        return np.asarray(self._after[rows] == self._requests.round[rows])

    def forget(self, rows: Ints | int) -> None:
        self._after[rows] = -1

    def store(
        self, asked: Asked, rows: Ints, places: Ints, sent: Ints, drafted: Drafted
    ) -> Received:
        """`places` says where in the ask each row was, and `sent` how many tokens it then had."""
        assert asked.tokens is not None and asked.committed is not None
        passed = drafted.passed[:, : asked.outcomes]
        own = np.s_[:, : asked.outcomes, : asked.length]
        count, width, length = drafted.tokens[own].shape
        tokens = np.empty((count, width, 1 + length), np.int32)
        follows = (asked.committed[places][:, None] + passed).clip(0, asked.tokens.shape[1] - 1)
        tokens[:, :, 0] = asked.tokens[places[:, None], follows]
        tokens[:, :, 1:] = drafted.tokens[own]
        scores = np.zeros(tokens.shape, np.int64)
        scores[:, :, 1:] = drafted.scores[own]
        scores[tokens < 0] = NO_DRAFT
        starts = np.where(passed < 0, NO_BRANCH, sent[:, None] - 1 + passed)
        self._starts[rows], self._chances[rows, :width] = NO_BRANCH, 0
        self._starts[rows, :width], self._tokens[rows, :width, : 1 + length] = starts, tokens
        calibration = asked.connection.estimates.calibration
        bands = calibration.band_of(sent)[:, None, None]
        self._chances[rows, :width, : 1 + length] = calibration.by_score[bands, scores]
        self._width[rows], self._length[rows] = width, 1 + length
        self._after[rows] = self._requests.round[rows]
        return Received(asked, rows, self._requests.serial[rows], starts, tokens, scores)

    def branches(self, rows: Ints, shape: tuple[int, int] | None = None) -> Branches:
        width, length = shape or (self._width[rows].max(), self._length[rows].max())
        own = rows, slice(width), slice(length)
        return Branches(self._starts[rows, :width], self._tokens[own], self._chances[own])
