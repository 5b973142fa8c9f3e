"""What a target learns about its drafters. Events are noted at once, and worked through later."""

from collections import deque
from collections.abc import Callable

import numpy as np

from spectre.protocol.messages import CPU, MAX_BRANCHES
from spectre.speculation.arrays import Ints
from spectre.speculation.proposers.proposer import Round
from spectre.speculation.proposers.remote.replies import Received
from spectre.speculation.requests import Requests


class Learning:
    def __init__(self, requests: Requests, calibrate: Callable[..., tuple[Ints, Ints]]) -> None:
        """`calibrate` is the proposer's."""
        self._requests, self._calibrate = requests, calibrate
        self._untimed: list[tuple[Received, float, float, bool]] = []
        self._unjudged: deque[tuple[Received, int]] = deque()
        self.unended: deque[Round] = deque()

    def note(
        self, received: Received, for_round: int, now: float, working: float, *, awaited: bool
    ) -> None:
        """`working` is how many seconds the drafter says that it took."""
        self._untimed.append((received, now - received.asked.at, working, awaited))
        self._unjudged.append((received, for_round))

    def catch_up(self, now: float) -> None:
        for (asked, *_, scores), took, claimed, awaited in self._untimed:
            own, working = asked.connection.estimates, min(claimed, took) or took
            # A reply that no round was waiting for may have lain unread.
            if awaited or took - working < own.round_trip.mean:
                own.round_trip.add_time(took - working)
            on_cpu = bool((welcome := asked.connection.welcome) and welcome.device == CPU)
            job = scores.shape[2] - 1, len(asked.rows), asked.outcomes
            own.did_job(working, *job, on_cpu, asked.context)
            stats = asked.connection.stats
            stats.replies += 1
            stats.reply_seconds += min(working + own.round_trip.mean, took)
            stats.lent_seconds += working
        self._untimed.clear()
        while self.unended and self.unended[0].ended <= now:
            ended = self.unended.popleft()
            while self._unjudged and self._unjudged[0][1] <= ended.number:
                self._judge(self._unjudged.popleft()[0], ended)

    def _judge(self, received: Received, ended: Round) -> None:
        """Finds which branch foresaw each verdict, and how many of its drafts were right."""
        requests, own = self._requests, received.asked.connection.estimates
        there = requests.still_there(received.rows, received.serials)
        rows, _, starts, tokens, scores = (array[there] for array in received[1:])
        known = 2 if received.asked.beside else 1  # tokens of a branch that are not drafts
        if not len(rows) or tokens.shape[2] <= known:
            return
        committed = requests.read(rows.repeat(starts.shape[1]), starts.ravel(), known)
        hits = (committed.reshape(*starts.shape, known) == tokens[:, :, :known]).all(axis=2)
        hits &= (starts >= 0) & (starts + known <= requests.length[rows, None])
        hit, branch = hits.any(axis=1), hits.argmax(axis=1)
        if received.asked.beside:
            own.branch_hits.count(starts.shape[1], np.where(hit, branch, MAX_BRANCHES))
        at = np.flatnonzero(hit), branch[hit]
        drafts = starts[at] + known, tokens[at][:, known:], scores[at][:, known:]
        judged, right = self._calibrate(own.calibration, ended.record, rows[hit], *drafts)
        stats = received.asked.connection.stats
        stats.judged += int(judged.sum())
        stats.accepted += int(right.sum())
