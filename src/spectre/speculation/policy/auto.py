"""The policy that maximises expected committed tokens a second, from measured costs.

It verifies the likeliest drafts of the batch while one more pays for its time, waits for a
repair only as deep as pays, has drafts made ahead for as many outcomes as pay, and rests when
plain decoding is as fast.
"""

import math
from collections.abc import Sequence

import numpy as np

from spectre.protocol.messages import Branch
from spectre.speculation.journal import Choices
from spectre.speculation.policy.chances import Chances
from spectre.speculation.policy.estimates import CostCurve, Estimate
from spectre.speculation.policy.learner import Learner
from spectre.speculation.policy.plans import NO_OVERLAP, Plan, Planner, RepairTable, some_depths
from spectre.speculation.policy.policies import (
    NOT_AHEAD,
    Ahead,
    Job,
    Outlook,
    Policy,
    Step,
    Verdict,
)
from spectre.speculation.policy.rest import PROBE_DEPTH, PROBE_ROUNDS, Rest

# Plans are compared this often: sooner at first, and when the batch has changed.
REVIEW_ROUNDS, SETTLED_REVIEW_ROUNDS = 4, 12
# Speculating has small costs that are not modelled, so a narrow win is no reason to go on.
REST_BELOW, WAKE_ABOVE = 1.02, 1.06
# Where prompts take all that drafts gain, a rest would win nothing, and waking costs prefills.
PROMPT_SLACK = 0.05
# Until drafting ahead has been tried a few times, its costs are guesses.
AHEAD_MARGIN, UNTRIED_MARGIN, TRIED = 1.02, 0.85, 6
BURST = 1.5  # so many times the requests of a round have been admitted
FIRST_REPAIRS = 3  # waited for whatever they cost, to learn what that is


