"""The tokens and the seconds that a round is expected to bring, for each way of drafting.

docs/speculation.md gives the same formulas in symbols.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spectre.speculation.arrays import Floats
from spectre.speculation.policy.acceptance import BIN_CHANCES, BINS
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.plan import Source

# The depths that are weighed. They are close together only where one more draft makes a difference.
DEPTHS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
# A job is taken to last this share longer in two cases. A reply that no round waits for loses a
# whole round by being a little late. And a drafter's own users need pauses for their prefill.
JOB_MARGIN = 0.25


class Ways(NamedTuple):
    """Ways of drafting, one in each place of the arrays, with the mean round that each gives."""

    depth: Any  # drafted ahead
    outcomes: Any
    lag: Any  # plain rounds that pass before the reply is used
    fresh_depth: Any  # drafted after the verdict: by a repair, or by a model in the round
    drafts: Any  # that are verified
    tokens: Any
    seconds: Any

    @property
    def rates(self) -> Floats:
        return np.asarray(self.tokens / self.seconds)

    def take(self, places: Any) -> "Ways":
        return Ways(*(column[places] for column in self))


def _best_budgets(*columns: ArrayLike) -> Ways:
    """Takes the fields of `Ways` with a last axis for how many drafts to verify, and chooses it."""
    ways = Ways(*np.broadcast_arrays(*columns))
    best = ways.rates.argmax(axis=-1)[..., None]
    return Ways(*(np.take_along_axis(column, best, -1).ravel() for column in ways))


class Forecast:
    """For one model in the round, or for the remote drafters that share a batch."""

    def __init__(
        self,
        estimates: Estimates,
        sources: Sequence[Source],
        batch: int,
        depth: int,
        head: "Forecast | None" = None,
    ) -> None:
        """A `head` drafts in place of repairs, for the requests that roll back."""
        self.head, depth = head, min(depth, sources[0].deepest)
        self.sources, self.batch, self._cost = sources, batch, estimates.cost
        self._launch, self._may_wait = estimates.launch.mean, estimates.stepping.may_wait
        self._launches_late = not estimates.stepping.has_mailbox
        self.in_round = sources[0].in_round
        self.shares_device = any(source.shares_device for source in sources)
        self.depths = np.array(sorted({min(each, depth) for each in DEPTHS}))
        self.plain_step = self._cost(batch)
        owns, shares = [each.estimates for each in sources], [each.share for each in sources]
        self.round_trip = max(own.round_trip.mean for own in owns)
        self.foreseen = np.average([own.branch_hits.foreseen() for own in owns], 0, shares)
        rates = [own.calibration.acceptance_rate for own in owns]
        self.acceptance_rate = float(np.average(rates, 0, shares))
        # [depth, budget]: how many drafts of a request that is drafted so deep are verified, and
        # how many are accepted. A budget is a number of bins of chances, from the likeliest.
        by_bin = np.average([own.calibration.forecast() for own in owns], 0, shares)
        totals = np.zeros((2, len(by_bin), BINS + 1))
        totals[:, :, 1:] = np.cumsum([by_bin, by_bin * BIN_CHANCES], axis=2)
        self._padded_sizes = None
        if even := self._cost.even_depths(batch):  # the engine pads, so a budget is a depth for all
            totals = totals[:, np.minimum.outer(np.arange(len(by_bin)), even), BINS]
            self._padded_sizes = batch * (1 + np.array(even))
        self.verified, self.accepted = totals

    def work(self, steps: ArrayLike, requests: ArrayLike, outcomes: ArrayLike = 1) -> Floats:
        """Seconds for a job. Drafters work at the same time, so the slowest counts."""
        times = [
            each.estimates.job_time(
                *each.effort(self._cost, steps, np.multiply(requests, each.share), outcomes)
            )
            for each in self.sources
        ]
        return np.asarray(np.max(times, axis=0))

    def reply(self, depth: Any, outcomes: Any) -> Floats:
        """Seconds from a round's start until the next can start with the drafts made ahead."""
        work = self.work(depth + 1, self.batch, outcomes)  # one more step guesses the bonus token
        work = work * (1 + JOB_MARGIN * any(not source.idle for source in self.sources))
        return np.asarray(
            (depth > 0) * (self.round_trip + work + self._launch * self._launches_late)
        )

    def repair(self, depth: Any, requests: ArrayLike) -> Floats:
        return np.asarray(self.work(depth, requests) + self.round_trip * (depth > 0))

    def step(self, drafts: Floats) -> Floats:
        sizes = self.batch + drafts if self._padded_sizes is None else self._padded_sizes
        return self._cost.smooth(sizes)

    def ways(self, outcomes: Sequence[int]) -> Ways:
        if self.in_round:
            return self._in_the_round()
        # On a shared device, drafting ahead takes as long as a repair, and is often in vain.
        widths = () if self.shares_device and self._may_wait else outcomes
        pairs = np.array([(0, 0)] + [(deep, wide) for deep in self.depths[1:] for wide in widths])
        if self.head:
            return self._beside(self.head, *pairs.T)
        kinds = [self._waited_for(*pairs.T)] if self._may_wait else []
        return Ways(*map(np.concatenate, zip(*kinds, self._lagging(*pairs.T), strict=True)))

    def _in_the_round(self) -> Ways:
        batch, depth = self.batch, self.depths
        drafts, tokens = batch * self.verified[depth], batch * (1 + self.accepted[depth])
        seconds = self.step(drafts) + self.work(depth, batch)[:, None]
        return _best_budgets(0, 0, 0, depth[:, None], drafts, tokens, seconds)

    def _waited_for(self, depth: Any, outcomes: Any) -> Ways:
        """Each job, with each depth of repair for the requests whose verdict it did not foresee."""
        batch, depth, outcomes = self.batch, depth[:, None, None], outcomes[:, None, None]
        repair, hit = self.depths[:, None], self.foreseen[outcomes]
        drafts, accepted = (
            batch * (hit * table[depth[..., 0]] + (1 - hit) * table[self.depths])
            for table in (self.verified, self.accepted)
        )
        # A round that may repair cannot be queued. In a small batch it often needs no repair.
        step = self.step(drafts) + self._launch * (repair > 0)
        repairing = 1 - hit**batch
        seconds = np.maximum(step, self.reply(depth, outcomes))
        seconds += repairing * self.repair(repair, batch * (1 - hit) / repairing)
        return _best_budgets(depth, outcomes, 0, repair, drafts, batch + accepted, seconds)

    def _beside(self, head: "Forecast", depth: Any, outcomes: Any) -> Ways:
        """Each job, with each depth of the head. The head's passes give the drafters more time."""
        batch, depth, outcomes = self.batch, depth[:, None, None], outcomes[:, None, None]
        fresh, hit = head.depths[:, None], self.foreseen[outcomes]
        drafts, accepted = (
            batch * (hit * own[depth[..., 0]] + (1 - hit) * heads[head.depths])
            for own, heads in ((self.verified, head.verified), (self.accepted, head.accepted))
        )
        seconds = np.maximum(
            self.step(drafts) + head.work(fresh, batch), self.reply(depth, outcomes)
        )
        return _best_budgets(depth, outcomes, 0, fresh, drafts, batch + accepted, seconds)

    def _lagging(self, depth: Any, outcomes: Any) -> Ways:
        """No round waits. Plain ones pass until the reply, and then what is left of it counts."""
        work = self.work(depth + (depth > 0), self.batch, outcomes)
        lag = ((self.reply(depth, outcomes) + JOB_MARGIN * work) // self.plain_step).astype(int)
        useful = (lag < depth) & (lag >= self._may_wait) | (depth == 0)
        depth, outcomes, lag, work = depth[useful], outcomes[useful], lag[useful], work[useful]
        drafts, accepted = (
            self.batch * self.foreseen[outcomes, None] * (table[depth] - table[lag])
            for table in (self.verified, self.accepted)
        )
        seconds = self.step(drafts) + (lag * self.plain_step + work * self.shares_device)[:, None]
        tokens = accepted + self.batch * (1 + lag[:, None])
        job = depth[:, None], outcomes[:, None], lag[:, None]
        return _best_budgets(*job, 0, drafts, tokens, seconds)
