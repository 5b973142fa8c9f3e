"""The default policy: of all the ways to draft, the one that commits most tokens a second."""

import math
from collections.abc import Sequence

import numpy as np

from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.estimates import PROBE_JOBS, Estimates
from spectre.speculation.policy.explanation import explain
from spectre.speculation.policy.forecast import Forecast, Ways
from spectre.speculation.policy.plan import Job, Plan, Situation, Source

OUTCOMES = (1, 2, 3, 4, 6, 8, 16)  # the numbers of branches that are weighed
# Of the ways within this share of the best, the one that asks least of the drafter is taken,
# because a drafter has users of its own.
NEAR_BEST = 0.005
# Drafting has small costs that the forecast leaves out, so it pauses under the first speed-up.
# Resuming costs the drafter a prefill for each request, so that takes the second.
PAUSE_BELOW, RESUME_ABOVE = 1.02, 1.06
# A probe drafts this deep, and probes take at most this share of the time.
PROBE_DEPTH, PROBE_SHARE = 2, 0.01
# A plan takes a millisecond or two to make, so it holds for up to this many seconds.
PLAN_SECONDS = 0.25
# A prefill makes a step longer, which gives the drafter more time. A job gets this share of that
# time, because the drafter has the same prompts to read.
SPARE_TIME_SHARE = 0.5


def auto(estimates: Estimates, situation: Situation, outcomes: Sequence[int] = OUTCOMES) -> Plan:
    """A lookup costs nothing to ask, so it needs no plan: each round prices what it has found."""
    forecasts = []
    for in_round in (True, False):
        sources = [s for s in situation.sources if s.in_round == in_round and s.estimates.measured]
        if sources:
            forecasts.append(Forecast(estimates, sources, situation.batch, situation.depth))
    if len(forecasts) == 2 and forecasts[0].sources[0].is_head:
        head, remote = forecasts
        forecasts.append(
            Forecast(estimates, remote.sources, situation.batch, situation.depth, head)
        )
    if forecasts:
        plan = _fastest(forecasts, outcomes, estimates, situation)
    else:
        name, reason = ("wait", "measuring") if situation.sources else ("lookup", "no_drafter")
        plan = Plan(holds_for=PROBE_JOBS, choices=PolicyChoices(name, reason))
    for source in situation.sources:
        if source.estimates.probe_jobs:
            plan = _probing(plan, source, estimates, situation)
    return plan._replace(looks_up=True, trees=True)


def _fastest(
    forecasts: list[Forecast], outcomes: Sequence[int], estimates: Estimates, situation: Situation
) -> Plan:
    options = [(forecast, forecast.ways(outcomes)) for forecast in forecasts]
    forecast, ways = max(options, key=lambda option: option[1].rates.max())
    effort = ways.depth * (1 + ways.outcomes) + ways.fresh_depth
    # Only the ways that draft compete here. The best is then compared with plain decoding.
    rates = np.where(effort > 0, ways.rates, 0)
    near_best = rates >= (1 - NEAR_BEST) * rates.max()
    way = ways.take(np.where(near_best, effort, np.inf).argmin())
    rate, plain_rate = float(way.rates), situation.batch / forecast.plain_step

    plan, price = Plan(), prefill_price(forecast, estimates)
    usual_price = price * _share_read(forecast, estimates)
    speedup = _less_prefills(rate / plain_rate, usual_price, forecast, estimates)
    pays = speedup > (RESUME_ABOVE if situation.paused else PAUSE_BELOW)
    if drafts := pays if situation.may_switch else not situation.paused:
        plan = _following(way, ways, forecast, estimates)._replace(gain=speedup - PAUSE_BELOW)
        # A prefill is a sure cost and the saving only a forecast, so it gets the wider margin.
        saving = max(1 / (RESUME_ABOVE * plain_rate) - 1 / rate, 1e-12)
        plan = plan._replace(rate=rate, least_to_come=price / saving)
    return plan._replace(
        probe_after=max(_probe_seconds(each, estimates) for each in forecasts) / PROBE_SHARE,
        holds_for=max(PROBE_JOBS, math.ceil(PLAN_SECONDS / way.seconds)),
        choices=explain(way, ways, forecast, estimates, usual_price, drafts=drafts, pays=pays),
    )


def prefill_price(forecast: Forecast, estimates: Estimates) -> float:
    """The seconds that the target loses for each token of a prompt that its drafter reads.

    The two models' prefills are in about the ratio of their single steps.
    """
    if forecast.sources[0].is_head:
        return 0.0
    draft_step = float(forecast.work(2, 1) - forecast.work(1, 1))
    ratio = min(draft_step / estimates.cost(1), 1)
    return estimates.cost.per_token * ratio * forecast.shares_device


