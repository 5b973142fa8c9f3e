"""All that a policy knows. The speculator and the proposers keep it up to date."""

from typing import NamedTuple

from spectre.speculation.average import Average
from spectre.speculation.policy.acceptance import BranchHits
from spectre.speculation.policy.by_context import ByContext
from spectre.speculation.policy.cost import CostCurve, LearnedCost
from spectre.speculation.policy.job_time import JobTime

# A probe asks for this many jobs, whatever they bring, to measure a source afresh.
PROBE_JOBS = 6
# Acceptance lengths, prompts and answers all vary a lot, so each is averaged over this many.
LENGTH_MEMORY = 32


class SourceEstimates:
    """What is known about one model that drafts."""

    def __init__(self) -> None:
        self.calibration = ByContext()
        self.branch_hits = BranchHits()
        self.round_trip = Average()
        self.job_time = JobTime()
        self.probe_jobs = PROBE_JOBS  # that are still to come
        # Counts the time in steps only. With idle time, sparse requests would each pay for a probe.
        self.unused_seconds = 0.0

    @property
    def timed(self) -> bool:
        return self.job_time.samples > 0

    @property
    def measured(self) -> bool:
        """Whether its first probe is over."""
        return self.job_time.samples >= PROBE_JOBS

    def did_job(
        self,
        seconds: float,
        steps: float,
        sessions: int,
        branches: int = 1,
        on_cpu: bool = False,
        context: float = 0.0,
    ) -> None:
        self.job_time.add(seconds, steps, sessions, branches, on_cpu, context)
        self.probe_jobs, self.unused_seconds = max(self.probe_jobs - 1, 0), 0.0

    def begin_probe(self) -> None:
        """What the probe finds will count for more than what is old."""
        self.probe_jobs = PROBE_JOBS
        for estimate in self.calibration, self.branch_hits, self.round_trip:
            estimate.discount()


class Stepping(NamedTuple):
    """How the engine runs its steps."""

    # Whether its device selects among a round's candidates by their chances. If not, the host fixes
    # the number of each request's drafts.
    selects: bool = True
    # Whether its device works beside the host, so that a step's size is fixed before its drafts.
    overlaps: bool = True
    has_mailbox: bool = False  # whether a round can be queued before its branches have come
    queues_copies: bool = False  # whether a queued round can take a lookup's copy as a branch
    # False if other replicas step with it, since a wait for its drafter would stall them too.
    may_wait: bool = True
    tree_depth: int = 0  # the most drafts on a path of a tree; 0 if it verifies only chains
    stages: int = 1  # of its pipeline, each of which has a share of the requests
    uuid: str = ""  # of its GPU
    shares_cores: bool = False  # whether it runs on a CPU, and its drafters on the same host


class Estimates:
    """What is known about the target and its requests. Times are in seconds."""

    def __init__(self, cost: CostCurve, stepping: Stepping) -> None:
        self.stepping = stepping
        self.cost = LearnedCost(cost)
        self.verification = Average()  # a step with no prefill
        self.launch = Average()  # what a round loses if it is not queued behind the last
        self.acceptance_length = Average(LENGTH_MEMORY)  # of the requests with a model's drafts
        self.prompt_tokens, self.answer_tokens = Average(LENGTH_MEMORY), Average(LENGTH_MEMORY)

    @property
    def usual_accepted(self) -> float:
        """How many of a model's drafts a request has accepted in a round, and at least one."""
        return max(self.acceptance_length.mean - 1, 1.0)

    @property
    def prompt_per_answer(self) -> float:
        """The usual request's tokens of prompt for each of its answer. 0 until one has ended."""
        answer = self.answer_tokens.mean
        return answer and self.prompt_tokens.mean / answer
