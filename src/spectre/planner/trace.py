"""A recording of how a drafter agreed with its target, joined in a ring.

Token i stands for position i, so a target always follows i with i+1. The drafter has four
candidates at each position: the right token at its recorded rank, and spare ids beside it.
"""

import bisect
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spectre.speculation.drafter.outcomes import CANDIDATES

GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Trace:
    rank: NDArray[np.int64]
    confidence: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.rank)

    @property
    def vocab_size(self) -> int:
        return len(self) * (CANDIDATES + 1)

    def prompt(self, index: int, length: int) -> list[int]:
        """The index-th request's prompt. Any run of indices ends evenly over the ring."""
        end = int(index * GOLDEN % 1 * len(self))
        tokens: list[int] = (np.arange(end - length, end) % len(self)).tolist()
        return tokens

    def following(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """A spare id stands for the position whose token it displaces."""
        spare = (tokens - len(self)) // CANDIDATES
        return np.asarray((np.where(tokens < len(self), tokens, spare) + 1) % len(self))

    @property
    def acceptance_rate(self) -> float:
        return float(np.mean(self.rank == 0))

    def degraded(self, acceptance_rate: float) -> "Trace":
        """The same ring with more misses, where the drafter was least sure, and less confidence."""
        right, sure = self.rank == 0, self.confidence.clip(0, 0.97)

        def shortfall(power: float) -> float:
            return acceptance_rate - float((sure[right] ** power).sum()) / len(self)

        powers = np.arange(0, 39, 0.01)
        survives = sure ** powers[bisect.bisect_left(powers[:-1].tolist(), 0.0, key=shortfall)]
        rng, wrong = np.random.default_rng(0), self.rank[~right]
        misses = rng.choice(wrong if len(wrong) else [CANDIDATES], len(self))
        lost = right & (rng.random(len(self)) > survives)
        return Trace(np.where(lost, misses, self.rank), self.confidence * survives)

    def candidates(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The drafter's four ids at each position, and their probabilities.

        The probabilities depend on the recorded confidence alone, so they leak no oracle.
        """
        position, place = np.arange(len(self))[:, None], np.arange(CANDIDATES)
        spare = len(self) + CANDIDATES * position + place
        first = self.confidence.clip(0.02, 0.999)[:, None]
        others = np.minimum(first * 0.8 ** place[1:], (1 - first) * np.array([0.45, 0.2, 0.1]))
        return np.where(self.rank[:, None] == place, position, spare), np.hstack([first, others])

    def samples(self, *, drafter: bool) -> NDArray[np.int32]:
        """[field, position]: what `Ops.sample` would give for the drafter, or for the target."""
        ids, shares = self.candidates()
        if not drafter:
            ids[:, 0] = np.arange(len(self))
        bits = shares.astype(np.float32).view(np.int32)
        return np.vstack([np.zeros(len(self)), ids.T, bits.T]).astype(np.int32)