def _share_read(forecast: Forecast, estimates: Estimates) -> float:
    """How much of the usual prompt the drafter reads."""
    return min(forecast.sources[0].kept / max(estimates.prompt_tokens.mean, 1), 1)


def _less_prefills(speedup: float, price: float, forecast: Forecast, estimates: Estimates) -> float:
    """A few drafted requests slow every round of a batch, so the usual one must be worth it."""
    if forecast.batch == 1:
        return speedup
    plain_token = forecast.plain_step / forecast.batch
    return 1 / (1 / speedup + price * estimates.prompt_per_answer / plain_token)


def _following(way: Ways, ways: Ways, forecast: Forecast, estimates: Estimates) -> Plan:
    rate = float(way.rates)
    # One more draft step pays while it adds as many tokens as its time is worth.
    draft_step = float(forecast.work(2, 1) - forecast.work(1, 1))
    # For a head that drafts a block at once, noise can make that time seem less than none.
    plan = Plan(least_chance=float(np.clip(rate * draft_step / forecast.acceptance_rate, 0, 1)))
    if forecast.in_round or (forecast.head and not way.depth):
        return plan._replace(in_round_requests=math.inf, in_round_depth=int(way.fresh_depth))
    job, lag = Job(int(way.depth), int(way.outcomes)), int(way.lag)
    # A late branch is valid only if its first `lag` drafts were right too.
    survives = float(np.diff(forecast.accepted[:, -1], prepend=-1)[lag])
    valid_share = forecast.foreseen[job.outcomes] * survives
    plan = plan._replace(sessions=math.inf, ahead=job, lag=lag, valid_share=valid_share)
    if lag or not estimates.stepping.may_wait:
        return plan._replace(waits_for_ahead=False)
    if job.depth and all(source.idle for source in forecast.sources):
        plan = plan._replace(longer_jobs=_longer_jobs(way, ways, forecast))
    reply = float(forecast.reply(job.depth, job.outcomes))
    if forecast.head and (depth := int(way.fresh_depth)):
        reply -= float(forecast.head.work(depth, forecast.batch))
        return plan._replace(in_round_requests=math.inf, in_round_depth=depth, shortest_step=reply)
    return plan._replace(repair_depth=int(way.fresh_depth), shortest_step=reply)


def _longer_jobs(usual: Ways, ways: Ways, forecast: Forecast) -> list[Job]:
    """The jobs that would gain more than the usual one, if a step were long enough for them."""
    alike = (ways.lag == 0) & (ways.fresh_depth == 0)
    ways = ways.take(alike & (ways.depth >= usual.depth) & (ways.outcomes >= usual.outcomes))
    having = forecast.batch * forecast.foreseen[ways.outcomes, None]
    steps = forecast.step(having * forecast.verified[ways.depth])
    gains = (having * forecast.accepted[ways.depth] - usual.rates * steps).max(axis=1)
    replies = forecast.reply(ways.depth, ways.outcomes)
    order, jobs = replies.argsort().tolist(), []
    to_beat = gains[order[0]]
    for way in order:
        if gains[way] > to_beat + NEAR_BEST * usual.tokens:
            needed = usual.seconds + max(replies[way] - usual.seconds, 0) / SPARE_TIME_SHARE
            jobs.append(Job(int(ways.depth[way]), int(ways.outcomes[way]), needed))
            to_beat = gains[way]
    return jobs


def _probing(plan: Plan, source: Source, estimates: Estimates, situation: Situation) -> Plan:
    """The plan, changed so that this source drafts for at least one request, however short.

    The first probe takes the whole batch, so that one hard passage does not decide.
    """
    requests = 1 if source.estimates.measured else math.inf
    depth, plain_step = min(PROBE_DEPTH, situation.depth), estimates.cost(situation.batch)
    plan = plan._replace(least_to_come=0.0, rate=plan.rate or situation.batch / plain_step)
    if plan.in_round_requests if source.in_round else plan.sessions:
        return plan
    if source.in_round:
        return plan._replace(in_round_requests=requests, in_round_depth=depth)
    if source.shares_device or source.estimates.round_trip.mean < plain_step:
        return plan._replace(sessions=requests, repair_depth=depth)
    # Over a slow link no round waits, and only deep drafts would still be of use.
    return plan._replace(sessions=requests, ahead=Job(situation.depth, 4), waits_for_ahead=False)


def _probe_seconds(forecast: Forecast, estimates: Estimates) -> float:
    """What a probe costs the target. A link that is slower than a step is not waited for."""
    job = min(float(forecast.repair(PROBE_DEPTH, 1)), forecast.plain_step) + estimates.launch.mean
    read = estimates.prompt_tokens.mean * _share_read(forecast, estimates)
    return PROBE_JOBS * job + prefill_price(forecast, estimates) * read
