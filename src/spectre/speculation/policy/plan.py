"""What a policy is given, and what it returns. A policy is a function, and holds no state."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spectre.protocol.messages import MAX_DEPTH
from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Estimates, SourceEstimates

# Trees are verified for at most so many requests, and in a step of at most so many tokens. Beyond
# that, some request's next draft is nearly always likelier than any runner-up.
TREE_ROWS, TREE_TOKENS = 16, 256


class Source(NamedTuple):
    """A model that drafts."""

    estimates: SourceEstimates
    # Whether the round itself runs it, after the last verdict. Otherwise it is asked over the link.
    in_round: bool = False
    shares_device: bool = False  # whether the target's device spends the time that it takes
    share: float = 1.0  # of the batch, that it drafts for
    idle: bool = False  # whether it has no users of its own
    is_head: bool = False  # then it reads no prompts, and can draft for any request at any time
    in_blocks: bool = False  # whether one pass drafts to any depth
    deepest: int = MAX_DEPTH
    kept: float = math.inf  # the most tokens of a prompt that it reads
    window: float = math.inf  # its context length
    room: float = math.inf  # the most that all its sessions can hold

    def effort(
        self, cost: CostCurve, depth: Any, requests: Any, outcomes: Any = 1
    ) -> tuple[Any, Any, Any]:
        """A job as `JobTime` takes it: its steps, its requests, and each one's tokens in a step."""
        if not self.in_blocks:
            return depth, requests, outcomes
        # Its layers are like the target's, so its time grows with its tokens as a step's does.
        # Timing one size of block could never show that, and the plan would drift to deeper ones.
        tokens = np.multiply(requests, np.add(depth, 1))
        return np.greater(depth, 0) * cost.smooth(tokens) / cost(1), 0, 0


class Situation(NamedTuple):
    batch: int
    depth: int  # the most drafts that a model may give a request
    sources: Sequence[Source]
    paused: bool
    may_switch: bool = True  # between drafting and a pause. `Planning` says when


class Job(NamedTuple):
    """What to draft ahead: so many drafts after each of so many outcomes of a verification."""

    depth: int = 0
    outcomes: int = 0
    step_seconds: float = 0.0  # the shortest step that leaves time for it


class Plan(NamedTuple):
    """How the coming rounds are to be run. By default, nothing drafts."""

    looks_up: bool = False  # whether lookups draft, if the settings allow them
    trees: bool = False  # whether a round with few requests may verify trees

    # For a model that the round runs: how many requests it drafts for, and how deep.
    in_round_requests: float = 0
    in_round_depth: int = 0

    # For remote drafters.
    sessions: float = 0  # the most
    ahead: Job = Job()
    longer_jobs: Sequence[Job] = ()  # for steps with a prefill, the shortest first
    waits_for_ahead: bool = True
    lag: int = 0  # if not, how many rounds are expected to go on without the reply
    valid_share: float = 1.0  # of the requests, that are expected to have a valid branch
    repair_depth: int = 0  # with 0, a round goes on without the drafts that it lacks
    tolerated: int = 0  # so many requests may lack drafts before a round waits for a repair

    # Drafting for one request, that a round waits for, may stop below this chance.
    least_chance: float = 0.0
    # A request is drafted for only if this many tokens are to come, for each that must be read.
    least_to_come: float = 0.0
    # The tokens a second that the plan expects. A draft is verified only if it beats this rate.
    rate: float = 0.0
    # The share of the time that drafting is expected to save. It is negative if drafting loses.
    gain: float = 0.0
    shortest_step: float = 0.0  # a quicker step would only wait longer for the drafts made ahead
    probe_after: float = math.inf  # seconds of steps in which a source has had no job
    holds_for: int = 1  # rounds at most
    choices: PolicyChoices = PolicyChoices()

    def job_beside(self, step_seconds: float) -> Job:
        fitting = (job for job in reversed(self.longer_jobs) if job.step_seconds <= step_seconds)
        return next(fitting, self.ahead)


Policy = Callable[[Estimates, Situation], Plan]
