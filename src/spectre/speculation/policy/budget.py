"""How many drafts a round verifies. Which ones is left to `selection.py`, or to the device."""

from collections.abc import Sequence

import numpy as np

from spectre.speculation.arrays import Floats, Ints, Offer, from_a_model
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.plan import Plan
from spectre.speculation.selection import likeliest


def budget(
    offers: Sequence[Offer], room: Ints, prefill: int, plan: Plan, estimates: Estimates
) -> tuple[Ints, Floats]:
    """The `most` and the `prices` of a proposal, whose rows have `room` for so many drafts."""
    batch, stepping = len(room), estimates.stepping
    deepest, expected = _by_row(offers, batch)
    most = np.minimum(deepest, room)
    expected = expected * (np.arange(expected.shape[1]) < most[:, None])
    only_copies = not any(from_a_model(offer.origins[:1])[0] for offer in offers)
    if not (plan.rate or only_copies):  # a fixed policy verifies every draft
        most = np.minimum(most, expected.shape[1]) if stepping.selects else (expected > 0).sum(1)
        return most, np.zeros(most.sum() + 1)

    # Each choice has the drafts that it verifies, and the tokens that those are expected to add.
    depths = [] if prefill else estimates.cost.even_depths(batch)
    if depths:  # the engine pads every request to one depth
        sizes = batch * np.array(depths)
        gains = np.append(0, expected.sum(axis=0).cumsum())[np.minimum(depths, expected.shape[1])]
    else:
        gains = np.append(0, -np.sort(-expected[expected > 0])).cumsum()
        sizes = np.arange(len(gains))
    seconds = np.maximum(estimates.cost.exact(batch + prefill + sizes), plan.shortest_step)
    rate = plan.rate
    if only_copies:
        # A copy that is left out is found again in the next round. So each of its drafts has to
        # beat the rate that this round can reach, which may be far above the plan's.
        alone = seconds - seconds[0] + estimates.cost(batch) + estimates.launch.mean
        rate = max(rate, float(((batch + gains) / alone).max()))
    best = int((gains - rate * seconds).argmax())

    if depths:
        most = np.minimum((expected > 0).sum(axis=1), depths[best])
    elif not stepping.selects:
        most = likeliest(expected, np.zeros(best + 1))
    elif stepping.overlaps or not any(callable(offer.branches) for offer in offers):
        # The step is padded to the size of a graph, so drafts may as well fill that.
        spare = estimates.cost.padded(batch + prefill + sizes[best]) - batch - prefill
        total = min(spare * bool(best), most.sum())
        return np.minimum(most, total) if total else most, np.zeros(total + 1)
    else:  # the step's size can wait until the drafts' own chances are known
        return most, rate * estimates.cost.exact(batch + prefill + np.arange(most.sum() + 1))
    return most, np.zeros(most.sum() + 1)


def _by_row(offers: Sequence[Offer], batch: int) -> tuple[Ints | int, Floats]:
    """The most drafts that any offer has for each row, and the best chances."""
    if len(offers) == 1 and len(offers[0].places) == batch:
        return offers[0].deepest, offers[0].expected * offers[0].valid_share
    deepest = np.zeros(batch, np.int64)
    expected = np.zeros((batch, max(offer.expected.shape[1] for offer in offers)))
    for offer in sorted(offers, key=lambda each: -each.valid_share):
        deepest[offer.places] = np.maximum(deepest[offer.places], offer.deepest)
        own = offer.places, slice(offer.expected.shape[1])
        # A request with no valid branch still has the drafts of the surer offers.
        expected[own] += offer.valid_share * np.maximum(offer.expected - expected[own], 0)
    return deepest, expected
