"""Which results of a verification are worth drafting for, before its verdict is known.

An outcome is a number of pending drafts that pass, and the token that the target puts after them.
The drafter's own probabilities stand in for the target's.
"""

import numpy as np
from numpy.typing import NDArray

from spectre.speculation.arrays import Ints, TokenRows

CANDIDATES = 4  # tokens that a sampler reports for each position
UNLISTED = 0.02  # the chance given to a pending draft that is not among them
NEGLIGIBLE = 0.004  # an outcome less likely than this is not worth its tokens in a step


def likeliest(
    pending: TokenRows,
    firsts: Ints,
    candidates: NDArray[np.int32],
    shares: NDArray[np.float32],
    most: Ints,
    room: int,
) -> tuple[TokenRows, TokenRows]:
    """For each session, its outcomes from the likeliest down: the drafts that pass, and the token.

    From row `firsts[i]`, `candidates` has the drafter's choices in place of each of session i's
    pending drafts, and after the last. A session gets at least one outcome and at most `most[i]`.
    Beyond one each, `room` outcomes in all go to the likeliest.
    """
    sessions, places = len(firsts), np.arange(pending.tokens.shape[1] + 1)
    rows = firsts[:, None] + np.minimum(places, pending.counts[:, None])
    tokens, chances = candidates[rows], np.nan_to_num(shares[rows])
    is_draft = np.zeros(tokens.shape, np.bool_)
    is_draft[:, :-1] = (tokens[:, :-1] == pending.tokens[:, :, None]) & pending.present[:, :, None]
    passes = np.maximum((chances * is_draft).max(axis=2), UNLISTED)
    chances[:, 1:] *= passes[:, :-1].cumprod(axis=1)[:, :, None]
    chances[is_draft | (places > pending.counts[:, None])[:, :, None]] = -1
    chances = chances.reshape(sessions, -1)

    order = (-chances).argsort(axis=1, kind="stable")[:, : max(int(most.max()), 1)]
    others = np.take_along_axis(chances, order, 1)[:, 1:]
    wanted = (others > NEGLIGIBLE) & (np.arange(1, order.shape[1]) < most[:, None])
    if (spare := max(room - sessions, 0)) < np.count_nonzero(wanted):
        wanted &= others > np.sort(others[wanted])[-spare - 1]
    counts = 1 + wanted.sum(axis=1)
    guesses = np.take_along_axis(tokens.reshape(sessions, -1), order, 1).astype(np.int64)
    return TokenRows(counts, order // CANDIDATES), TokenRows(counts, guesses)
