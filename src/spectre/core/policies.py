"""When a round waits for drafts. The names and symbols are the paper's."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Outlook(NamedTuple):
    """Live estimates. None stands for one that has no recent sample."""

    verify: float  # T_T
    repair: float | None  # (γ−1)·T_D: the draft steps and one round trip
    length: float | None  # L


def threshold(verify: float, repair: float, length: float) -> float:
    """r*: the share of rollbacks above which waiting for repairs beats going on."""
    if length <= 1:
        return math.inf
    return repair * length / ((verify + repair) * (length - 1))


@dataclass(frozen=True)
class Ordinary:
    """Waits for fresh drafts before every verification."""

    depth: int
    drafts_ahead = False

    def waits(self, rolled_back: float, outlook: Outlook) -> bool:
        return True


@dataclass(frozen=True)
class Parallel:
    """Drafts during verification. A request that rolls back rides a round with no drafts."""

    depth: int
    drafts_ahead = True

    def waits(self, rolled_back: float, outlook: Outlook) -> bool:
        return False


@dataclass(frozen=True)
class Hybrid:
    """Drafts during verification, and waits for repairs when r > r*."""

    depth: int
    drafts_ahead = True

    def waits(self, rolled_back: float, outlook: Outlook) -> bool:
        if not outlook.repair or outlook.length is None:
            return True  # only a repair can supply the missing estimates
        return rolled_back > threshold(outlook.verify, outlook.repair, outlook.length)


Policy = Ordinary | Parallel | Hybrid
POLICIES: dict[str, type[Policy]] = {"ordinary": Ordinary, "parallel": Parallel, "hybrid": Hybrid}
