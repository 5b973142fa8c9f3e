"""Which results of a verification are worth drafting for, before its verdict is known.

An outcome is a number of pending drafts that pass, and the bonus token after them. The drafter's
own probabilities stand in for the target's. `kernels/cuda/programs/rounds.py` ranks alike on a GPU.
"""

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.packing import ABSENT
from spectre.speculation.arrays import Ints, TokenRows

CANDIDATES = 4  # tokens that a sampler reports for each position
UNLISTED = 0.02  # the chance given to a pending draft that is not among them


def likeliest_outcomes(
    pending: TokenRows, firsts: Ints, samples: NDArray[np.int32], width: int
) -> NDArray[np.int32]:
    """[field, session, branch]: the drafts that pass, the bonus token, and its confidence's bits.

    `samples` is as `Ops.sample` gives it. From column `firsts[i]`, it has the drafter's choices in
    place of each of session i's pending drafts, and after the last. A lone branch assumes that all
    of them pass. Where a session has fewer outcomes than `width`, the rest are ABSENT.
    """
    sessions, places = len(firsts), np.arange(pending.tokens.shape[1] + 1)
    own = samples[1:, firsts[:, None] + np.minimum(places, pending.counts[:, None])]
    tokens, bits = own.reshape(2, CANDIDATES, sessions, -1).transpose(0, 2, 3, 1)
    chances = np.nan_to_num(bits.view(np.float32))
    is_draft = np.zeros(tokens.shape, np.bool_)
    is_draft[:, :-1] = (tokens[:, :-1] == pending.tokens[:, :, None]) & pending.present[:, :, None]
    passes = np.maximum((chances * is_draft).max(axis=2), UNLISTED)
    chances[:, 1:] *= passes[:, :-1].cumprod(axis=1)[:, :, None]
    beyond = places - pending.counts[:, None]
    chances[is_draft | (beyond != 0 if width == 1 else beyond > 0)[:, :, None]] = -1
    chances = chances.reshape(sessions, -1)

    order = (-chances).argsort(axis=1, kind="stable")[:, :width]
    at = np.arange(sessions)[:, None], order // CANDIDATES, order % CANDIDATES
    outcomes = np.zeros((3, sessions, width), np.int32)
    outcomes[0] = ABSENT
    passed = np.where(chances[at[0], order] < 0, ABSENT, at[1])
    outcomes[:, :, : order.shape[1]] = passed, tokens[at], bits[at]
    return outcomes