class Auto(Policy):
    uses_late_replies = True
    outcomes: Sequence[int] = (1, 2, 4, 6, 8, 16)

    def __init__(self, depth: int, cost: CostCurve) -> None:
        super().__init__(depth, cost)
        self._chances = Chances(depth)
        self._planner = Planner(depth, cost, self._chances)
        self._learner, self._rest = Learner(self._planner), Rest()
        options = [(deep, wide) for deep in some_depths(depth)[1:] for wide in self.outcomes]
        self._options = np.array(options, np.int64).reshape(-1, 2).T
        self._answer = Estimate(0.1)  # its tokens
        self._overall = Estimate(0.4)  # the share of a speed-up that is left after prompts
        self._context = Estimate(0.1)  # of a request that asks for a session
        self._admitted = 0
        self._waited = 0.0  # for the repair of the round that is being prepared
        # What the last review settled.
        self._review_at = self._reviewed_batch = 0
        self._ahead, self._overlap = NOT_AHEAD, NO_OVERLAP
        self._repairs = RepairTable(0, [], [])
        self._rate = 0.0  # tokens a second, while some rounds draft ahead and others wait
        self._least = 0.0
        self._saving = math.inf  # seconds that drafts save on one token
        self.choices = Choices("wait", "measuring")

    @property
    def max_sessions(self) -> float:
        return self._rest.max_sessions

    def shares_device(self, *, overlaps: bool) -> None:
        self._planner.noise = 0
        if not overlaps:
            self._options, self._planner.takes_turns = self._options[:, :0], True

    def expect(self, requests: int) -> None:
        """On a shared device, a burst is planned for before its sessions cost their prefills."""
        self._admitted = requests if self._planner.shares_time else 0
        if self._admitted > BURST * self._reviewed_batch > 0 and not self._rest.probe_left:
            self._review(requests)

    def worth_a_session(self, tokens: int, generated: int, room: int) -> bool:
        """Whether the drafts to come would save more than the drafter's prefill takes."""
        if not self._planner.shares_time:
            return True
        self._context.add(tokens)
        ahead = min(room, max(self._answer.mean, generated) if self._answer.samples else room)
        return self._planner.drafter_prefill_seconds(tokens) <= ahead * self._saving

    def finished(self, generated: int) -> None:
        self._answer.add(generated)

    def ahead(self) -> Ahead:
        return NOT_AHEAD if self._learner.wants_a_step_alone else self._ahead

    def expected_seconds(self, tokens: int) -> float:
        return self.cost(tokens) + float(self._overlap.contention[0])

    def repair_depth(self, outlook: Outlook) -> int:
        if self._rest.probe_left or self._planner.repairs.samples < FIRST_REPAIRS:
            return min(PROBE_DEPTH, self.depth)
        if not self._repairs.suits(outlook.batch):
            self._tabulate_repairs(outlook.batch)
        depth, self._waited = self._repairs.best(outlook.rolled_back / outlook.batch)
        return depth

    def _tabulate_repairs(self, batch: int) -> None:
        self._repairs = self._planner.repair_table(
            batch, self._ahead.depth, self._overlap, self._rate
        )

    def least_confidence(self) -> float:
        return 0.0 if self._rest.probe_left else self._least

    def select(self, offers: Sequence[Branch], *, prefill: bool) -> list[int]:
        batch, (contention, latency, _) = len(offers), self._overlap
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

    def timed(self, step: Step) -> None:
        self._rest.stepped(step.seconds)
        self._learner.timed(step, resting=self._rest.resting)

    def replied(self, job: Job, seconds: float, working: float) -> None:
        self._learner.replied(job, seconds, working)

    def learn(self, verdict: Verdict) -> None:
        if not (batch := len(verdict.committed)):
            return
        rest = self._rest
        self._learner.judged(verdict, resting=rest.resting, drafts_ahead=bool(self._ahead.depth))
        if rest.probe_left and any(offer.drafts for offer in verdict.offers):
            rest.probe_left -= 1
        if self._admitted > BURST * batch:
            batch = self._admitted
        rounds, moved = self._learner.rounds, abs(batch - self._reviewed_batch) > 0.2 * batch
        due = rounds >= self._review_at or (moved and rounds % REVIEW_ROUNDS == 0)
        if due and self._planner.repairs.samples >= FIRST_REPAIRS and not rest.probe_left:
            settled = rounds > 8 * REVIEW_ROUNDS
            self._review_at = rounds + (SETTLED_REVIEW_ROUNDS if settled else REVIEW_ROUNDS)
            self._review(batch)

    def _review(self, batch: int) -> None:
        """Chooses between waiting for every draft, drafting ahead, and resting."""
        self._reviewed_batch = batch
        planner, plain = self._planner, self._planner.plain_seconds(batch)
        plans = self._plans(batch)
        gains = {name: plan.rate * plain / batch for name, plan in plans.items()}
        margin = 1 if self._ahead.depth else AHEAD_MARGIN
        margin = UNTRIED_MARGIN if planner.ahead.samples < TRIED else margin
        net = {name: planner.gain_with_prompts(batch, plan) for name, plan in plans.items()}
        name = "ahead" if net.get("ahead", 0) > net["wait"] * margin else "wait"
        plan, gain = plans[name], gains[name]
        self._overall.add(net[name] / gain)
        gains["with_prompts"] = overall = gain * self._overall.mean
        if min(gain, overall + PROMPT_SLACK) > (WAKE_ABOVE if self._rest.resting else REST_BELOW):
            reason, self._saving = "fastest", plain / batch * (1 - 1 / gain)
            self._rest.end(batch)
        else:
            name, reason, self._saving = "rest", planner.obstacle(batch), math.inf
            plan = plan._replace(ahead=NOT_AHEAD, repair=0, drafts=0)
            probe = PROBE_ROUNDS * float(planner.repair_seconds(np.array(PROBE_DEPTH), 1))
            probe += planner.drafter_prefill_seconds(self._context.mean)
            self._rest.go_on(batch, reason, probe)
        self._follow(plan, batch)
        depth, outcomes = plan.ahead
        chosen = {"ahead_depth": depth, "outcomes": outcomes, "repair_depth": plan.repair}
        self.choices = Choices(name, reason, {**chosen}, gains, planner.estimates(batch, plan))

    def _plans(self, batch: int) -> dict[str, Plan]:
        plans = {"wait": self._planner.serial(batch).option(0, NOT_AHEAD)}
        if self._options.size:
            each = self._planner.overlapped(batch, *self._options)
            # Among near equals, the one that asks least of the drafter.
            rates = each.tokens / each.seconds * (1 - 2e-4 * self._options.prod(axis=0))
            best = int(rates.argmax())
            plans["ahead"] = each.option(best, Ahead(*self._options[:, best].tolist()))
        return plans

    def _follow(self, plan: Plan, batch: int) -> None:
        self._ahead, self._overlap, self._rate = plan.ahead, NO_OVERLAP, 0.0
        if plan.ahead.depth:
            self._overlap = self._planner.overlap(batch, *np.array([plan.ahead]).T)
            self._rate = plan.rate
        self._tabulate_repairs(batch)
        # One more draft step pays while it adds as many tokens as its time would otherwise.
        step = float(self._planner.repairs.seconds(1, 1, 1))
        chance = plan.rate * step / max(self._chances.agreement, 0.01)
        self._least = max(self._chances.as_confidence(min(chance, 1)), 1e-6)
