"""The default policy: of all the ways to draft, the one that commits most tokens a second."""

import math
from collections.abc import Sequence

import numpy as np

from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.contention import Sharing
from spectre.speculation.policy.estimates import PROBE_ROUNDS, Estimates
from spectre.speculation.policy.explanation import explain
from spectre.speculation.policy.forecast import SPARE_TIME_SHARE, Forecast, Rounds, Ways
from spectre.speculation.policy.plan import LongerJob, Plan, Situation

OUTCOMES = (1, 2, 3, 4, 6, 8, 16)  # the numbers of branches that are weighed
# Of the ways within this share of the best, the one that asks least of the drafter is taken,
# because a drafter has users of its own.
NEAR_BEST = 0.005
# Drafting has small costs that the forecast leaves out, so it pauses under the first speed-up.
# Resuming costs the drafter a prefill for each request, so that takes the second.
PAUSE_BELOW, RESUME_ABOVE = 1.02, 1.06
# A probe drafts this deep. Probes take at most this share of the time, and this long between them.
PROBE_DEPTH, PROBE_SHARE, LEAST_PROBE_GAP = 2, 0.01, 2.0
# A plan takes a few milliseconds to make, so it may hold for these rounds or seconds, if longer.
PLAN_ROUNDS, PLAN_SECONDS = 8, 0.25
# A step counts as longer than usual only beyond this share of the usual time.
LEAST_SPARE = 0.25
# The best repair is worked out for this many different numbers of requests that lack drafts.
REPAIR_POINTS = 16


def auto(estimates: Estimates, situation: Situation, outcomes: Sequence[int] = OUTCOMES) -> Plan:
    """A lookup costs nothing to ask, so it needs no plan: each round prices what it has found."""
    if not situation.sources:
        return Plan(most_sessions=0, looks_up=True, choices=PolicyChoices("lookup", "no_drafter"))
    return _plan_for_drafters(estimates, situation, outcomes)._replace(looks_up=True)


def _plan_for_drafters(estimates: Estimates, situation: Situation, outcomes: Sequence[int]) -> Plan:
    may_wait = estimates.stepping.may_wait
    if not any(source.estimates.timed for source in situation.sources):
        first = _waiting_probe(situation) if may_wait else _ahead_probe(situation, PROBE_DEPTH)
        return first._replace(choices=PolicyChoices("wait" if may_wait else "ahead", "measuring"))

    forecast = Forecast(estimates, situation)
    takes_turns = estimates.contention.sharing is Sharing.TAKES_TURNS
    ways = _ways(forecast, () if takes_turns else outcomes, may_wait=may_wait)
    rounds = forecast.averages(ways)
    rates, plain_rate = rounds.tokens / rounds.seconds, situation.batch / forecast.plain_round
    near_best = rates >= (1 - NEAR_BEST) * rates.max()
    best = int(np.where(near_best, forecast.ahead_work(ways), np.inf).argmin())
    way, rate = ways.take([best]), float(rates[best])

    # On a shared device, the target also pays for the drafter's prefill of each new session. The
    # two models' prefills are in about the ratio of their single steps.
    draft_step = float(forecast.repair_work(2, 1) - forecast.repair_work(1, 1))
    ratio = min(draft_step / estimates.cost(1), 1)
    prefill_price = estimates.cost.per_token * ratio * estimates.contention.shares_device
    plan = Plan(most_sessions=0)
    if pays := _pays(rate, plain_rate, prefill_price, estimates, situation):
        plan = _following(forecast, estimates, situation, way, rate)
        time_is_free = forecast.fills_pauses and not estimates.contention.shares_device
        if plan.ahead_depth and plan.waits_for_ahead and time_is_free:
            step = float(estimates.cost.smooth(situation.batch + rounds.drafts[best]))
            plan = plan._replace(longer_jobs=_longer_jobs(forecast, ways, way, step, rate))
        # A prefill is a sure cost and the saving only a forecast, so it gets the wider margin.
        saving = max(1 / (RESUME_ABOVE * plain_rate) - 1 / rate, 1e-12)
        plan = plan._replace(least_to_come=prefill_price / saving)
    name = ("ahead" if plan.ahead_depth else "wait") if pays else "rest"
    probe, probe_seconds = _probe(forecast, estimates, situation)
    probe_seconds += prefill_price * estimates.prompt_tokens.mean
    if estimates.probe_rounds_left:
        plan = probe._replace(most_sessions=max(situation.sessions, 1), rate=plain_rate)

    best_round = Rounds(*(field[[best]] for field in rounds))
    choices = explain(name, plan, best_round, rates, forecast, estimates, prefill_price)
    return plan._replace(
        probe_after=max(probe_seconds / PROBE_SHARE, LEAST_PROBE_GAP),
        holds_for=max(PLAN_ROUNDS, math.ceil(PLAN_SECONDS / rounds.seconds[best])),
        choices=choices,
    )


