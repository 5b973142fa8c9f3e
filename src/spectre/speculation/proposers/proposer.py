"""The seam between a round and whatever drafts for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spectre.speculation import journal
from spectre.speculation.arrays import NO_ROWS, Bools, Floats, Ints, Offer, Selection
from spectre.speculation.policy.acceptance import judge
from spectre.speculation.policy.by_context import ByContext
from spectre.speculation.policy.plan import Source
from spectre.speculation.policy.planning import Planning
from spectre.speculation.requests import Requests

# What a proposer returns to hold the next round back until the one under way has its verdict.
UNTIL_THE_VERDICT = math.inf


@dataclass(slots=True, eq=False)
class Round:
    """One verification, from its proposal to its verdict. Times are on the engine's clock."""

    number: int
    record: journal.Round = field(default_factory=journal.Round)
    rows: Ints = field(default_factory=NO_ROWS.copy)
    # While it is being proposed for: when the round before it should be followed by a launch, or
    # None if these rows have had all their verdicts.
    launch_by: float | None = None
    trees: bool = False  # whether it may verify trees
    proposed_at: float = math.inf  # for the first time
    speculates: bool = False  # whether a proposer has made it an offer, or held it back
    host_proposing_seconds: float = 0.0  # of its launch, spent beside a proposer on the device
    # Once it has started:
    serials: Ints = field(default_factory=NO_ROWS.copy)
    lengths: Ints = field(default_factory=NO_ROWS.copy)
    selection: Selection = field(default_factory=lambda: Selection.nothing(0))
    expected_seconds: float = 0.0
    due: float = math.inf
    # Once it has its verdict:
    ended: float = math.inf
    proposing_seconds: float = 0.0  # that the device spent before it verified


class Proposer(ABC):
    """Gives candidates for the rows of a round. Only the function in an offer may block."""

    def __init__(self, requests: Requests, planning: Planning) -> None:
        self._requests, self._planning = requests, planning

    @abstractmethod
    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | float | None:
        """Its candidates, or a time until which the round should wait for them.

        `covered` has the drafts that each row can expect to have accepted from earlier proposers.
        It is asked again after a wait, and whenever the engine has not launched the round.
        """

    def started(self, current: Round, now: float) -> None:  # noqa: B027
        """The device has selected a round's drafts. Only what cannot wait belongs here."""

    @abstractmethod
    def tick(self, now: float) -> None:
        """The device is busy, so there is time to learn. It follows every start and verdict."""

    def add(self, row: int) -> None:  # noqa: B027
        """A request has taken the row."""

    def remove(self, row: int, *, finished: bool) -> None:  # noqa: B027
        """The request is about to leave the row."""

    def sources(self) -> Sequence[Source]:
        """What the policy should plan for. Drafts that cost nothing need no plan."""
        return ()

    def _uncovered(self, covered: Floats) -> Bools:
        """Which rows could expect more of a model's drafts than they have been offered."""
        return covered < self._planning.estimates.usual_accepted

    def _worth_a_prefill(self, rows: Ints, tokens: Ints) -> Bools:
        """Whether enough of each answer is to come, to pay for a model reading so many tokens."""
        requests, answers = self._requests, self._planning.estimates.answer_tokens
        to_come = room = requests.room(rows)
        if answers.samples:
            # An answer that is already longer than most is expected to go on as long again.
            so_far = requests.length[rows] - requests.prompt[rows]
            to_come = np.minimum(room, np.maximum(answers.mean, so_far))
        return (room > 0) & (to_come >= self._planning.plan.least_to_come * tokens)

    def _calibrate(
        self,
        calibration: ByContext,
        record: journal.Round,
        rows: Ints,
        starts: Ints,
        tokens: NDArray[Any],
        scores: NDArray[Any],
    ) -> tuple[Ints, Ints]:
        """Judges drafts by the tokens that were committed in their places, verified or not.

        Returns how many of each row's were judged, and how many of those were right.
        """
        requests = self._requests
        committed = requests.read(rows, starts, tokens.shape[1])
        judged, right = judge(tokens, scores, committed, requests.length[rows] - starts)
        if (met := judged > 0).any():
            calibration.count(starts[met], scores[met], judged[met], right[met])
            record.note_drafts(requests.serial[rows[met]], scores[met], judged[met], right[met])
        return judged, right
