"""The tokens and the seconds that a round is expected to bring, for each way of drafting.

docs/speculation.md gives the same formula in symbols.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spectre.speculation.arrays import Floats, Ints
from spectre.speculation.policy.agreement import BIN_CHANCES, BINS
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.plan import Situation

# The depths that are weighed. They are close together only where one more draft makes a difference.
DEPTHS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16)
# The best choices depend on the rate, and the rate on the choices. This many passes settle both.
RATE_PASSES = 2
# Weighing every number of bins to verify would make a plan twice as slow, and hardly better.
BINS_AT_ONCE = 2
# Reading a reply takes the host about this share of the gap between two steps.
READING_SHARE = 0.25
# A reply that no round waits for loses a whole round by being a little late. So its job is taken to
# last this share longer.
LAG_MARGIN = 0.25
# A prefill makes a step longer, which gives the drafter more time. A job gets this share of that
# time, because the drafter has the same prompts to read.
SPARE_TIME_SHARE = 0.5


class Ways(NamedTuple):
    """Ways of drafting, one in each place of the arrays. Depth 0 drafts nothing ahead."""

    depth: Ints
    outcomes: Ints
    lag: Ints  # plain rounds that pass before the reply is used; with 0, it is waited for
    queued: Ints  # 1 if each verification is launched before the last verdict

    def take(self, places: ArrayLike) -> "Ways":
        return Ways(*(column[np.asarray(places)] for column in self))


class Rounds(NamedTuple):
    """What rounds would be like. The arrays have the same shape."""

    tokens: Floats
    seconds: Floats
    drafts: Floats  # that are verified
    repair_depth: Floats

    def best(self, rate: ArrayLike) -> Floats:
        """[field, way]: the choice that gains most over spending its time at `rate`."""
        choices = (self.tokens - np.multiply(rate, self.seconds)).argmax(axis=1)
        places = choices + np.arange(len(choices)) * self.tokens.shape[1]
        return np.array([field.take(places) for field in self])


class Forecast:
    def __init__(self, estimates: Estimates, situation: Situation) -> None:
        self._cost, self._contention = estimates.cost, estimates.contention.share
        self._sources = [(source.estimates, source.share) for source in situation.sources]
        self._gap, self._lead = estimates.drafted_gap.mean, estimates.lead.mean
        self._may_wait = estimates.stepping.may_wait
        self.batch = situation.batch
        # A drafter's own users get their prefill between jobs, so then those pauses are left free.
        self.fills_pauses = all(source.idle for source in situation.sources)
        self.depths = np.unique(np.minimum(DEPTHS, situation.depth))
        drafted = np.sum([own.calibration.forecast() * s for own, s in self._sources], axis=0)
        # For a request drafted to each depth, and each number of bins verified: its drafts that
        # are verified, and those that are accepted.
        self._verified = np.zeros((2, len(drafted), BINS + 1))
        self._verified[:, :, 1:] = np.cumsum([drafted, drafted * BIN_CHANCES], axis=2)
        self._even_sizes = None
        if not (even := self._cost.even_depths(self.batch)):
            self._verified = self._verified[:, :, ::BINS_AT_ONCE]
        else:
            # The engine pads, so the choice is a depth for all, and not a number of bins.
            reached = np.minimum.outer(np.arange(len(drafted)), even)
            self._verified = self._verified[:, reached, BINS]
            self._even_sizes = self.batch * (1 + np.array(even))
        # A queued step's size is set before the verdict, which only padded steps are priced for.
        self.can_queue = estimates.stepping.queues and (bool(even) or not self._may_wait)
        self.foreseen = np.sum([own.branch_hits.foreseen() * s for own, s in self._sources], axis=0)
        self.agreement = sum(own.calibration.agreement * share for own, share in self._sources)
        self.round_trip = max(own.round_trip.mean for own, _ in self._sources)
        self._jitter = max(own.ahead_time.error.mean for own, _ in self._sources)
        self._bare_step = self._cost(self.batch)
        self._host_round, self._turnaround = estimates.host_round.mean, estimates.turnaround.mean
        self.plain_round = self._bare_step + min(estimates.plain_gap.mean, self._gap)
        # A step that also holds a prompt is longer anyway, which hides a wait of about one draft
        # step. The rest of its time goes to the drafter's own prefill, and to longer jobs.
        self._prompt, answer = int(estimates.prompt_tokens.mean), estimates.answer_tokens.mean
        self._prompt_step = self._cost(self.batch + self._prompt)
        prefill = max(self._prompt_step - self._bare_step, 0) * self.fills_pauses
        self._hidden_wait = min(SPARE_TIME_SHARE * prefill, float(self.repair_work(1, self.batch)))
        self._prompts_a_token = (1 - 1 / self.batch) / (answer or np.inf)

    def repair_work(self, depth: ArrayLike, requests: ArrayLike) -> Floats:
        """Sources work at the same time, so the slowest counts."""
        times = [own.repair_time(depth, np.multiply(requests, s)) for own, s in self._sources]
        return np.asarray(np.max(times, axis=0))

    def ahead_work(self, ways: Ways) -> Floats:
        steps = ways.depth + (ways.depth > 0)  # one more step guesses the verdict
        times = [own.ahead_time(steps, self.batch * s, ways.outcomes) for own, s in self._sources]
        return np.asarray(np.max(times, axis=0))

    def reply_seconds(self, ways: Ways) -> Floats:
        """How long a step must last, for the next not to wait for the drafts made ahead."""
        host: ArrayLike = self._gap * (READING_SHARE if self.fills_pauses else 1)
        if self._lead:
            # A plugin asks before its engine prepares the step, which gives the drafter that time
            # too. To queue, the engine prepares a step between the reply and the next ask instead.
            host = np.where(ways.queued, max(self._turnaround, self._lead), -self._lead)
        return np.asarray((ways.depth > 0) * np.add(self.round_trip, host) + self.ahead_work(ways))

    def latest_reply(self, ways: Ways) -> Floats:
        return self.reply_seconds(ways) + self._jitter * self.ahead_work(ways)

    def lag(self, ways: Ways) -> Ints:
        """How many plain rounds would pass before the reply, if none waited for it."""
        latest, plain = np.maximum(self.latest_reply(ways), 0), self._bare_step + self._gap
        latest += (latest > plain) * LAG_MARGIN * self.ahead_work(ways)
        return np.asarray(latest // plain, np.int64)

    def _step_seconds(self, drafts: Floats) -> Floats:
        if self._even_sizes is None:
            return self._cost.smooth(self.batch + drafts)
        # In a step that also holds a prompt, drafts cost their arithmetic, and perhaps the step's
        # graph. If that is more than they are worth, the step goes without.
        accepted, alone = self.agreement * drafts, self._cost.smooth(self._even_sizes)
        with_prompt = np.minimum((self.batch + accepted) * self._prompts_a_token, 1)
        price = self._cost.smooth(self._even_sizes + self._prompt) - self._prompt_step
        beside = self._bare_step + np.minimum(price, accepted * self.plain_round / self.batch)
        return np.asarray(alone + with_prompt * np.maximum(beside - alone, 0))

    def gain_without_waiting(self, ways: Ways, rate: float) -> Floats:
        """The tokens that each way's drafts add to a round, less its step's time at this rate."""
        having = self.batch * self.foreseen[ways.outcomes, None]
        drafts, accepted = having * self._verified[:, ways.depth]
        return np.asarray((accepted - rate * self._step_seconds(drafts)).max(axis=1))

    def rounds(self, ways: Ways, having: Floats, lacking: Floats, depths: Ints) -> Rounds:
        """[way, choice]: a round for each choice of a repair's depth and of the bins to verify.

        `having` requests have drafts made ahead, and `lacking` ones could be repaired to `depths`.
        """
        held = having[:, None] * (self._verified[:, ways.depth] - self._verified[:, ways.lag])
        repaired = lacking[:, None, None] * self._verified[:, None, depths]
        drafts, accepted = held[:, :, None] + repaired
        tokens = accepted + (self.batch * (1 + ways.lag))[:, None, None]

        work = self.ahead_work(ways)[:, None, None]
        step = self._step_seconds(drafts) + self._contention * work
        # A queued round has no gap, but is no quicker than the host's work for it.
        step = np.maximum(step, self._host_round * ways.queued[:, None, None])
        # The step and the reply overlap, and a reply is as often a little early as a little late.
        reply, jitter = (
            (self.reply_seconds(ways) * (ways.lag == 0))[:, None, None],
            self._jitter * work,
        )
        wait = (np.maximum(step, reply - jitter) + np.maximum(step, reply + jitter)) / 2 - step
        with_prompt = np.minimum(tokens * self._prompts_a_token, 1)
        seconds = step + wait - with_prompt * np.minimum(wait, self._hidden_wait)
        repair = self.repair_work(depths, lacking[:, None]) + self.round_trip * (depths > 0)
        plain_rounds = ways.lag * (self._bare_step + self._gap)
        gap = np.where(ways.queued, 0, self._gap)
        seconds += (repair + (gap + plain_rounds)[:, None])[:, :, None]
        depth = np.broadcast_to(depths[:, None].astype(float), tokens.shape)
        shape = len(having), tokens.shape[1] * tokens.shape[2]
        return Rounds(*(each.reshape(shape) for each in (tokens, seconds, drafts, depth)))

    def averages(self, ways: Ways) -> Rounds:
        """[way]: the mean round of each way, with its best repairs and budget."""
        hit = self.foreseen[ways.outcomes]
        # A small batch often has every verdict foreseen, and then it pays for no repair at all.
        # A way that lags or queues never repairs.
        repairing = (ways.lag == 0) & (ways.queued == 0) & self._may_wait
        unbroken = np.where(repairing, hit**self.batch, 1)
        lacking = np.minimum(self.batch * (1 - hit) / np.maximum(1 - unbroken, 1e-9), self.batch)
        having = self.batch * np.where(repairing, 1, hit)
        whole = self.rounds(ways, having, 0 * lacking, self.depths[:1])
        repairs = np.flatnonzero(repairing)
        their, lacking = ways.take(repairs), lacking[repairs]
        broken = self.rounds(their, self.batch - lacking, lacking, self.depths)
        rate = np.full((len(hit), 1), self.batch / self.plain_round)
        for _ in range(RATE_PASSES):
            mean, repaired = whole.best(rate) * unbroken, broken.best(rate[repairs])
            mean[:, repairs] += repaired * (1 - unbroken[repairs])
            rate = (mean[0] / mean[1])[:, None]
        mean[-1, repairs] = repaired[-1]  # the depth of a repair when there is one, not a mean
        return Rounds(*mean)
