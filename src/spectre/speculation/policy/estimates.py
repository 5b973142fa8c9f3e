"""All that a policy knows. The speculator keeps it up to date, and policies only read it."""

import math
from typing import NamedTuple

from spectre.speculation.policy.agreement import BranchHits, Calibration
from spectre.speculation.policy.average import MEMORY, Average
from spectre.speculation.policy.contention import MEMORY_STEPS, Contention, Sharing
from spectre.speculation.policy.cost import FRESH_STEPS, CostCurve, LearnedCost
from spectre.speculation.policy.job_time import JobTime

# A probe asks for this many jobs, whatever they bring, to measure a source afresh.
PROBE_ROUNDS = 6
# Accepted lengths, prompts and answers all vary a lot, so each is averaged over this many.
LENGTH_MEMORY = 32
# A queued step was kept waiting by the host, if the gap before it was over this share of its time.
HOST_BOUND = 0.1


class SourceEstimates:
    """What is known about one source of drafts."""

    def __init__(self) -> None:
        self.calibration = Calibration()
        self.branch_hits = BranchHits()
        self.accepted_length = Average(LENGTH_MEMORY)
        self.round_trip = Average()
        self.repair_time = JobTime()
        # Timed apart from repairs: it ranks outcomes first, and may compete with the target's step.
        self.ahead_time = JobTime()

    @property
    def timed(self) -> bool:
        return bool(self.repair_time.samples or self.ahead_time.samples)

    def fade(self, *, drafts_ahead: bool, shares_device: bool) -> None:
        """A round has passed. What the plan avoids is not measured, so it is slowly forgotten."""
        self.branch_hits.fade()
        if not self.ahead_time.samples:
            self.ahead_time.move_towards(self.repair_time, 1)
        elif not drafts_ahead and self.repair_time.samples:
            # Another try is cheap where it takes nothing from the target's own device.
            rounds = MEMORY_STEPS if shares_device else FRESH_STEPS
            self.ahead_time.move_towards(self.repair_time, 1 / rounds)

    def doubt(self) -> None:
        """A probe begins, and what it finds should count for more than what is old."""
        self.calibration.doubt()
        self.round_trip.doubt()
        self.repair_time.doubt()
        self.ahead_time.doubt()
        self.branch_hits.doubt()


class Stepping(NamedTuple):
    """How the engine runs its steps."""

    # Whether its device can choose among branches, so that a verification can queue.
    queues: bool = False
    # False if other replicas step with it, since a wait for its drafter would stall them too.
    may_wait: bool = True
    stages: int = 1  # of its pipeline, each of which has a share of the requests


ONE_STEP_AT_A_TIME = Stepping()


class Estimates:
    """What is known about the target and its requests. Times are in seconds."""

    def __init__(
        self,
        cost: CostCurve,
        sharing: Sharing = Sharing.UNKNOWN,
        stepping: Stepping = ONE_STEP_AT_A_TIME,
    ) -> None:
        self.stepping = stepping
        self.cost = LearnedCost(cost)
        self.contention = Contention(sharing)
        self.verification = Average()  # a step with no prefill
        # The host's time between two steps: if the second can queue behind the first, as a plain
        # one can, and if it must follow the verdict.
        self.plain_gap, self.drafted_gap = Average(), Average()
        # While drafting pays, only the first few steps are plain, and those are slow. They would
        # make drafting look better for good, so the first gap counts as one among many of zero.
        self.plain_gap.samples = MEMORY
        # The part of that gap after the drafters are asked. Only a plugin asks so early.
        self.lead = Average()
        # The host's work for a queued round with drafts: all of it, and the part from one reply to
        # the next ask. They show only while they keep the device waiting.
        self.host_round, self.turnaround = Average(), Average()
        self.accepted_length = Average(LENGTH_MEMORY)
        self.prompt_tokens, self.answer_tokens = Average(LENGTH_MEMORY), Average(LENGTH_MEMORY)
        self.rounds_since_repair = 0
        # Counts the time in steps only. With idle time, sparse requests would each pay for a probe.
        self.seconds_without_drafts = 0.0
        self.probe_rounds_left = PROBE_ROUNDS
        self.seconds_paused = 0.0
        # Opened when drafting last resumed, if it then paused again with a batch like this one.
        self.wasted_sessions = 0

    @property
    def prompt_per_answer(self) -> float:
        """The usual request's tokens of prompt for each of its answer. 0 until one has ended."""
        return self.prompt_tokens.mean / (self.answer_tokens.mean or math.inf)

    def learn_host_round(self, step: float, gap: float) -> None:
        if gap > HOST_BOUND * step:
            self.host_round.add_time(step + gap)
        else:
            self.host_round.add((1 - HOST_BOUND) * min(self.host_round.mean, step))

    def learn_turnaround(self, step: float, idle: float, seconds: float) -> None:
        """While the device is the slower, `seconds` is mostly a wait for its verdict."""
        if idle > HOST_BOUND * step:
            self.turnaround.add_time(max(seconds - max(step - self.verification.mean, 0), 0))
        else:
            self.turnaround.add((1 - HOST_BOUND) * min(self.turnaround.mean, seconds))

    def fade_queued_times(self) -> None:
        """Other rounds do not show them. They fade until queueing gets another try."""
        self.host_round.mean *= 1 - 1 / MEMORY_STEPS
        self.turnaround.mean *= 1 - 1 / MEMORY_STEPS

    def fade_drafted_gap(self) -> None:
        """Queued rounds do not show that gap. It drifts to its least, and so gets another try."""
        self.drafted_gap.mean += (self.lead.mean - self.drafted_gap.mean) / MEMORY_STEPS
