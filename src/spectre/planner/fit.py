"""From the rounds that two servers recorded to a profile."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from spectre.errors import SetupError
from spectre.planner.profile import Profile, StepTimes
from spectre.speculation.arrays import Floats
from spectre.speculation.journal import WARM_UP, Judged, Round

MAX_POSITIONS, MIN_POSITIONS = 16_384, 16
# A target never learns where a drafter ranked a token that it missed. These are the shares of
# second, third, fourth and any later place for SmolLM2-135M against 1.7B.
MISS_RANKS = (0.44, 0.15, 0.08, 0.33)
# A busy step's rows, context, prefill and attended pairs. A term that the rounds leave open
# stays near zero at these sizes.
LARGE = np.array([1, 128, 65_536, 2048, 4e6])
CPU_LARGEST_STEP = 64


def _solve(terms: Floats, wanted: Floats, doubt: float) -> Floats:
    """Least squares that prefers small coefficients, and gives outliers little say."""
    weights = np.ones(len(wanted))
    for _ in range(6):
        weighted = terms * weights[:, None] / weights.sum()
        solution = np.linalg.solve(
            weighted.T @ terms + doubt * np.eye(terms.shape[1]), weighted.T @ wanted
        )
        errors = np.abs(terms @ solution - wanted)
        weights = 1 / np.maximum(errors / (3 * np.median(errors) + 1e-9), 1)
    return np.asarray(solution)


def fit_steps(rounds: Sequence[Round]) -> StepTimes:
    curve = {each.tokens: each.seconds for each in rounds if each.mode == WARM_UP}
    steps = [each for each in rounds if each.mode != WARM_UP]
    if not curve or not steps:
        raise SetupError("A server recorded no steps, so there is no profile to save")
    times = StepTimes(curve, queued=max(curve) > CPU_LARGEST_STEP)
    cost = times.cost_curve()
    base, unit = cost.exact([each.tokens for each in steps]), cost(int(LARGE[1]))
    sizes = np.array([(1, r.rows, r.context, r.prefill, r.attended) for r in steps]) / LARGE
    terms = np.column_stack([base, sizes * unit]) / base[:, None]
    took = np.array([each.seconds / each.steps for each in steps])
    growth, *prices = _solve(terms, took / base - 1, 1e-4)
    times.scale = max(1 + float(growth), 0.01)
    prices = (np.array(prices) * unit / LARGE).tolist()
    times.fixed, times.per_row, times.per_context, times.per_prefill, times.per_attended = prices
    return times


def _fit_host(times: StepTimes, samples: list[tuple[int, float]]) -> None:
    if samples:
        rows, seconds = np.array(samples).T
        terms = np.column_stack([np.ones(len(rows)), rows / LARGE[1]])
        host, per_row = np.maximum(_solve(terms, seconds, 1e-3), 0).tolist()
        times.host, times.host_per_row = host, per_row / LARGE[1].item()


def _answers(rounds: Sequence[Round]) -> Iterable[list[Judged]]:
    """A request that rolls back commits a token that no draft met, most often in a hard passage.

    Its next draft stands in for that one, or the drafter would look better than it is.
    """
    requests: dict[int, list[Judged]] = {}
    for before, each in itertools.pairwise([Round(), *rounds]):
        drafted = {judged.request for judged in before.judged}
        for judged in each.judged:
            key, confidences = judged.request, judged.confidences
            if before.rolled_back and key in requests and key not in drafted:
                missed = judged.missed and len(confidences) == 1
                requests[key].append(Judged(key, confidences[:1], missed))
            requests.setdefault(key, []).append(judged)
    return requests.values()


def _agreement(runs: Sequence[Sequence[Round]]) -> tuple[list[int], list[float]]:
    """Each request's drafts stay together, because acceptance comes in runs."""
    answers = [answer for rounds in runs for answer in _answers(rounds)]
    rng = np.random.default_rng(0)
    rank: list[int] = []
    confidence: list[float] = []
    for judged in (judged for at in rng.permutation(len(answers)) for judged in answers[at]):
        last = 1 + int(rng.choice(len(MISS_RANKS), p=MISS_RANKS)) if judged.missed else 0
        rank += [0] * (len(judged.confidences) - 1) + [last]
        confidence += (round(each, 2) for each in judged.confidences)
    return rank[:MAX_POSITIONS], confidence[:MAX_POSITIONS]


def fit_profile(
    description: str, runs: Sequence[Sequence[Round]], lent: Sequence[Round]
) -> Profile:
    """Each of `runs` is an unbroken stretch of the target's rounds. `lent` are the drafter's."""
    rounds = [each for run in runs for each in run]
    target, drafter = fit_steps(rounds), fit_steps(lent)
    rank, confidence = _agreement(runs)
    if len(rank) < MIN_POSITIONS:
        raise SetupError("Too few drafts were verified to save a profile")
    gaps = [
        (each.rows, each.ended - each.seconds - before.ended - each.repair)
        for run in runs
        for before, each in itertools.pairwise(run)
        if each.mode in ("ordinary", "parallel") and each.ahead < before.seconds * 0.8
    ]
    _fit_host(target, gaps)
    cost, delays = drafter.cost_curve(), []
    for each in rounds:
        if (rows := each.repaired) and each.repair and not each.ahead_depth * each.prefill:
            context = each.context * rows // each.rows
            step = Round(rows=rows, context=context, attended=context)
            delays.append(
                (rows, each.repair - each.repair_depth * drafter.seconds(cost(rows), step))
            )
    _fit_host(drafter, delays)
    largest = max(each.batch for each in rounds)
    return Profile(1, description, largest, target, drafter, rank, confidence)
