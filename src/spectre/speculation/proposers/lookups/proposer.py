"""When a round searches for something to copy."""

import numpy as np

from spectre.speculation.arrays import Branches, Floats, Ints, Offer, TokenRows
from spectre.speculation.average import Average
from spectre.speculation.policy.budget import budget
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.lookups.search import Search
from spectre.speculation.proposers.lookups.texts import SPARE
from spectre.speculation.proposers.proposer import UNTIL_THE_VERDICT, Proposer, Round
from spectre.speculation.requests import Requests
from spectre.speculation.selection import likeliest

# A search takes about half a millisecond. While copying does not pay, one is made this often.
SEARCH_SECONDS = 0.015
# A larger batch takes longer to search, and one copy gains it less, so it is searched less often.
SMALL_BATCH = 8
# Rounds wait for verdicts as soon as a copy begins, and for a few searches after it has ended.
GAIN_MEMORY = 4


class Lookups(Proposer):
    """A copy has to follow the last verdict, so a round that has one cannot be queued."""

    def __init__(self, requests: Requests, planning: Planning, history_tokens: int) -> None:
        super().__init__(requests, planning)
        self.search = Search(requests.size.rows, history_tokens)
        self._gain = Average(GAIN_MEMORY)  # over a round that is queued, in tokens
        self._last_round = self._reviewed_round = 0
        self._review_at = 0.0
        self._searched = False  # since the texts were last indexed

    @property
    def _pays(self) -> bool:
        return self._gain.mean > 0

    def add(self, row: int) -> None:
        requests = self._requests
        tokens = requests.tokens[row, : requests.length[row]]
        self.search.add(row, tokens, int(requests.prompt[row]), requests.hints[row])
        if len(requests.hints) <= SMALL_BATCH or requests.hints[row].prediction:
            self._review_at = 0.0

    def remove(self, row: int, *, finished: bool) -> None:
        requests = self._requests
        if finished:
            tokens = requests.tokens[row, : requests.length[row]]
            self.search.remember(requests.hints[row].tenant, tokens, int(requests.prompt[row]))
        self.search.remove(row)

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | float | None:
        estimates = self._planning.estimates
        if not self._planning.plan.looks_up:
            return None
        if upcoming.launch_by is not None:
            return UNTIL_THE_VERDICT if self._pays and estimates.stepping.may_wait else None
        slow_steps = estimates.verification.mean >= SEARCH_SECONDS
        search_is_cheap = slow_steps or not estimates.stepping.overlaps
        return self._find(upcoming.rows) if self._pays or search_is_cheap else None

    def _find(self, rows: Ints) -> Offer | None:
        requests, search, self._searched = self._requests, self.search, True
        while (behind := requests.length[rows] - (held := search.lengths(rows))).any():
            counts = np.minimum(behind, SPARE)
            search.append(rows, TokenRows(counts, requests.read(rows, held, counts.max())))
        found = search.candidates(
            rows, np.minimum(requests.room(rows), self._planning.lookup_depth)
        )
        if found is None or not len(places := np.flatnonzero(found.chances[:, 0])):
            return None
        depth = int(np.count_nonzero(found.chances.any(axis=0)))
        tokens, chances = found.tokens[places, :depth], found.chances[places, :depth]
        branches = Branches(None, tokens[:, None], chances[:, None])
        return Offer(places, found.origins[places], branches, depth, chances.cumprod(axis=1))

    def started(self, current: Round, now: float) -> None:
        self._last_round = current.number

    def tick(self, now: float) -> None:
        if not self._planning.plan.looks_up:
            return
        due = now >= self._review_at and self._last_round > self._reviewed_round
        if due or self._searched:
            self.search.do_chores()
            self._searched = False
        overlaps = self._planning.estimates.stepping.overlaps
        if due and overlaps and len(rows := self._requests.in_use()):
            self._gain.add(self._gain_of(rows))
            interval = SEARCH_SECONDS * (1 if self._pays else max(len(rows) / SMALL_BATCH, 1))
            self._review_at, self._reviewed_round = now + interval, self._last_round

    def _gain_of(self, rows: Ints) -> float:
        """The tokens that a round would gain by waiting for the verdict and copying."""
        estimates, plan, batch = self._planning.estimates, self._planning.plan, len(rows)
        rate, tokens = max(plan.rate, batch / estimates.cost(batch)), 0.0
        if offer := self._find(rows):
            _, prices = budget([offer], self._requests.room(rows), 0, plan, estimates)
            counts = likeliest(offer.expected, prices)
            accepted = (offer.expected * TokenRows(counts, offer.expected).present).sum(axis=1)
            drafted_anyway = estimates.usual_accepted * bool(plan.sessions + plan.in_round_requests)
            seconds = estimates.cost(batch + int(counts.sum())) - estimates.cost(batch)
            tokens = max(np.maximum(accepted - drafted_anyway, 0).sum() - rate * seconds, 0.0)
        return tokens - rate * estimates.launch.mean
