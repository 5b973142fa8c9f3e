"""The part of a round that lookups play: when they spare a drafter, and when they stop a queue."""

import math

import numpy as np

from spectre.speculation.arrays import Bools, Ints, TokenRows
from spectre.speculation.policy.average import Average
from spectre.speculation.policy.budget import (
    drafts_for_best_rate,
    drafts_to_verify,
    expected_tokens,
    step_seconds,
)
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.mixing import Candidates, Origin
from spectre.speculation.policy.plan import Plan
from spectre.speculation.sources.lookups import LOOKUP_DEPTH, Lookups
from spectre.speculation.target.slots import SlotTable

# The drafts a round that a drafter is credited with until it has been counted, and at least.
UNCOUNTED_DRAFTS, LEAST_DRAFTS = 2.0, 1.0
# A search takes about half a millisecond. While rounds do not search, one is made beside a step,
# after at least so many rounds and seconds.
REVIEW_ROUNDS, REVIEW_SECONDS = 4, 0.05
# Steps stop queueing as soon as a copy begins, and go on for a few reviews after it has ended.
GAIN_MEMORY = 4
# A smaller gain, in tokens for each request and round, is lost in the host's own work.
LEAST_GAIN = 0.02


def select_mixed(
    best: Candidates, plan: Plan, estimates: Estimates, prefill: int, *, repaired: bool
) -> TokenRows:
    """Which drafts to verify, in a round for which lookups have found some."""
    cost, chances = estimates.cost, best.chances.cumprod(axis=1)
    if repaired or np.all(best.origins == Origin.DRAFTER):
        # The drafter's time is part of such a round, and only the plan's rate allows for that.
        priced = plan._replace(rate=plan.rate or len(chances) / cost(len(chances)))
        return TokenRows(drafts_to_verify(chances, priced, cost, prefill), best.tokens)
    gap = estimates.drafted_gap.mean
    return TokenRows(drafts_for_best_rate(chances, plan, cost, prefill, gap), best.tokens)


class Copying:
    def __init__(self, lookups: Lookups, table: SlotTable, estimates: Estimates) -> None:
        self._lookups, self._table, self._estimates = lookups, table, estimates
        self._gain = Average(GAIN_MEMORY)
        self._next_review = 0
        self._searched = False  # since the texts were last indexed
        # Whether lookups bring more than it costs to take each verdict before the next launch.
        self.pays = False
        # Whether they bring enough to be searched for in each round that has a drafter anyway.
        self.adds_to_drafter = True

    def candidates(self, slots: Ints, depth: int | None) -> Candidates | None:
        most, self._searched = np.minimum(self._table.room(slots), depth or LOOKUP_DEPTH), True
        return self._lookups.candidates(slots, most)

    @property
    def drafters_yield(self) -> float:
        """The accepted drafts a round that a request could expect of a drafter."""
        length = self._estimates.accepted_length
        return max(length.mean - 1, LEAST_DRAFTS) if length.samples else UNCOUNTED_DRAFTS

    def sure(self, found: Candidates) -> Bools:
        """Which requests have a lookup so good that no drafter need work for them."""
        return found.expected >= self.drafters_yield

    def review(self, round_number: int, plan: Plan, depth: int | None) -> None:
        if not plan.looks_up:
            self.pays = False
            return
        due = round_number >= self._next_review
        if due or self._searched:
            self._lookups.do_chores()
            self._searched = False
        if not (due and len(slots := self._table.in_use())):
            return
        estimates, batch = self._estimates, len(slots)
        step = estimates.verification.mean or math.inf
        self._next_review = round_number + max(REVIEW_ROUNDS, int(REVIEW_SECONDS / step))
        rate = max(plan.rate, batch / (estimates.cost(batch) + estimates.plain_gap.mean))
        found = self.candidates(slots, depth)
        self._gain.add(self._gain_of(slots, found, plan._replace(rate=rate)) if found else 0.0)
        gain = self._gain.mean - LEAST_GAIN
        self.pays = (
            gain * batch > max(estimates.drafted_gap.mean - estimates.plain_gap.mean, 0) * rate
        )
        self.adds_to_drafter = gain > 0 or step >= REVIEW_SECONDS
        if gain > 0 and not self.pays:
            estimates.fade_drafted_gap()

    def _gain_of(self, slots: Ints, found: Candidates, plan: Plan) -> float:
        """The tokens for each request that a round would have more than one without lookups."""
        cost, chances = self._estimates.cost, found.chances.cumprod(axis=1)
        counts = drafts_to_verify(chances, plan, cost, 0)
        drafted_anyway = self.drafters_yield * (self._table.session[slots] > 0)
        tokens = np.maximum(expected_tokens(chances, counts) - drafted_anyway, 0).sum()
        seconds = step_seconds(counts, cost) - cost(len(slots))
        return max(float(tokens) - plan.rate * seconds, 0.0) / len(slots)
