"""What a target tells its operator about its rounds and its policy's choices."""

import msgspec


class Judged(msgspec.Struct, gc=False):
    """One request's drafts in a round, up to the first that was wrong."""

    request: int
    confidences: list[float]
    missed: bool


class Round(msgspec.Struct, omit_defaults=True):
    """One step of a target. Times are in seconds, and `launched` is on a clock of its own."""

    launched: float
    verify: float
    batch: int  # requests that got tokens
    tokens: int  # in the step: drafts and prefill included
    committed: int = 0
    drafts: int = 0
    mode: str = "plain"
    wait: float = 0.0  # from the last verdict to this launch
    rolled_back: int = 0
    repaired: int = 0  # requests that it waited for
    repair_depth: int = 0
    repair: float = 0.0  # the drafter's time on that
    ahead_depth: int = 0  # of the drafts that were made for it during the last round
    outcomes: int = 0
    ahead: float = 0.0  # the drafter's time on those
    judged: list[Judged] = []  # a sample


class Choices(msgspec.Struct):
    """What the policy last chose, and the estimates behind it."""

    plan: str = ""
    reason: str = ""
    chosen: dict[str, float] = {}
    speedups: dict[str, float] = {}  # that it expects of each plan
    estimates: dict[str, float] = {}
