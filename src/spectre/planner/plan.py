"""Compares the ways of arranging a fleet: no drafter, dedicated ones, and shared ones."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from spectre.planner.fleet import Load, simulate
from spectre.planner.prices import Prices
from spectre.planner.profile import Profile

TARGETS_EACH = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the numbers of targets tried on one drafter
NO_GAIN = 1.03  # a speed-up under this is too small to be worth a drafter
# A drafter is said to carry its targets if each keeps this share of a dedicated drafter's gain.
CARRIED = 0.75
MAX_REQUESTS = 2048  # of all one drafter's targets; four times its default limit of sessions


class Arrangement(msgspec.Struct):
    """A fleet of equal groups, each of one drafter and its targets. Times are in seconds."""

    kind: str
    round_trip: float | None
    targets_each: int
    targets: int
    drafters: int
    gpus: float
    speedup: float
    target_throughput: float  # of the whole fleet
    accepted_length: float
    drafter_busy: float | None
    native_token: float | None
    native_first_token: float | None
    benefit: float
    benefit_unlinked: float  # of the same GPUs and traffic, if nothing were lent


def arrangements(
    profile: Profile, load: Load, round_trips: list[float], prices: Prices, gpus: int
) -> Iterator[Arrangement]:
    """Groups do not affect each other, so one is simulated for the whole fleet."""
    alone = simulate(profile, replace(load, policy="off"), 1)
    plain = alone.target.overall

    def arrange(kind: str, own: Load, each: int) -> Arrangement:
        found = alone if kind == "none" else simulate(profile, own, each)
        lends, native = kind != "none", kind != "dedicated" and load.native_rate > 0
        group_gpus = each * prices.target_gpus + prices.drafter_gpus * lends
        groups, group_rate = int(gpus // group_gpus), found.target.overall * each
        unlinked_native_rate = alone.native_rate if kind == "shared" else 0
        return Arrangement(
            kind=kind,
            round_trip=own.round_trip if lends else None,
            targets_each=each,
            targets=groups * each,
            drafters=groups if lends else 0,
            gpus=groups * group_gpus,
            speedup=found.target.overall / plain,
            target_throughput=groups * group_rate,
            accepted_length=found.target.length,
            drafter_busy=found.lent if lends else None,
            native_token=found.native_token if native else None,
            native_first_token=found.native_first if native else None,
            benefit=prices.benefit(group_rate, found.native_rate * lends, group_gpus),
            benefit_unlinked=prices.benefit(plain * each, unlinked_native_rate, group_gpus),
        )

    yield arrange("none", load, 1)
    for round_trip in round_trips:
        own = replace(load, round_trip=round_trip)
        fitting = [
            each for each in TARGETS_EACH if each * prices.target_gpus + prices.drafter_gpus <= gpus
        ]
        if fitting:
            yield arrange("dedicated", replace(own, native_rate=0), 1)
        for each in fitting:
            if each > 1 and each * load.concurrency > MAX_REQUESTS:
                break
            yield (shared := arrange("shared", own, each))
            if shared.speedup < NO_GAIN:
                break


def advice(found: list[Arrangement]) -> Iterator[str]:
    for dedicated in (each for each in found if each.kind == "dedicated"):
        away, gain = f"At {1000 * (dedicated.round_trip or 0):g} ms", dedicated.speedup - 1
        shared = [
            each
            for each in found
            if each.kind == "shared" and each.round_trip == dedicated.round_trip
        ]
        carried = [each for each in shared if each.speedup - 1 >= CARRIED * gain]
        if dedicated.speedup < NO_GAIN:
            yield f"{away}, drafts do not pay."
        elif not carried:
            yield f"{away}, a drafter with these users of its own has too little time to lend."
        else:
            most = "at least" if carried[-1] is shared[-1] else "up to"
            yield (
                f"{away}, one drafter carries {most} {carried[-1].targets_each} "
                f"{'target' if carried[-1].targets_each == 1 else 'targets'}, each with "
                f"{CARRIED:.0%} or more of what a dedicated one would add."
            )
    best = max(found, key=lambda each: each.benefit)
    how = {"none": "no drafter", "dedicated": "dedicated drafters"}.get(
        best.kind, f"{best.targets_each} to a drafter"
    )
    yield f"The benefit is highest with {how}: ${best.benefit:.4f} in 1000 s for each GPU."
