"""What `auto` tells the operator about its plan. Nothing here steers a decision."""

from spectre.speculation.arrays import Floats
from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.forecast import Forecast, Rounds
from spectre.speculation.policy.plan import Plan


def explain(
    name: str,
    plan: Plan,
    best: Rounds,
    rates: Floats,
    forecast: Forecast,
    estimates: Estimates,
    prefill_price: float,
) -> PolicyChoices:
    """`rates` has each way that was weighed, the first of which drafts nothing ahead."""
    drafts, plain_token = name != "rest", forecast.plain_round / forecast.batch
    chosen = {
        "ahead_depth": plan.ahead_depth,
        "outcomes": plan.outcomes,
        "queued": plan.queues,
        "repair_depth": best.repair_depth[0] * drafts,
    }
    speedups = {"wait": rates[0] * plain_token}
    if len(rates) > 1:
        speedups["ahead"] = rates[1:].max() * plain_token
    prompt_tokens = estimates.prompt_per_answer
    prompts = prompt_tokens * estimates.cost.per_token  # seconds for each token of an answer
    drafted_token = best.seconds[0] / best.tokens[0] + prompt_tokens * prefill_price
    speedups["with_prompts"] = (plain_token + prompts) / (drafted_token + prompts)
    basis = {
        "agreement": forecast.agreement,
        "drafts_verified": best.drafts[0] / forecast.batch * drafts,
        "foreseen": forecast.foreseen[plan.outcomes],
        "contention": estimates.contention.share,
        "plain_step_seconds": forecast.plain_round,
        "draft_step_seconds": forecast.repair_work(1, forecast.batch),
        "round_trip_seconds": forecast.round_trip,
    }
    shown = ({key: float(own[key]) for key in own} for own in (chosen, speedups, basis))
    return PolicyChoices(name, "fastest" if drafts else _obstacle(forecast, estimates), *shown)


def _obstacle(forecast: Forecast, estimates: Estimates) -> str:
    """The largest reason that one draft for each request would not pay."""
    losses = {
        "low_agreement": (1 - forecast.agreement) * forecast.plain_round,
        "busy_target": estimates.cost(2 * forecast.batch) - forecast.plain_round,
        "slow_drafter": float(forecast.repair_work(1, forecast.batch)),
        "slow_link": forecast.round_trip,
    }
    return max(losses, key=losses.__getitem__)
