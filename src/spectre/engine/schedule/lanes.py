"""The requests that are decoding, as arrays by lane.

The device is idle between a verdict and the next launch. All that is needed then is here, so that
the host does not walk the requests until the next step is under way.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.engine.schedule.request import Request
from spectre.engine.sequence import Samples
from spectre.kernels.layout import NOT_FINITE, PAGE
from spectre.speculation.arrays import Bools, Ints, TokenRows

# The sampler reports the first for a draft that it matched, and never reports the second.
AGREED, NEVER = 1, 2


class Sampled(NamedTuple):
    """The rows of a step that sample for the server's own requests, in the step's order."""

    lanes: Ints
    serials: Ints
    starts: Ints
    drafted: Ints
    origins: Ints  # of the drafts
    places: Ints  # [row, sample]: where its samples are in the step's result
    passing: Ints  # [row, sample]: the report that accepts the draft there; none matches past them
    harmless: Ints  # how many drafts it can accept with no need to look at the request

    def take(self, rows: Bools) -> "Sampled":
        return Sampled(*(column[rows] for column in self))


class Acceptance(NamedTuple):
    """What a step's samples commit, for the rows that still apply."""

    rows: Sampled
    committed: TokenRows
    reports: NDArray[np.int32]  # [row, sample], as the sampler gave them
    urgent: Bools  # whether the request may have ended, or has a grammar to move on


class Lanes:
    def __init__(self, count: int, vocab_size: int) -> None:
        self.requests: dict[int, Request] = {}
        self.decoding = np.zeros(count, np.bool_)
        self.slot = np.zeros(count, np.int64)  # in the speculator's table
        self.position = np.zeros(count, np.int64)  # of the token that its next row begins with
        self.reserved = np.zeros(count, np.int64)  # tokens that its pages hold
        self.limit = np.zeros(count, np.int64)
        self.constrained = np.zeros(count, np.bool_)
        self.has_grammar = np.zeros(count, np.bool_)
        self._under_way = np.zeros(count, np.int64)  # steps that will give it tokens
        self._serial = np.zeros(count, np.int64)  # changes with the lane's request
        self._serials = itertools.count(1)
        self._enders = np.zeros(vocab_size, np.int64)  # for each token, the requests that it ends

    def add(self, request: Request, slot: int) -> None:
        lane, constraint = request.sequence.lane, request.constraint
        self.requests[lane] = request
        self.slot[lane], self.limit[lane], self._serial[lane] = (
            slot,
            request.limit,
            next(self._serials),
        )
        self.constrained[lane] = constraint is not None
        self.has_grammar[lane] = constraint is not None and constraint.follows_tokens
        self._count_ends(request, 1)

    def remove(self, lane: int) -> None:
        self._count_ends(self.requests.pop(lane), -1)
        self.decoding[lane] = self._serial[lane] = self._under_way[lane] = 0

    def _count_ends(self, request: Request, change: int) -> None:
        for token in request.ends:
            if 0 <= token < len(self._enders):
                self._enders[token] += change

    def begin_decoding(self, request: Request) -> None:
        """The step that is being built has the last of its prompt."""
        sequence = request.sequence
        self.decoding[sequence.lane] = True
        self.position[sequence.lane] = len(sequence.tokens) - 1
        self.reserved[sequence.lane] = len(sequence.pages) * PAGE

    def ready(self, *, queued: bool) -> Ints:
        """Those that can have a row now, in a step that may be `queued` behind another."""
        if not queued:
            return self.decoding.nonzero()[0]
        gets_last_token = (self.position + 1 >= self.limit) & (self._under_way > 0)
        return np.flatnonzero(self.decoding & ~gets_last_token)

    def launch(self, lanes: Ints, starts: Ints, drafted: Ints, origins: Ints) -> Sampled:
        """Counts these rows as under way, and works out all of their verdict that it can."""
        self.position[lanes] = lengths = self.position[lanes] + 1
        self._under_way[lanes] += 1
        samples, counts = np.arange(drafted.max(initial=0) + 1), drafted[:, None]
        firsts = (drafted + 1).cumsum() - drafted - 1
        places = firsts[:, None] + np.minimum(samples, counts)
        passing = np.where(samples < counts, AGREED, NEVER)
        harmless = np.where(self.has_grammar[lanes], -1, self.limit[lanes] - lengths - 2)
        return Sampled(
            lanes, self._serial[lanes], starts, drafted, origins, places, passing, harmless
        )

    def judge(self, rows: Sampled, samples: Samples) -> Acceptance:
        """A row commits its samples up to the first that differs from the draft in its place."""
        if np.count_nonzero(gone := self._serial[rows.lanes] != rows.serials):
            rows = rows.take(~gone)  # those were aborted, preempted or finished while the step ran
        reports, tokens = samples.result[0].take(rows.places), samples.result[1].take(rows.places)
        accepted = (reports != rows.passing).argmax(axis=1)
        urgent = accepted > rows.harmless
        urgent[(self._enders.take(tokens) | (reports == NOT_FINITE)).nonzero()[0]] = True
        return Acceptance(rows, TokenRows(accepted + 1, tokens), reports, urgent)

    def advance(self, judged: Acceptance) -> None:
        """Rolling back takes no work: the KV of rejected drafts lies past the new position."""
        self.position[judged.rows.lanes] += judged.committed.counts - 1
        self._under_way[judged.rows.lanes] -= 1
