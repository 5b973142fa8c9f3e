"""What a policy decides, and the paper's three. The names and symbols are the paper's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from spectre.core.messages import Branch


class Outlook(NamedTuple):
    """What is known after a verdict. None stands for an estimate with no recent sample."""

    batch: int
    live: int  # requests whose drafter can be waited for
    rolled_back: int  # those of them that have no valid drafts
    offers: Sequence[Branch]  # the valid drafts of the others
    verify: float  # T_T
    repair: float | None  # (γ−1)·T_D: the draft steps and one round trip
    length: float | None  # L


class Verdict(NamedTuple):
    """A finished round. The lists have an entry for each request."""

    offers: Sequence[Branch]
    verified: Sequence[int]
    committed: Sequence[list[int]]
    drafted_ahead: bool


class Policy:
    """Verifies every draft that it has, at one fixed depth."""

    drafts_ahead = False
    max_sessions = math.inf

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def ahead_depth(self) -> int:
        """How many drafts to ask for during the verification that is starting."""
        return self.depth if self.drafts_ahead else 0

    def repair_depth(self, outlook: Outlook) -> int:
        """How many drafts to wait for, for each request that has none. 0 goes on at once."""
        raise NotImplementedError

    def select(self, offers: Sequence[Branch]) -> list[int]:
        """How many of each request's drafts to verify."""
        return [len(offer.drafts) for offer in offers]

    def replied(self, depth: int, seconds: float, working: float, *, ahead: bool) -> None:
        """A round could have waited `seconds` for a reply, which took the drafter `working`."""

    def learn(self, verdict: Verdict, now: float) -> None:
        """Told of every round."""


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


def threshold(verify: float, repair: float, length: float) -> float:
    """r*: the share of rollbacks above which waiting for repairs beats going on."""
    if length <= 1:
        return math.inf
    return repair * length / ((verify + repair) * (length - 1))
