"""What a plan found, and what follows from it. docs/bench.md has the format."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from spectre.planner.load import Load
from spectre.planner.prices import Prices

NO_GAIN = 1.03  # a speed-up under this is too small to be worth a drafter
# A drafter is said to carry its targets if each keeps this share of a dedicated drafter's gain.
CARRIED = 0.75

# No drafts; a draft model on each target's GPU; a remote drafter for each target; and a remote
# drafter that has several targets, or users of its own.
Kind = Literal["none", "private", "dedicated", "shared"]


class Demand(msgspec.Struct):
    rate: float  # requests a second, to the whole fleet
    token_seconds: float  # the most that the mean TPOT may be


class Arrangement(msgspec.Struct):
    """One way to run the fleet. Times are in seconds."""

    kind: Kind
    round_trip: float | None
    targets_each: int
    targets: int
    drafters: int
    gpus: float
    speedup: float | None  # of a target. None if plain decoding cannot meet the TPOT at all
    target_throughput: float  # of the whole fleet
    accepted_length: float
    drafter_busy: float | None
    native_token: float | None
    native_first_token: float | None
    benefit: float
    benefit_unlinked: float  # of the same GPUs and traffic, if nothing were lent
    concurrency: int | None = None  # of each target
    token_seconds: float | None = None  # the mean TPOT


class Plan(msgspec.Struct):
    version: Literal[1]
    load: Load
    prices: Prices
    arrangements: list[Arrangement]
    profile: str = ""  # its description
    round_trips: list[float] = []
    demand: Demand | None = None
    complete: bool = True  # False if time ran out before every arrangement was tried

    def by_round_trip(self) -> dict[float, list[Arrangement]]:
        """The arrangements to choose from, for a drafter at each distance."""
        trips = [*self.round_trips, *(each.round_trip for each in self.arrangements)]
        return {
            trip: [each for each in self.arrangements if each.round_trip in (None, trip)]
            for trip in trips
            if trip is not None
        } or {self.load.round_trip: self.arrangements}

    def advice(self) -> Iterator[str]:
        for trip, found in self.by_round_trip().items():
            away = f"At a round trip of {1000 * trip:g} ms"
            if self.demand:
                yield f"{away}, {_smallest_fleet(found, self.demand)}"
            elif found:
                yield f"{away}, {_highest_benefit(found)}"
                if self.complete or found[-1].drafters:
                    yield _carried(found)
        if not self.complete:
            yield "Time ran out, so remote drafters were tried only as far as they are shown."


def _count(number: float, thing: str) -> str:
    return f"{number:,g} {thing}{'' if number == 1 else 's'}"


def _fleet(each: Arrangement) -> str:
    targets = _count(each.targets, "target")
    if each.drafters:
        sharing = f"{each.targets_each} to a drafter" if each.targets_each > 1 else "one each"
        return f"{targets} and {_count(each.drafters, 'remote drafter')} ({sharing})"
    drafts = "one-GPU speculation (--draft-model)" if each.kind == "private" else "no drafter"
    return f"{targets} with {drafts}"


def _smallest_fleet(found: list[Arrangement], demand: Demand) -> str:
    limit = f"a TPOT of {1000 * demand.token_seconds:g} ms"
    if not found:
        return f"no arrangement reaches {limit}, even with one request on each target."
    best = min(found, key=lambda each: (each.gpus, -each.target_throughput))
    sentences = [
        f"a demand of {_count(demand.rate, 'request')} a second at {limit} takes "
        f"{_count(best.gpus, 'GPU')}: {_fleet(best)}."
    ]
    for kind, name in (("none", "Plain decoding"), ("private", "One-GPU speculation")):
        other = next((each for each in found if each.kind == kind), None)
        if other and other is not best:
            saved = other.gpus - best.gpus
            outcome = f", so this saves {saved:,g}" if saved else " too"
            sentences.append(f"{name} takes {other.gpus:,g}{outcome}.")
        elif not other:
            is_slower = kind == "private" and found[0].kind == "none"
            sentences.append(f"{name} {'does not pay' if is_slower else 'cannot reach that TPOT'}.")
    return " ".join(sentences)


def _highest_benefit(found: list[Arrangement]) -> str:
    best = max(found, key=lambda each: max(each.benefit, each.benefit_unlinked))
    if best.benefit_unlinked > best.benefit:
        fleet = f"{_count(best.targets, 'target')} and {_count(best.drafters, 'small model')}"
        return f"the benefit is highest with {fleet}, and nothing lent."
    return f"the benefit is highest with {_fleet(best)}."


def _carried(found: list[Arrangement]) -> str:
    remote = [each for each in found if each.drafters]
    gain = (remote[0].speedup or 0) - 1 if remote else 0
    if 1 + gain < NO_GAIN:
        return "A remote drafter does not pay in this fleet."
    has_users = any(each.native_token for each in remote)
    carried = [each for each in remote[has_users:] if (each.speedup or 0) - 1 >= CARRIED * gain]
    if not carried:
        return "A drafter with these users of its own has too little time to lend."
    most = "at least" if carried[-1] is remote[-1] else "up to"
    return (
        f"One drafter carries {most} {_count(carried[-1].targets_each, 'target')}, each with "
        f"{CARRIED:.0%} or more of what a dedicated one would add."
    )
