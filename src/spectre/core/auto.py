"""The policy that maximises expected committed tokens a second, from measured costs.

It verifies the likeliest drafts of the batch while one more pays for its time, waits for a
repair only as deep as pays, has drafts made ahead for as many outcomes as pay, and rests when
plain decoding is as fast.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spectre.core.chances import Chances
from spectre.core.estimates import CostCurve, Estimate
from spectre.core.journal import Choices
from spectre.core.messages import Branch
from spectre.core.plans import FIXED_HOST, NO_OVERLAP, Planner, some_depths
from spectre.core.policies import NOT_AHEAD, Ahead, Job, Outlook, Policy, Step, Verdict

log = logging.getLogger(__name__)

# Plans are compared this often: sooner at first, and when the batch has changed.
REVIEW_ROUNDS, SETTLED_REVIEW_ROUNDS = 4, 12
LEARN_FROM = 16  # requests of a round
# Only a round with no drafting beside it shows what that drafting costs. They grow rarer.
FIRST_ALONE, LAST_ALONE = 6, 400
# Speculating has small costs that are not modelled, so a narrow win is no reason to go on.
REST_BELOW, WAKE_ABOVE = 1.02, 1.06
# Where prompts take all that drafts gain, a rest would win nothing, and waking costs prefills.
PROMPT_SLACK = 0.05
# Until drafting ahead has been tried a few times, its costs are guesses.
AHEAD_MARGIN, UNTRIED_MARGIN, TRIED = 1.02, 0.85, 6
# Estimates go stale during a rest, so one request drafts for a few rounds now and then.
PROBE_ROUNDS = 6
PROBE_DEPTH = 2
FIRST_REPAIRS = 3  # waited for whatever they cost, to learn what that is
PROBE_SHARE = 0.01
MIN_REST_SECONDS = 2.0
# A cost that is avoided is not measured, so it is slowly forgotten and gets another try.
FADE = 0.001
TIMED_PREFILL = 64  # tokens; a shorter one shows only the fixed cost of a step


class _Timed(NamedTuple):
    round: int
    batch: int
    tokens: int
    beside: float  # seconds of drafting that ran with it
    excess: float  # its time, over what was expected


class Auto(Policy):
    uses_late_replies = True
    outcomes: Sequence[int] = (1, 2, 4, 8, 16)

    def __init__(self, depth: int, cost: CostCurve) -> None:
        super().__init__(depth, cost)
        self._chances = Chances(depth)
        self._planner = Planner(depth, cost, self._chances)
        options = [(deep, wide) for deep in some_depths(depth)[1:] for wide in self.outcomes]
        self._options = np.array(options, np.int64).reshape(-1, 2).T
        self._ahead, self._overlap = NOT_AHEAD, NO_OVERLAP
        self._waited = 0.0  # for the repair of the round that is being prepared
        self._repairs: dict[tuple[int, int], tuple[int, float]] = {}  # since the last review
        self._prefill, self._answer = Estimate(), Estimate(0.1)
        self._takes_turns = False  # with the drafter, on one thread
        self._rate = 0.0  # tokens a second, while some rounds draft ahead and others wait
        self._least = self._batch = 0.0
        self._prefilled = 0
        self._overall = Estimate(0.4)  # the share of a speed-up that is left after prompts
        self._saving = math.inf  # seconds that drafts save on one token
        self._rounds = self._review_at = self._reviewed_batch = self._probe_left = 0
        self._probe_at = math.inf
        self._alone_in = self._alone_every = FIRST_ALONE
        self._last = _Timed(0, 0, 1, 0.0, 0.0)
        self.choices = Choices("wait", "measuring")

    def shares_device(self, *, overlaps: bool) -> None:
        self._planner.noise = 0
        if not overlaps:
            self._options, self._takes_turns = self._options[:, :0], True

    @property
    def _shared(self) -> float:
        """How much of the drafter's time is the target's too."""
        return 1.0 if self._takes_turns else min(self._planner.shared, 1)

    def worth_a_session(self, tokens: int, generated: int, room: int) -> bool:
        """Whether the drafts to come would save more than the drafter's prefill takes."""
        ahead = min(room, max(self._answer.mean, generated) if self._answer.samples else room)
        return tokens * self._prefill.mean * self._shared <= ahead * self._saving

    def finished(self, generated: int) -> None:
        self._answer.add(generated)

    def ahead(self) -> Ahead:
        return self._ahead if self._alone_in > 0 else NOT_AHEAD

    def expected_seconds(self, tokens: int) -> float:
        return self.cost(tokens) + float(self._overlap.contention[0])

    def timed(self, step: Step) -> None:
        """A change in a step's time is put down to drafting only when that starts or stops."""
        planner, before = self._planner, self._last
        batch, tokens, prefill, seconds, ahead, host, drafted = step
        if host is not None and drafted == (self.max_sessions == math.inf):  # a probe is neither
            planner.host[drafted].add_clipped(host / (batch + FIXED_HOST), slack=2e-5, first=5e-5)
        self._prefilled = prefill
        # A step with a prefill is a poor sample, but under a heavy load there may be no other.
        if prefill and (self._rounds - before.round < 4 or prefill > 4 * (tokens - prefill)):
            return
        beside = float(planner.working(batch, *np.array(ahead))) if ahead.depth else 0.0
        seconds -= planner.contention.mean * beside
        alike = self._rounds - before.round <= 4 and abs(batch - before.batch) <= 0.1 * batch
        alike &= abs(self.cost(tokens) - self.cost(before.tokens)) < 0.2 * max(
            beside, before.beside
        )
        if not (switched := alike and bool(before.beside) != bool(beside)):
            self.cost.add(tokens, seconds)
        self._last = _Timed(self._rounds, batch, tokens, beside, seconds - self.cost(tokens))
        if not switched:
            return
        surprise = (self._last.excess - before.excess) / (beside - before.beside)
        planner.contention.add(min(max(planner.contention.mean + surprise, -0.1), 1.5))

    def repair_depth(self, outlook: Outlook) -> int:
        planner, missing = self._planner, np.array([outlook.rolled_back])
        if self._probe_left or planner.repairs.samples < FIRST_REPAIRS:
            return min(PROBE_DEPTH, self.depth)
        batch, offers = outlook.batch, outlook.offers
        # Many offers are as good as the forecast, so a like round gets the same answer.
        few, like = 0 < len(offers) < LEARN_FROM, (batch // 8, 4 * outlook.rolled_back // batch)
        if few or batch < LEARN_FROM or like not in self._repairs:
            held = len(offers) * self._chances.drafted[self._ahead.depth]
            if few:
                held = self._chances.histogram(self._chances.of(offers)).sum(axis=0)
            depth = planner.best(batch, held[None], missing, self._overlap, self._rate).repair
            self._repairs[like] = int(depth[0]), float(planner.repair_seconds(depth, missing)[0])
        best, self._waited = self._repairs[like]
        return best

    def least_confidence(self) -> float:
        return 0.0 if self._probe_left else self._least

    def select(self, offers: Sequence[Branch], *, prefill: bool) -> list[int]:
        batch, (contention, latency) = len(offers), self._overlap
        waited, self._waited = self._waited, 0.0
        # A draft is never likelier than the one before it, so the likeliest form prefixes.
        table = self._chances.of(offers)
        chances = table.ravel()
        order = (-chances).argsort(kind="stable")[: np.count_nonzero(chances)]
        tokens = np.empty(len(order) + 1)
        tokens[0], tokens[1:] = batch, chances[order]
        seconds = self.cost.by_drafts(batch, len(order))
        seconds = seconds + (contention[0] + self._planner.host_seconds(batch))
        rates = tokens.cumsum() / (np.maximum(seconds, latency[0]) + waited)
        kept = order[: rates.argmax()]
        if prefill and not self.cost.width:  # a prompt leaves no arithmetic to spare
            kept = kept[chances[kept] > rates.max() * self.cost.per_token]
        counts: list[int] = np.bincount(kept // table.shape[1], minlength=batch).tolist()
        return counts

    def replied(self, job: Job, seconds: float, working: float) -> None:
        planner, (sessions, tokens, depth, outcomes) = self._planner, job
        if not depth:
            if tokens >= TIMED_PREFILL and working:
                self._prefill.add_clipped(working / tokens, slack=0)
        elif outcomes:
            if not planner.ahead.samples:
                planner.ahead.lean_to(planner.repairs, 1)
            work = planner.ahead_work(sessions, np.array(depth), np.array(outcomes))
            # A reply that was late took longer than its drafter knows.
            late = self.cost(sessions) + seconds - planner.round_trip.mean if seconds > 0.001 else 0
            if spent := max(working, late):
                planner.ahead.add(spent, *map(float, work))
        else:
            working = min(working, seconds) or seconds
            planner.round_trip.add_clipped(seconds - working)
            planner.repairs.add(working, depth, depth * sessions, depth * sessions)

    def learn(self, verdict: Verdict, now: float) -> None:
        if not (batch := len(verdict.committed)):
            return
        planner, stride = self._planner, -(-batch // LEARN_FROM)
        sample = range(self._rounds % stride, batch, stride)
        if drafted := [at for at in sample if verdict.offers[at].drafts]:
            self._chances.learn(
                [verdict.offers[at] for at in drafted], [verdict.committed[at] for at in drafted]
            )
        if self._probe_left and any(offer.drafts for offer in verdict.offers):
            self._probe_left -= 1
        passed = sum(len(verdict.committed[at]) > verdict.verified[at] for at in sample)
        planner.unrejected.add(passed / len(sample))
        self._batch += 0.2 * (batch - self._batch)
        if batch < 1.1 * self._batch + 1:  # prompts that only fill the batch do not recur
            committed = batch * sum(len(verdict.committed[at]) for at in sample) / len(sample)
            planner.traffic.add(self._prefilled, committed)
        planner.verified.add(sum(verdict.verified) / batch)
        if verdict.answered and (outcomes := verdict.ahead.outcomes):
            expected = verdict.answered * float(planner.foreseen(np.array(outcomes)))
            planner.luck += (verdict.foreseen - expected) / (verdict.answered + 100)
            planner.luck = min(max(planner.luck, -1), 0.3)
        if not self._ahead.depth:
            planner.ahead.lean_to(planner.repairs, FADE)
            planner.contention.mean *= 1 - FADE
        elif self._alone_in > 0:
            self._alone_in -= 1
        elif not self._last.beside or self._rounds % 4 == 0:  # a prefill may spoil every try
            self._alone_in = self._alone_every = min(4 * self._alone_every, LAST_ALONE)
        self._prefill.mean *= 1 - FADE
        self._rounds += 1
        moved = abs(batch - self._reviewed_batch) > 0.2 * batch
        due = self._rounds >= self._review_at or (moved and self._rounds % REVIEW_ROUNDS == 0)
        if due and planner.repairs.samples >= FIRST_REPAIRS and not self._probe_left:
            self._review(batch, now)

    def _review(self, batch: int, now: float) -> None:
        """Chooses between waiting for every draft, drafting ahead, and resting."""
        planner, plain = self._planner, self.cost(int(self.cost.size(batch, 0)))
        plain += min(planner.host_seconds(batch, drafted=False), planner.host_seconds(batch))
        settled = self._rounds > 8 * REVIEW_ROUNDS
        self._review_at = self._rounds + (SETTLED_REVIEW_ROUNDS if settled else REVIEW_ROUNDS)
        self._reviewed_batch, self._repairs = batch, {}
        serial = planner.serial(batch)
        gains = {"wait": float(serial.tokens[0] / serial.seconds[0]) * plain / batch}
        plan, ahead, (tokens, seconds, repair, drafts) = "wait", NOT_AHEAD, np.array(serial)[:, 0]
        if self._options.size:
            plans = planner.overlapped(batch, *self._options)
            # Among near equals, the one that asks least of the drafter.
            rates = plans.tokens / plans.seconds * (1 - 2e-4 * self._options.prod(axis=0))
            gains["ahead"] = float(rates[best := rates.argmax()]) * plain / batch
            margin = (
                UNTRIED_MARGIN
                if planner.ahead.samples < TRIED
                else 1
                if self._ahead.depth
                else AHEAD_MARGIN
            )
            if gains["ahead"] > gains["wait"] * margin:
                plan, ahead = "ahead", Ahead(*self._options[:, best].tolist())
                tokens, seconds, repair, drafts = np.array(plans)[:, best]
        self._rate = tokens / seconds * bool(ahead.depth)
        step = float(planner.repairs.seconds(1, 1, 1))
        chance = tokens / seconds * step / max(self._chances.agreement, 0.01)
        self._least = max(self._chances.as_confidence(min(chance, 1)), 1e-6)
        self._overall.add(self._with_prompts(batch, plain, tokens, seconds, drafts) / gains[plan])
        gains["with_prompts"] = overall = gains[plan] * self._overall.mean
        resting = self.max_sessions != math.inf
        if min(gains[plan], overall + PROMPT_SLACK) > (WAKE_ABOVE if resting else REST_BELOW):
            if resting:
                log.info("Drafting resumed: it pays again, at batch %d", batch)
            self.max_sessions, self._probe_at = math.inf, math.inf
            self._saving = plain / batch * (1 - 1 / gains[plan])
            reason = "fastest"
        else:
            plan, reason, ahead, repair = "rest", self._obstacle(batch, plain), NOT_AHEAD, 0
            self._rest(batch, now, reason, resting=resting)
        self._ahead = ahead
        self._overlap = planner.overlap(batch, *np.array([ahead]).T) if ahead.depth else NO_OVERLAP
        chosen = {"ahead_depth": ahead.depth, "outcomes": ahead.outcomes, "repair_depth": repair}
        chosen = {name: int(value) for name, value in chosen.items()}
        self.choices = Choices(plan, reason, chosen, gains, self._estimates(plain))

    def _with_prompts(
        self, batch: int, plain: float, tokens: float, seconds: float, drafts: float
    ) -> float:
        """The speed-up of a plan, once both models' prefills are counted."""
        planner = self._planner
        prompt = planner.traffic.prompt_tokens(tokens)
        seconds += planner.prefill_seconds(float(self.cost.size(batch, drafts)), tokens)
        seconds += prompt * self._prefill.mean * self._shared
        plain += planner.prefill_seconds(float(self.cost.size(batch, 0)), batch)
        return float(tokens / seconds * plain / batch)

    def _rest(self, batch: int, now: float, reason: str, *, resting: bool) -> None:
        self._saving = math.inf
        if now >= self._probe_at:
            self.max_sessions, self._probe_left, self._probe_at = 1, PROBE_ROUNDS, math.inf
            return
        if not resting:
            log.info("Drafting paused: at batch %d, plain decoding is as fast (%s)", batch, reason)
        self.max_sessions = 0
        if self._probe_at == math.inf:
            repair = float(self._planner.repair_seconds(np.array(PROBE_DEPTH), 1))
            self._probe_at = now + max(PROBE_ROUNDS * repair / PROBE_SHARE, MIN_REST_SECONDS)

    def _obstacle(self, batch: int, plain: float) -> str:
        """The largest reason that one draft for each request would not pay."""
        planner = self._planner
        losses = {
            "low_agreement": (1 - self._chances.agreement) * plain,
            "busy_target": self.cost(2 * batch) - plain,
            "slow_drafter": float(planner.repairs.seconds(1, batch, batch)),
            "slow_link": planner.round_trip.mean,
        }
        return max(losses, key=losses.__getitem__)

    def _estimates(self, plain: float) -> dict[str, float]:
        planner, batch = self._planner, self._reviewed_batch
        foreseen = planner.foreseen(np.array(self._ahead.outcomes)) if self._ahead.depth else 0
        return {
            "agreement": self._chances.agreement,
            "drafts_verified": planner.verified.mean,
            "foreseen": float(foreseen),
            "contention": planner.shared,
            "plain_step_seconds": plain,
            "draft_step_seconds": float(planner.repairs.seconds(1, batch, batch)),
            "draft_prefill_token_seconds": self._prefill.mean,
            "round_trip_seconds": planner.round_trip.mean,
        }