def _pays(
    rate: float, plain_rate: float, prefill_price: float, estimates: Estimates, situation: Situation
) -> bool:
    if situation.paused and estimates.probe_rounds_left:
        return False  # the estimates were doubted, and are mostly guesses until the probe is over
    needed = plain_rate * (RESUME_ABOVE if situation.paused else PAUSE_BELOW)
    if not prefill_price or situation.batch == 1:
        return rate > needed
    # Like probes, attempts that fail may take only a small share of the time.
    wasted = estimates.wasted_sessions * estimates.prompt_tokens.mean * prefill_price
    if situation.paused and wasted > PROBE_SHARE * estimates.seconds_paused:
        return False
    # A few sessions would slow every round of a batch, so the usual request must be worth one.
    net_rate = 1 / (1 / rate + prefill_price * estimates.prompt_per_answer)
    return net_rate > needed * RESUME_ABOVE / PAUSE_BELOW


def _ways(forecast: Forecast, outcomes: Sequence[int], *, may_wait: bool) -> Ways:
    """Nothing ahead; and each depth and width: waited for, queued, or if slow not waited for."""
    pairs = [(0, 0)] + [(deep, wide) for deep in forecast.depths[1:] for wide in outcomes]
    depth, width = np.array(pairs).T
    never = 0 * depth
    waited_for, queued = Ways(depth, width, never, never), Ways(depth, width, never, never + 1)
    lag = forecast.lag(waited_for)
    # An engine that may not wait may not hold a step back for the verdict either, if it can queue.
    holds = may_wait or not forecast.can_queue
    kinds = (
        waited_for.take((depth == 0) | may_wait | holds & (lag == 0)),
        Ways(depth, width, lag, never).take(holds & (lag > 0) & (lag < depth)),
        queued.take(forecast.can_queue & (depth > 0) & (forecast.lag(queued) == 0)),
    )
    return Ways(*np.hstack(kinds))


def _following(
    forecast: Forecast, estimates: Estimates, situation: Situation, way: Ways, rate: float
) -> Plan:
    depth, outcomes, lag, queued = (int(column[0]) for column in way)
    work, batch = float(forecast.ahead_work(way)[0]), situation.batch
    plan = Plan(
        ahead_depth=depth,
        outcomes=outcomes,
        waits_for_ahead=not lag,
        uses_late_replies=True,
        queues=bool(queued),
        rate=rate,
        drafting_seconds=work / (1 + lag),
        measures_contention=True,
    )
    if lag:
        return plan
    shortest_step = float(forecast.reply_seconds(way)[0]) - estimates.contention.share * work
    plan = plan._replace(shortest_step=shortest_step)
    if queued:
        return plan
    lacking = np.unique(np.geomspace(1, batch, REPAIR_POINTS).round())
    rounds = forecast.rounds(
        way.take([0] * len(lacking)), batch - lacking, lacking, forecast.depths
    )
    repairs = Rounds(*rounds.best(rate)).repair_depth.astype(int)
    at_or_below = lacking.searchsorted(np.arange(1, batch + 1), "right") - 1
    # One more step of a lone repair pays while it adds as many tokens as its time is worth.
    least_chance = min(rate * float(forecast.repair_work(1, 1)) / forecast.agreement, 1)
    return plan._replace(
        repair_depths=repairs[at_or_below].tolist(),
        least_confidence=situation.sources[0].estimates.calibration.confidence_for(least_chance),
    )


def _longer_jobs(
    forecast: Forecast, ways: Ways, usual: Ways, usual_step: float, rate: float
) -> list[LongerJob]:
    """The jobs that would gain more than the usual one, if a step were long enough for them."""
    larger = (ways.depth >= usual.depth) & (ways.outcomes >= usual.outcomes)
    ways = ways.take(larger & (ways.lag == 0) & (ways.queued == 0))
    ways = ways._replace(queued=ways.queued + usual.queued)
    replies, gains = forecast.latest_reply(ways), forecast.gain_without_waiting(ways, rate)
    spare = np.maximum((replies - usual_step) / SPARE_TIME_SHARE, LEAST_SPARE * usual_step)
    needed = usual_step + spare
    jobs, to_beat = [], float(forecast.gain_without_waiting(usual, rate)[0])
    for way in replies.argsort().tolist():
        if gains[way] > to_beat + NEAR_BEST * rate * usual_step:
            jobs.append(LongerJob(needed[way], int(ways.depth[way]), int(ways.outcomes[way])))
            to_beat = gains[way]
    return jobs


def _waiting_probe(situation: Situation) -> Plan:
    return Plan(repair_depths=[min(PROBE_DEPTH, situation.depth)], uses_late_replies=True)


def _ahead_probe(situation: Situation, depth: int) -> Plan:
    depth = min(depth, situation.depth)
    return Plan(
        ahead_depth=depth, outcomes=CANDIDATES, waits_for_ahead=False, uses_late_replies=True
    )


def _probe(forecast: Forecast, estimates: Estimates, situation: Situation) -> tuple[Plan, float]:
    """The cheapest way to measure a source afresh, and the seconds that it costs the target."""
    if not estimates.stepping.may_wait:
        return _ahead_probe(situation, PROBE_DEPTH), 0.0
    if forecast.round_trip < forecast.plain_round or estimates.contention.shares_device:
        each = forecast.round_trip + float(forecast.repair_work(PROBE_DEPTH, 1))
        return _waiting_probe(situation), PROBE_ROUNDS * each
    # Over a slow link nothing waits. The only cost is that steps cannot queue meanwhile.
    plan = _ahead_probe(situation, situation.depth)
    steps = 1 + forecast.round_trip / forecast.plain_round
    return plan, PROBE_ROUNDS * steps * estimates.drafted_gap.mean
