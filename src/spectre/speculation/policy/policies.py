"""What a policy decides, and the paper's three. The names and symbols are the paper's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from spectre.protocol.messages import Branch
from spectre.speculation.journal import Choices
from spectre.speculation.policy.estimates import CostCurve


class Ahead(NamedTuple):
    """What to have drafted during a verification."""

    depth: int
    outcomes: int


NOT_AHEAD = Ahead(0, 0)


class Job(NamedTuple):
    """What one message asked of a drafter."""

    sessions: int
    depth: int
    outcomes: int


class Step(NamedTuple):
    batch: int
    tokens: int
    prefill: int  # of those
    seconds: float
    ahead: Ahead
    host: float | None  # the rest of its round, waits for drafts aside; None after a pause
    drafted: bool


class Outlook(NamedTuple):
    """What is known after a verdict. None stands for an estimate with no recent sample."""

    batch: int
    live: int  # requests whose drafter can be waited for
    rolled_back: int  # those of them that have no valid drafts
    verify: float  # T_T
    repair: float | None  # (γ−1)·T_D: the draft steps and one round trip
    length: float | None  # L


class Verdict(NamedTuple):
    """A finished round. The lists have an entry for each request."""

    offers: Sequence[Branch]
    verified: Sequence[int]
    committed: Sequence[list[int]]
    ahead: Ahead
    answered: int = 0  # requests that had drafts made ahead
    foreseen: int = 0  # those of them whose drafts fitted the verdict


class Policy:
    """Verifies every draft that it has, at one fixed depth."""

    drafts_ahead = uses_late_replies = False

    def __init__(self, depth: int, cost: CostCurve) -> None:
        self.depth, self.cost = depth, cost
        self.choices = Choices()

    @property
    def max_sessions(self) -> float:
        return math.inf

    def shares_device(self, *, overlaps: bool) -> None:
        """Told when the only drafter is a private one."""

    def expect(self, requests: int) -> None:
        """Told how many have been admitted, before any of them gets a session."""

    def worth_a_session(self, tokens: int, generated: int, room: int) -> bool:
        return True

    def finished(self, generated: int) -> None:
        """Told of every request that ends."""

    def ahead(self) -> Ahead:
        """What to ask for during the verification that is starting."""
        return Ahead(self.depth, 1) if self.drafts_ahead else NOT_AHEAD

    def repair_depth(self, outlook: Outlook) -> int:
        """How many drafts to wait for, for each request that has none. 0 goes on at once."""
        raise NotImplementedError

    def least_confidence(self) -> float:
        """Below which a lone request's repair is not worth another step. 0 keeps its depth."""
        return 0.0

    def select(self, offers: Sequence[Branch], *, prefill: bool) -> list[int]:
        """How many of each request's drafts to verify."""
        return [len(offer.drafts) for offer in offers]

    def replied(self, job: Job, seconds: float, working: float) -> None:
        """A round could have waited `seconds` for a reply, which took the drafter `working`."""

    def expected_seconds(self, tokens: int) -> float:
        """Of the step that is starting."""
        return self.cost(tokens)

    def timed(self, step: Step) -> None:
        if not step.prefill:
            self.cost.add(step.tokens, step.seconds)

    def learn(self, verdict: Verdict) -> None:
        """Told of every round."""


class Off(Policy):
    """Opens no session."""

    @property
    def max_sessions(self) -> float:
        return 0

    def repair_depth(self, outlook: Outlook) -> int:
        return 0


class Ordinary(Policy):
    """Waits for fresh drafts before every verification."""

    def repair_depth(self, outlook: Outlook) -> int:
        return self.depth


class Parallel(Policy):
    """Drafts during verification. A request that rolls back rides a round with no drafts."""

    drafts_ahead = True

    def repair_depth(self, outlook: Outlook) -> int:
        return 0


class Hybrid(Policy):
    """Drafts during verification, and waits for repairs when r > r*."""

    drafts_ahead = True

    def repair_depth(self, outlook: Outlook) -> int:
        if outlook.repair is None or outlook.length is None:
            return self.depth  # only a repair can supply the missing estimates
        r = outlook.rolled_back / outlook.live
        return self.depth if r > threshold(outlook.verify, outlook.repair, outlook.length) else 0


FIXED = {"off": Off, "ordinary": Ordinary, "parallel": Parallel, "hybrid": Hybrid}


def threshold(verify: float, repair: float, length: float) -> float:
    """r*: the share of rollbacks above which waiting for repairs beats going on."""
    if length <= 1:
        return math.inf
    return repair * length / ((verify + repair) * (length - 1))
