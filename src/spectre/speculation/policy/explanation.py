"""What `auto` tells the operator about its plan. Nothing here steers a decision."""

from spectre.speculation.journal import PolicyChoices
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.forecast import Forecast, Ways


def explain(
    best: Ways,
    ways: Ways,
    forecast: Forecast,
    estimates: Estimates,
    prefill_price: float,
    *,
    drafts: bool,
    pays: bool,
) -> PolicyChoices:
    plain_token = forecast.plain_step / forecast.batch
    chosen = {
        "ahead_depth": best.depth * drafts,
        "outcomes": best.outcomes * drafts,
        "queued": drafts and (forecast.in_round or bool(forecast.head) or not best.fresh_depth),
        "repair_depth": best.fresh_depth * drafts,
    }
    kinds = {"wait": ways.depth == 0, "ahead": ways.depth > 0}
    speedups = {
        name: ways.rates[own].max() * plain_token for name, own in kinds.items() if own.any()
    }
    prompt_tokens = estimates.prompt_per_answer
    prompts = prompt_tokens * estimates.cost.per_token  # seconds for each token of an answer
    drafted_token = best.seconds / best.tokens + prompt_tokens * prefill_price
    speedups["with_prompts"] = (plain_token + prompts) / (drafted_token + prompts)
    basis = {
        "agreement": forecast.acceptance_rate,
        "drafts_verified": best.drafts / forecast.batch * drafts,
        "foreseen": forecast.foreseen[best.outcomes * drafts],
        "contention": forecast.shares_device,
        "plain_step_seconds": forecast.plain_step,
        "draft_step_seconds": forecast.work(1, forecast.batch),
        "round_trip_seconds": forecast.round_trip,
    }
    shown = ({key: float(own[key]) for key in own} for own in (chosen, speedups, basis))
    if not drafts:
        reason = "awaiting_probe" if pays else _obstacle(forecast, estimates)
        return PolicyChoices("rest", reason, *shown)
    return PolicyChoices("ahead" if best.depth else "wait", "fastest" if pays else "dip", *shown)


def _obstacle(forecast: Forecast, estimates: Estimates) -> str:
    """The largest reason that one draft for each request would not pay."""
    losses = {
        "low_agreement": (1 - forecast.acceptance_rate) * forecast.plain_step,
        "busy_target": estimates.cost(2 * forecast.batch) - forecast.plain_step,
        "slow_drafter": float(forecast.work(1, forecast.batch)),
        "slow_link": forecast.round_trip,
    }
    return max(losses, key=losses.__getitem__)
