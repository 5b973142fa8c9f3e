"""One Gumbel-max draw on the host, after temperature, top-k, top-p and min-p."""

import math

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.noise import gumbel
from spectre.speculation.drafter.outcomes import CANDIDATES

# The noise spans less than this, so a token further below the best can never win.
NOISE_SPAN = 20.0


def draw(
    logits: NDArray[np.float32],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    key: int,
    index: int,
) -> tuple[list[int], list[float]]:
    """The token and the runners-up, with their softmax shares of the scores that were compared."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return [best] * CANDIDATES, [0.0] * CANDIDATES
    if temperature == 0:
        return _leaders(logits)
    scaled = (logits - logits[best]) / np.float32(temperature)
    floor = float(np.partition(scaled, -top_k)[-top_k]) if 0 < top_k < len(scaled) else -math.inf
    budget = top_p * np.exp(scaled[scaled >= floor]).sum() if top_p < 1 else math.inf
    floor = max(floor, -NOISE_SPAN, math.log(min_p) if min_p > 0 else -math.inf)
    tokens = np.flatnonzero(scaled >= floor)
    scaled = scaled[tokens]
    scores = scaled + gumbel(key, index, tokens)
    # Top-p with no sort: a winner outside the nucleus rules out every token no likelier than it.
    while True:
        winner = scores.argmax()
        likelier = scaled > scaled[winner]
        if np.exp(scaled[likelier]).sum() < budget:
            places, shares = _leaders(scores)
            return tokens[places].tolist(), shares
        tokens, scaled, scores = tokens[likelier], scaled[likelier], scores[likelier]


def _leaders(scores: NDArray[np.float32]) -> tuple[list[int], list[float]]:
    left = scores - scores.max()
    total, places, shares = float(np.exp(left).sum()), [], []
    for _ in range(CANDIDATES):
        places.append(place := int(left.argmax()))
        shares.append(math.exp(left[place]) / total)
        left[place] = -np.inf
    return places, shares
