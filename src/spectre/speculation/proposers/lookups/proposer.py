"""When a round searches for something to copy."""

from typing import cast

import numpy as np

from spectre.speculation.arrays import LONGEST_BRANCH, Branches, Floats, Ints, Offer, TokenRows
from spectre.speculation.average import Average
from spectre.speculation.policy.budget import budget
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.lookups.search import Search
from spectre.speculation.proposers.lookups.texts import SPARE
from spectre.speculation.proposers.proposer import UNTIL_THE_VERDICT, Proposer, Round
from spectre.speculation.requests import Requests
from spectre.speculation.selection import Candidates, likeliest

# A search takes the host about this many seconds. While copying does not pay, one is made only
# after each interval.
SEARCH_SECONDS, SEARCH_INTERVAL = 0.0005, 0.015
# A larger batch takes longer to search, and one copy gains it less, so it is searched less often.
SMALL_BATCH = 8
# Rounds copy as soon as a copy begins, and go on searching for a few rounds after it has ended.
GAIN_MEMORY = 4


class Lookups(Proposer):
    """A round that is held back until the last verdict finds every copy as soon as it begins.

    A queued round leaves the device no idle time, but can only go on with a copy that had begun
    before that verdict. Rounds take the way that has lately gained more.
    """

    def __init__(self, requests: Requests, planning: Planning, history_tokens: int) -> None:
        super().__init__(requests, planning)
        self.search = Search(requests.size.rows, history_tokens)
        # Both are in tokens a second, over rounds that are queued and have no copies.
        self._gain_if_held, self._gain_if_queued = Average(GAIN_MEMORY), Average(GAIN_MEMORY)
        self._current, self._reviewed_round = Round(0), 0
        self._review_at = 0.0
        self._searched = False  # since the texts were last indexed

    @property
    def _pays(self) -> bool:
        return max(self._gain_if_held.mean, self._gain_if_queued.mean) > 0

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
            held, queued = self._gain_if_held.mean, self._gain_if_queued.mean
            if estimates.stepping.may_wait and held > max(queued, 0):
                return UNTIL_THE_VERDICT
            return self._find_ahead(upcoming.rows) if queued > 0 else None
        slow_steps = estimates.verification.mean >= SEARCH_INTERVAL
        search_is_cheap = slow_steps or not estimates.stepping.overlaps
        return self._find(upcoming.rows) if self._pays or search_is_cheap else None

    def _candidates(self, rows: Ints, depth: int) -> Candidates | None:
        requests, search, self._searched = self._requests, self.search, True
        while (behind := requests.length[rows] - (held := search.lengths(rows))).any():
            counts = np.minimum(behind, SPARE)
            search.append(rows, TokenRows(counts, requests.read(rows, held, counts.max())))
        return search.candidates(rows, np.minimum(requests.room(rows), depth))

    def _find(self, rows: Ints) -> Offer | None:
        found = self._candidates(rows, self._planning.lookup_depth)
        if found is None or not len(places := np.flatnonzero(found.chances[:, 0])):
            return None
        depth = int(np.count_nonzero(found.chances.any(axis=0)))
        tokens, chances = found.tokens[places, :depth], found.chances[places, :depth]
        branches = Branches(None, tokens[:, None], chances[:, None])
        return Offer(places, found.origins[places], branches, depth, chances.cumprod(axis=1))

    def _find_ahead(self, rows: Ints) -> Offer | None:
        """Each copy as a branch, for the one verdict that would agree with it.

        That verdict accepts the drafts under way as far as they equal the copy, and its bonus token
        is the copy's next. The offer's `expected` includes the chance of that.
        """
        requests, deepest = self._requests, self._planning.lookup_depth
        depth = min(deepest, LONGEST_BRANCH - 2)
        if (found := self._candidates(rows, deepest + 1 + depth)) is None:
            return None
        pending, lengths = self._pending(rows), requests.length[rows]
        same = pending.tokens == found.tokens[:, : pending.tokens.shape[1]]
        agreed = (same & pending.present).cumprod(axis=1).sum(axis=1)[:, None]
        # Column 0 is the last committed token, so that a branch has two tokens before its drafts.
        tokens = np.column_stack([requests.read(rows, lengths - 1, 1), found.tokens])
        chances = np.column_stack([np.ones(len(rows)), found.chances])
        columns = agreed + np.arange(2 + depth)
        expected = np.take_along_axis(chances.cumprod(axis=1), columns[:, 2:], axis=1)
        if not len(places := np.flatnonzero(expected[:, 0])):
            return None
        depth = int(np.count_nonzero(expected.any(axis=0)))
        own = places[:, None, None], columns[places, None, : 2 + depth]
        branches = Branches((lengths[:, None] - 1 + agreed)[places], tokens[own], chances[own])
        return Offer(places, found.origins[places], branches, depth, expected[places, :depth])

    def _pending(self, rows: Ints) -> TokenRows:
        """The drafts that are being verified for these rows."""
        current, depth = self._current, self._planning.lookup_depth
        drafts = current.selection.drafts
        counts = np.zeros(self._requests.size.rows, np.int64)
        tokens = np.zeros((len(counts), min(drafts.tokens.shape[1], depth)), np.int64)
        counts[current.rows], tokens[current.rows] = drafts.counts, drafts.tokens[:, :depth]
        # A row whose length has changed has had its verdict, or has been taken by another request.
        counts[current.rows] *= self._requests.length[current.rows] == current.lengths
        return TokenRows(counts, tokens).take(rows)

    def started(self, current: Round, now: float) -> None:
        self._current = current

    def tick(self, now: float) -> None:
        if not self._planning.plan.looks_up:
            return
        due = now >= self._review_at and self._current.number > self._reviewed_round
        if due or self._searched:
            self.search.do_chores()
            self._searched = False
        estimates = self._planning.estimates
        if due and estimates.stepping.overlaps and len(rows := self._requests.in_use()):
            held = self._find(rows)
            self._gain_if_held.add(self._gain_of(held, rows, estimates.launch.mean))
            if estimates.stepping.queues_copies:
                queued = held and self._find_ahead(rows)
                self._gain_if_queued.add(self._gain_of(queued, rows, SEARCH_SECONDS))
            interval = SEARCH_INTERVAL * (1 if self._pays else max(len(rows) / SMALL_BATCH, 1))
            self._review_at, self._reviewed_round = now + interval, self._current.number

    def _gain_of(self, offer: Offer | None, rows: Ints, delay: float) -> float:
        """The tokens a second that such offers would add, if each took `delay` seconds to get."""
        estimates, plan, batch = self._planning.estimates, self._planning.plan, len(rows)
        rate, tokens, seconds = max(plan.rate, batch / estimates.cost(batch)), 0.0, 0.0
        if offer:
            _, prices = budget([offer], self._requests.room(rows), 0, plan, estimates)
            counts = likeliest(offer.expected, prices)
            accepted = (offer.expected * TokenRows(counts, offer.expected).present).sum(axis=1)
            drafted_anyway = estimates.usual_accepted * bool(plan.sessions + plan.in_round_requests)
            starts, _, chances = cast(Branches, offer.branches)
            if starts is not None:  # a branch takes a model's place only if it turns out valid
                drafted_anyway *= offer.expected[:, 0] / chances[:, 0, 2]
            seconds = estimates.cost(batch + int(counts.sum())) - estimates.cost(batch)
            tokens = max(np.maximum(accepted - drafted_anyway, 0).sum() - rate * seconds, 0.0)
        return (tokens - rate * delay) / (estimates.cost(batch) + seconds + delay)
