"""The requests that are decoding, as arrays by lane.

A drafter waits for its next ask from the moment of a verdict. All that is needed then is here, so
that the host does not walk the requests until the ask has gone.
"""

import itertools
from typing import NamedTuple

import numpy as np

from spectre.engine.schedule.request import Request
from spectre.engine.step import Result
from spectre.speculation.arrays import Bools, Ints, Selection, TokenRows


class Verdict(NamedTuple):
    """What a step has committed, for the requests that are still there."""

    lanes: Ints
    drafted: Ints
    origins: Ints  # of the drafts
    committed: TokenRows
    finite: Bools
    urgent: Bools  # whether the request may have ended, or has a grammar to move on


class Lanes:
    def __init__(self, count: int, vocab_size: int) -> None:
        self.requests: dict[int, Request] = {}
        self.decoding = np.zeros(count, np.bool_)
        self.length = np.zeros(count, np.int64)  # by the verdicts that the host has seen
        self.longest = np.zeros(count, np.int64)  # that the step under way could make it
        self.reserved = np.zeros(count, np.int64)  # tokens that its pages hold
        self.limit = np.zeros(count, np.int64)
        self.constrained = np.zeros(count, np.bool_)
        self.serial = np.zeros(count, np.int64)  # changes with the lane's request
        self._has_grammar = np.zeros(count, np.bool_)
        self._serials = itertools.count(1)
        self._enders = np.zeros(vocab_size, np.int64)  # for each token, the requests that it ends

    def add(self, request: Request) -> None:
        lane, constraint = request.sequence.lane, request.constraint
        self.requests[lane] = request
        self.limit[lane], self.serial[lane] = request.limit, next(self._serials)
        self.constrained[lane] = constraint is not None and constraint.concerns_answer
        self._has_grammar[lane] = constraint is not None and constraint.follows_tokens
        self._count_ends(request, 1)

    def remove(self, lane: int) -> None:
        self._count_ends(self.requests.pop(lane), -1)
        self.decoding[lane] = self.serial[lane] = 0

    def _count_ends(self, request: Request, change: int) -> None:
        for token in request.ends:
            if 0 <= token < len(self._enders):
                self._enders[token] += change

    def begin_decoding(self, request: Request) -> None:
        """The step that is being built has the last of its prompt."""
        sequence = request.sequence
        self.decoding[sequence.lane] = True
        self.length[sequence.lane] = self.longest[sequence.lane] = len(sequence.tokens)
        self.reserved[sequence.lane] = sequence.room

    def ready(self) -> Ints:
        """Those that may still need a row after the step under way."""
        lanes = np.flatnonzero(self.decoding)
        longest, limit = self.longest[lanes], self.limit[lanes]
        if not (may_end := longest >= limit).any():
            return lanes
        # A step for requests that turn out to have ended would only hold up the next one.
        return lanes[:0] if may_end.all() else lanes[~may_end | (self.length[lanes] + 1 < limit)]

    def start(self, lanes: Ints, serials: Ints, selection: Selection) -> None:
        there = self.serial[lanes] == serials
        self.longest[lanes[there]] += selection.drafts.counts[there] + 1

    def commit(self, lanes: Ints, serials: Ints, selection: Selection, result: Result) -> Verdict:
        committed, finite = result.committed, result.finite
        if not (there := self.serial[lanes] == serials).all():
            # The others were aborted, preempted or finished while the step ran.
            lanes, selection = lanes[there], selection.take(there)
            committed, finite = committed.take(there), finite[there]
        self.length[lanes] = self.longest[lanes] = lengths = self.length[lanes] + committed.counts
        urgent = (lengths >= self.limit[lanes]) | self._has_grammar[lanes] | ~finite
        urgent |= self._enders.take(committed.tokens).any(axis=1)
        drafted, origins = selection.drafts.counts, selection.origins
        return Verdict(lanes, drafted, origins, committed, finite, urgent)
