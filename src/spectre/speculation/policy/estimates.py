"""All that a policy knows. The speculator keeps it up to date, and policies only read it."""

from spectre.speculation.policy.agreement import BranchHits, Calibration
from spectre.speculation.policy.average import Average
from spectre.speculation.policy.contention import MEMORY_STEPS, Contention, Sharing
from spectre.speculation.policy.cost import FRESH_STEPS, CostCurve, LearnedCost
from spectre.speculation.policy.job_time import JobTime

# A probe waits for this many repairs, whatever they cost, to measure a source afresh.
PROBE_ROUNDS = 6
# One request's accepted length varies a lot from round to round, so it is averaged over this many.
LENGTH_MEMORY = 32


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

    def fade(self, *, drafts_ahead: bool, shares_device: bool) -> None:
        """A round has passed. What the plan avoids is not measured, so it is slowly forgotten."""
        self.branch_hits.fade()
        if not self.ahead_time.samples:
            self.ahead_time.move_towards(self.repair_time, 1)
        elif not drafts_ahead:
            # Another try is cheap where it takes nothing from the target's own device.
            rounds = MEMORY_STEPS if shares_device else FRESH_STEPS
            self.ahead_time.move_towards(self.repair_time, 1 / rounds)

    def doubt(self) -> None:
        """A probe begins, and what it finds should count for more than what is old."""
        self.calibration.doubt()
        self.round_trip.doubt()
        self.repair_time.doubt()


class Estimates:
    """What is known about the target and its requests. Times are in seconds."""

    def __init__(self, cost: CostCurve, sharing: Sharing = Sharing.UNKNOWN) -> None:
        self.cost = LearnedCost(cost)
        self.contention = Contention(sharing)
        self.verification = Average()  # a step with no prefill
        # The host's time between two steps. A plain step can queue behind the last one, and a
        # verification cannot.
        self.plain_gap, self.drafted_gap = Average(), Average()
        self.accepted_length = Average(LENGTH_MEMORY)
        self.prompt_tokens, self.answer_tokens = Average(), Average()
        self.rounds_since_repair = 0
        # Counts the time in steps only. With idle time, sparse requests would each pay for a probe.
        self.seconds_without_drafts = 0.0
        self.probe_rounds_left = PROBE_ROUNDS
