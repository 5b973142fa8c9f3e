"""Which of the drafts in hand a round verifies."""

import numpy as np

from spectre.speculation.arrays import Floats, Ints
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.plan import Plan


def drafts_to_verify(chances: Floats, plan: Plan, cost: CostCurve, prefill: int) -> Ints:
    """How many for each request: the likeliest of the batch, while they beat the plan's rate.

    `chances[i, j]` is the chance that request i's drafts up to j are all accepted. It never rises
    along a row, so the likeliest drafts of the batch are the first few of each row.
    """
    if not plan.rate:
        return np.asarray((chances > 0).sum(axis=1))
    flat = chances.ravel()
    places = flat.nonzero()[0]
    offered = flat[places]
    order = offered.argsort()[::-1]
    seconds = cost.by_drafts(len(chances), len(order), prefill)
    profit = np.maximum(seconds, plan.shortest_step) * -plan.rate
    profit[1:] += offered[order].cumsum()
    chosen = places[order[: profit.argmax()]]
    return np.bincount(chosen // chances.shape[1], minlength=len(chances))
