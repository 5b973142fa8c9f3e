"""What a policy is given, and what it returns. A policy is a function, and holds no state."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.estimates import Estimates, SourceEstimates


class SourceShare(NamedTuple):
    """A source, and the share of the batch that it drafts for."""

    estimates: SourceEstimates
    share: float
    repair_seconds: float  # how long its repairs have lately been waited for; 0 if unknown
    idle: bool = False  # whether it has no users of its own


class Situation(NamedTuple):
    batch: int
    sessions: int
    depth: int  # the most drafts that a request may verify
    sources: Sequence[SourceShare]
    paused: bool


class LongerJob(NamedTuple):
    """What to draft ahead beside a step that takes at least so many seconds."""

    step_seconds: float
    depth: int
    outcomes: int


class Plan(NamedTuple):
    """How the coming rounds are to be run. Every request verifies all its drafts by default."""

    most_sessions: float = math.inf
    looks_up: bool = False  # whether lookups draft too, if the settings allow them
    # What to ask for during a verification: so many drafts after each of so many outcomes.
    ahead_depth: int = 0
    outcomes: int = 0
    longer_jobs: Sequence[LongerJob] = ()  # for steps with a prefill, the shortest first
    waits_for_ahead: bool = True
    uses_late_replies: bool = False
    # Where the engine can, a verification is launched before the last verdict, with no repairs.
    queues: bool = False
    # Item n - 1 is how deep a repair to wait for when n requests lack drafts. The last item also
    # stands for any larger number, and 0 means going on without them.
    repair_depths: Sequence[int] = (0,)
    least_confidence: float = 0.0  # below which a lone request's repair may stop early
    # The tokens a second that the plan expects. A draft is verified only if it beats this rate.
    rate: float = 0.0
    shortest_step: float = 0.0  # a quicker step would only wait longer for the drafts made ahead
    drafting_seconds: float = 0.0  # of the sources' work beside each step
    measures_contention: bool = False
    # A request gets a session only if this many tokens are to come, for each token that it has.
    least_to_come: float = 0.0
    probe_after: float = math.inf  # seconds of steps with no drafts
    holds_for: int = 1  # rounds at most
    choices: PolicyChoices = PolicyChoices()

    def job_beside(self, step_seconds: float) -> tuple[int, int]:
        """The depth and the outcomes to ask for."""
        for job in reversed(self.longer_jobs):
            if job.step_seconds <= step_seconds:
                return job.depth, job.outcomes
        return self.ahead_depth, self.outcomes

    @property
    def deepest_ahead(self) -> int:
        return max([self.ahead_depth, *(job.depth for job in self.longer_jobs)])

    def repair_depth(self, lacking: int) -> int:
        return self.repair_depths[min(lacking, len(self.repair_depths)) - 1]


Policy = Callable[[Estimates, Situation], Plan]
