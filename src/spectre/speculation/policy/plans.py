"""What a round would yield and cost, for each way of drafting. `auto` takes the best."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.speculation.policy.chances import BIN_CHANCES, BINS, Chances, Floats
from spectre.speculation.policy.estimates import CostCurve, DraftCost, Estimate, Traffic
from spectre.speculation.policy.policies import Ahead

# The share of misses in which the right token is none of the drafter's candidates either.
UNFORESEEN = 0.33
# With native work, this share of a drafter's jobs is longer than the mean, by this much.
JITTERY_JOBS, JITTER = 0.3, 0.35
REPAIR_SHARES = 16
FIXED_HOST = 48  # the host's fixed work for a round, in requests
Counts = NDArray[Any]
_WORTH = np.append(0, BIN_CHANCES)


class Plan(NamedTuple):
    """What a round would be like, on average."""

    ahead: Ahead
    tokens: float
    seconds: float
    repair: int  # its depth
    drafts: float  # that are verified

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Plans(NamedTuple):
    """An entry for each option that was weighed."""

    tokens: Floats
    seconds: Floats
    repair: Floats
    drafts: Floats

    def option(self, index: int, ahead: Ahead) -> Plan:
        tokens, seconds, repair, drafts = (float(column[index]) for column in self)
        return Plan(ahead, tokens, seconds, int(repair), drafts)


class Overlap(NamedTuple):
    """What drafting ahead does to a round: it adds `contention`, and lasts `latency` at least."""

    contention: Floats
    latency: Floats
    jitter: Floats  # of the latency


NO_OVERLAP = Overlap(*np.zeros((3, 1)))


class RepairTable(NamedTuple):
    """The best repair, by the share of a batch that lacks drafts. A round only looks it up."""

    batch: int
    depths: list[int]  # for evenly spaced shares, the last of which is 1
    seconds: list[float]

    def suits(self, batch: int) -> bool:
        return abs(batch - self.batch) < 0.15 * self.batch

    def best(self, share: float) -> tuple[int, float]:
        at = max(round(share * len(self.depths)) - 1, 0)
        return self.depths[at], self.seconds[at]


def some_depths(most: int) -> list[int]:
    """Those that are weighed when there are many options: close together only where it matters."""
    return [depth for depth in (0, 1, 2, 3, 4, 5, 6, 8, 10, 12) if depth < most] + [most]


@dataclass
class Planner:
    depth: int
    cost: CostCurve
    chances: Chances

    def __post_init__(self) -> None:
        self.round_trip = Estimate()
        self.repairs, self.ahead = DraftCost(), DraftCost()
        self.takes_turns = False  # with the drafter, on one thread
        self.contention = Estimate(0.3)  # seconds that a step loses for each second of drafting
        self.noise = 0.12  # a step's own jitter can pass for this much
        self.unrejected = Estimate(0.05)  # the share of requests whose drafts all pass
        self.verified = Estimate(0.1)  # drafts a request
        self.host = {False: Estimate(), True: Estimate()}  # by whether the round had drafts
        self.traffic = Traffic()
        self.luck = 0.0  # how much more often outcomes are foreseen than `foreseen` would say

    @property
    def known_contention(self) -> float:
        """The contention to reckon with."""
        return self.contention.mean if self.contention.mean > self.noise else 0.0

    @property
    def shares_time(self) -> bool:
        """Whether some of the drafter's time is the target's too."""
        return self.takes_turns or self.known_contention > 0

    def host_seconds(self, batch: int, *, drafted: bool = True) -> float:
        """Between steps. A plain one can queue behind the last, and a verification cannot."""
        return self.host[drafted].mean * (batch + FIXED_HOST)

    def plain_seconds(self, batch: int) -> float:
        host = min(self.host_seconds(batch, drafted=False), self.host_seconds(batch))
        return self.cost(int(self.cost.size(batch, 0))) + host

    def drafter_prefill_seconds(self, tokens: float) -> float:
        """What the target loses, on a device that they share.

        That is all of it, whatever the contention: a prefill leaves no arithmetic to spare.
        A reply would not show it, as it also waits for the target's steps. The two models'
        prefills are in about the ratio of their single steps.
        """
        ratio = min(float(self.repairs.seconds(1, 1, 1)) / self.cost(1), 1)
        return tokens * self.cost.per_token * ratio if self.shares_time else 0.0

    def repair_seconds(self, depth: Counts, sessions: Floats | float) -> Floats:
        working = self.repairs.seconds(depth, depth * sessions, depth * sessions)
        return np.asarray((depth > 0) * self.round_trip.mean + working)

    def ahead_work(self, batch: int, depth: Counts, outcomes: Counts) -> tuple[Floats, ...]:
        """The steps, rows and tokens of drafting ahead: one step to guess, then the branches."""
        guessing = 1 + np.minimum(self.verified.mean, depth) * (outcomes > 1)
        return depth + 1, batch * (depth + 1), batch * (guessing + depth * outcomes)

    def working(self, batch: int, depth: Counts, outcomes: Counts) -> Floats:
        cost = self.ahead if self.ahead.samples else self.repairs
        return cost.seconds(*self.ahead_work(batch, depth, outcomes))

    def overlap(self, batch: int, depth: Counts, outcomes: Counts) -> Overlap:
        working = self.working(batch, depth, outcomes)
        # Sending the asks and reading the reply take the host about as long as the rest does.
        latency = self.round_trip.mean + 2 * self.host_seconds(batch) + working
        return Overlap(self.known_contention * working, latency, JITTER * working)

    def foreseen(self, depth: Counts, outcomes: Counts) -> Floats:
        """The chance that one of so many branches meets the verdict."""
        verified = np.minimum(self.verified.mean, depth)
        passed = self.unrejected.mean ** ((verified + 1e-3) / (self.verified.mean + 1e-3))
        first = passed * self.chances.agreement
        most = 1 - UNFORESEEN * (1 - first)
        curve = most - (most - first) * np.exp((1 - outcomes) / (1 + 0.5 * verified))
        return np.asarray((curve + self.luck).clip(0, 0.9999))

    def best(
        self, batch: int, held: Floats, missing: Floats, overlap: Overlap, rate: float = 0
    ) -> Plans:
        """For each option, the repair and the token budget that give the most tokens a second.

        `held` is a histogram of the drafts in hand, and `missing` requests have none. A round that
        is unlike the rest should be judged by the `rate` at which they commit, and not by its own.
        """
        depths = np.array(
            some_depths(self.depth) if len(held) > REPAIR_SHARES else range(self.depth + 1)
        )
        counts = np.zeros((len(held), len(depths), BINS + 1))  # [option, repair, bins verified]
        counts[..., 1:] = held[:, None] + missing[:, None, None] * self.chances.drafted[depths]
        tokens = batch + (counts * _WORTH).cumsum(axis=2)
        drafts = counts.cumsum(axis=2)
        step = self.cost.smooth(self.cost.size(batch, drafts))
        contention, latency, jitter = (each[:, None, None] for each in overlap)
        step += self.host_seconds(batch) + contention
        # Jitter costs time only where the step and the drafts would end at about the same time.
        close = np.maximum(jitter - np.abs(step - latency), 0)
        seconds = np.maximum(step, latency) + JITTERY_JOBS * close
        seconds = seconds + self.repair_seconds(depths, missing[:, None])[..., None]
        tokens, seconds = tokens.reshape(len(held), -1), seconds.reshape(len(held), -1)
        best = (
            np.arange(len(held)),
            (tokens - rate * seconds if rate else tokens / seconds).argmax(axis=1),
        )
        repair = depths[best[1] // (BINS + 1)]
        return Plans(tokens[best], seconds[best], repair, drafts.reshape(len(held), -1)[best])

    def repair_table(self, batch: int, ahead: int, overlap: Overlap, rate: float) -> RepairTable:
        """The requests that have drafts are taken to have the usual ones, `ahead` deep."""
        shares = min(batch, REPAIR_SHARES)
        missing = np.linspace(batch / shares, batch, shares, dtype=np.float64)
        held = (batch - missing)[:, None] * self.chances.drafted[ahead]
        depths = self.best(batch, held, missing, overlap, rate).repair
        return RepairTable(batch, depths.tolist(), self.repair_seconds(depths, missing).tolist())

    def _prefill_seconds(self, tokens: float, committed: float, slack: float = 0) -> float:
        """What prompts add to a step of `tokens` that commits so many, on average.

        A prompt fills a plain step's spare arithmetic, which drafts can then no longer have.
        It also fills the `slack` in which a round would have waited for drafts made ahead.
        """
        if not (prompts := self.traffic.prompt_tokens(committed)):
            return 0.0
        share = self.traffic.prefilling_share(committed)
        alone, mixed = self.cost.smooth([tokens, tokens + prompts / share])
        return float(share * max(mixed - alone - slack, 0))

    def gain_with_prompts(self, batch: int, plan: Plan) -> float:
        """A plan's speed-up, once both models' prefills are counted."""
        size, plain_size = (float(self.cost.size(batch, drafts)) for drafts in (plan.drafts, 0))
        slack = 0.0
        if plan.ahead.depth:
            contention, latency, _ = map(float, self.overlap(batch, *np.array(plan.ahead)))
            slack = max(latency - contention - self.cost(int(size)) - self.host_seconds(batch), 0)
        seconds = plan.seconds + self._prefill_seconds(size, plan.tokens, slack)
        seconds += self.drafter_prefill_seconds(self.traffic.prompt_tokens(plan.tokens))
        plain = self.plain_seconds(batch) + self._prefill_seconds(plain_size, batch)
        return plan.tokens / seconds * plain / batch

    def serial(self, batch: int) -> Plans:
        return self.best(batch, np.zeros((1, BINS)), np.array([batch]), NO_OVERLAP)

    def overlapped(self, batch: int, depth: Counts, outcomes: Counts) -> Plans:
        """A round either has drafts for every request, or has rolled some back."""
        overlap, hit = self.overlap(batch, depth, outcomes), self.foreseen(depth, outcomes)
        each, whole = self.chances.drafted[depth], hit**batch
        missing = np.minimum(batch * (1 - hit) / (1 - whole), batch)
        part = self.best(batch, (batch - missing)[:, None] * each, missing, overlap)
        if whole.max() < 0.02:
            return part
        full = self.best(batch, batch * each, 0 * missing, overlap)
        return Plans(
            whole * full.tokens + (1 - whole) * part.tokens,
            whole * full.seconds + (1 - whole) * part.seconds,
            part.repair,
            part.drafts,
        )

    def obstacle(self, batch: int) -> str:
        """The largest reason that one draft for each request would not pay."""
        plain = self.plain_seconds(batch)
        losses = {
            "low_agreement": (1 - self.chances.agreement) * plain,
            "busy_target": self.cost(2 * batch) - plain,
            "slow_drafter": float(self.repairs.seconds(1, batch, batch)),
            "slow_link": self.round_trip.mean,
        }
        return max(losses, key=losses.__getitem__)

    def estimates(self, batch: int, plan: Plan) -> dict[str, float]:
        """For the operator."""
        return {
            "agreement": self.chances.agreement,
            "drafts_verified": plan.drafts / batch,
            "foreseen": float(self.foreseen(*np.array(plan.ahead))) if plan.ahead.depth else 0.0,
            "contention": self.known_contention,
            "plain_step_seconds": self.plain_seconds(batch),
            "draft_step_seconds": float(self.repairs.seconds(1, batch, batch)),
            "round_trip_seconds": self.round_trip.mean,
        }
