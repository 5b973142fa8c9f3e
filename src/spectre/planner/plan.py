"""Compares the ways of arranging a fleet: with no drafts, or with a drafter near or far."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from spectre.errors import SetupError
from spectre.planner.fleet import Effort, Prediction, simulate
from spectre.planner.load import Load
from spectre.planner.prices import Prices
from spectre.planner.profile import Profile
from spectre.planner.results import CARRIED, NO_GAIN, Arrangement, Demand, Kind, Plan

REMOTE = "dedicated", "shared"  # the kinds whose drafter has a GPU of its own
TARGETS_EACH = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the numbers of targets tried on one drafter
MAX_REQUESTS = 2048  # of all one drafter's targets; four times its default limit of sessions
# A simulation that has its least number of rounds ends after this many events, or about 2 s.
MOST_EVENTS = 10_000
# The search for the largest concurrency that meets a TPOT starts here, takes at most so many
# simulations, and is content with a TPOT that is this share of the limit.
FIRST_CONCURRENCY, SEARCH_STEPS, NEAR_LIMIT = 32, 7, 0.96
SATURATED = 0.97  # a drafter that lends this share of its time can draft for no larger batch


class Group(NamedTuple):
    """A drafter and its targets, or a target by itself. Groups do not affect each other."""

    kind: Kind
    load: Load
    targets: int
    found: Prediction

    @property
    def rate(self) -> float:
        """Tokens a second of each target."""
        return self.found.target.overall

    @property
    def drafters(self) -> int:
        return int(self.kind in REMOTE)


@dataclass
class Planner:
    """With a `demand`, the load's concurrency is an upper limit, and `gpus` has no effect."""

    profile: Profile
    load: Load
    round_trips: Sequence[float]
    prices: Prices
    gpus: int
    demand: Demand | None = None
    deadline: float = math.inf  # on time.monotonic
    say: Callable[[str], None] = lambda stage: None

    def plan(self) -> Plan:
        try:
            plain = self._settle("none", replace(self.load, policy="off"), 1, FIRST_CONCURRENCY)
            start = plain.load.concurrency if plain else FIRST_CONCURRENCY
            private = self._settle("private", replace(self.load, native_rate=0), 1, start)
        except TimeoutError:
            raise SetupError(
                "This load takes too long to simulate. Lower --native-rate or --concurrency"
            ) from None
        groups, complete = list(filter(None, [plain, private])), True
        start = private.load.concurrency if private else start
        remote = [
            self._remote(trip, plain.rate if plain else 0, start) for trip in self.round_trips
        ]
        try:
            # The round trips take turns, so that each has its simplest groups if time runs out.
            for turn in itertools.zip_longest(*remote):
                groups += filter(None, turn)
        except TimeoutError:
            complete = False
        found = [self._arrange(group, groups) for group in groups]
        if self.load.policy == "auto":
            # Such a drafter is too busy, slow or far away to be of use, so it is no option.
            found = [each for each in found if each.speedup is None or each.speedup >= 1]
        return Plan(
            1, self.load, self.prices, found, self.profile.description, list(self.round_trips),
            self.demand, complete,
        )  # fmt: skip

    def _remote(self, round_trip: float, plain: float, start: int) -> Iterator[Group]:
        """Gives one drafter more and more targets, until that no longer helps."""
        load, last = replace(self.load, round_trip=round_trip), None
        if not (dedicated := self._settle("dedicated", replace(load, native_rate=0), 1, start)):
            return
        yield dedicated
        for targets in TARGETS_EACH[0 if load.native_rate else 1 :]:
            before = last or dedicated
            too_many = targets > 1 and targets * before.load.concurrency > MAX_REQUESTS
            if too_many or before.rate < NO_GAIN * plain:
                return
            if self.demand and self._needed(before) <= before.targets < targets:
                return
            if not (shared := self._settle("shared", load, targets, before.load.concurrency)):
                return
            yield (last := shared)
            has_peaked = targets > 1 and self._rate_a_gpu(shared) < self._rate_a_gpu(before)
            is_carried = shared.rate - plain >= CARRIED * (dedicated.rate - plain)
            if has_peaked and (self.demand or not is_carried):
                return

    def _group_gpus(self, targets: int, drafters: int) -> float:
        return targets * self.prices.target_gpus + drafters * self.prices.drafter_gpus

    def _rate_a_gpu(self, group: Group) -> float:
        return group.rate * group.targets / self._group_gpus(group.targets, group.drafters)

    def _needed(self, group: Group) -> int:
        """How many such targets meet the demand."""
        assert self.demand
        return math.ceil(self.demand.rate * self.load.answer / group.rate)

    def _settle(self, kind: Kind, load: Load, targets: int, start: int) -> Group | None:
        """The group at the concurrency that it would run at. None if it cannot be used."""

        def at(concurrency: int) -> Group:
            if time.monotonic() > self.deadline:
                raise TimeoutError
            own = replace(load, concurrency=concurrency)
            away = f", {1000 * load.round_trip:g} ms away" * (kind in REMOTE)
            self.say(f"Simulating {kind}{away}: {targets} × {concurrency} requests at a time")
            effort = Effort(MOST_EVENTS, self.deadline)
            found = simulate(self.profile, own, targets, effort, private=kind == "private")
            return Group(kind, own, targets, found)

        if self.demand:
            return largest_within(self.demand.token_seconds, at, start, load.concurrency)
        fits = self._group_gpus(targets, kind in REMOTE) <= self.gpus
        return at(load.concurrency) if fits else None

    def _arrange(self, group: Group, groups: list[Group]) -> Arrangement:
        plain = groups[0] if groups[0].kind == "none" else None
        # What a target does with no remote drafter.
        alone = max((each.rate for each in groups if not each.drafters), default=0)
        if self.demand:
            targets, others = self._needed(group), 0
            drafters = math.ceil(targets / group.targets) * group.drafters
            gpus = self._group_gpus(targets, drafters)
        else:
            # The GPUs that make no whole group serve too, so that every row has the same fleet.
            count, spare = divmod(self.gpus, self._group_gpus(group.targets, group.drafters))
            targets, drafters = int(count) * group.targets, int(count) * group.drafters
            others, gpus = int(spare // self.prices.target_gpus), self.gpus
        found, rate = group.found, targets * group.rate + others * alone
        has_users = group.load.native_rate > 0
        native_alone = (plain.found if plain else found).native_rate * drafters * has_users
        unlinked = (targets + others) * alone if drafters else rate
        return Arrangement(
            kind=group.kind,
            round_trip=group.load.round_trip if drafters else None,
            targets_each=group.targets,
            targets=targets + others,
            drafters=drafters,
            gpus=self._group_gpus(targets + others, drafters),
            speedup=group.rate / plain.rate if plain else None,
            target_throughput=rate,
            accepted_length=found.target.length,
            drafter_busy=found.lent if drafters else None,
            native_token=found.native_token if has_users else None,
            native_first_token=found.native_first if has_users else None,
            benefit=self.prices.benefit(rate, found.native_rate * drafters, gpus),
            benefit_unlinked=self.prices.benefit(unlinked, native_alone, gpus),
            concurrency=group.load.concurrency,
            token_seconds=found.token_seconds,
        )


def largest_within(limit: float, at: Callable[[int], Group], start: int, most: int) -> Group | None:
    """Searches for the concurrency with the most throughput at a TPOT within the limit."""
    within: dict[int, Group] = {}
    beyond: dict[int, float] = {}
    concurrency, aim = min(start, most), limit * (1 + NEAR_LIMIT) / 2
    for _ in range(SEARCH_STEPS):
        group = at(concurrency)
        if (seconds := group.found.token_seconds) > limit:
            beyond[concurrency] = seconds
        else:
            within[concurrency] = group
            if group.found.lent > SATURATED:
                break
        low, high = max(within, default=0), min(beyond, default=most + 1)
        if NEAR_LIMIT * limit <= seconds <= limit or high - low <= max(1, (1 - NEAR_LIMIT) * low):
            break
        if within and beyond:
            least = within[low].found.token_seconds
            share = (aim - least) / (beyond[high] - least)
            # A TPOT is a little noisy, and guesses close to one end would only creep along.
            guess = low + (high - low) * min(max(share, 0.15), 0.85)
        else:
            # TPOT grows more slowly than the batch, and hardly at all while it is memory-bound.
            factor = (aim / seconds) ** 2
            guess = concurrency * (
                max(factor, 1.25) if within else min(factor, 0.75 ** len(beyond))
            )
        concurrency = min(max(round(guess), low + 1), high - 1)
    return max(within.values(), key=lambda group: group.rate, default=None)
