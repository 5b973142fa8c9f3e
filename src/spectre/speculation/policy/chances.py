"""From a drafter's confidences to the chance that each draft is committed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.messages import Branch

Floats = NDArray[np.float64]
LEVELS = 12  # of confidence; one more stands for a drafter that gives none
BINS = 24  # of chance
BIN_CHANCES = np.append((np.arange(BINS, 1, -1) - 0.5) / BINS, 0)  # likeliest first
# How many observations each level remembers, and how many requests' drafts the forecast does.
LEVEL_MEMORY = 200
FORECAST_MEMORY = 24
TRUST_MEMORY = 12  # rounds
_CLAIMED = np.append((np.arange(LEVELS) + 0.5) / LEVELS, 0.7)


class Chances:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        # Until it has been checked, a drafter is taken at its word.
        self._tried = np.full(LEVELS + 1, 2.0)
        self._accepted = self._tried * _CLAIMED
        self._met = self._promised = 2.0  # first drafts lately accepted, and as many as expected
        self.agreement = 0.8  # of one draft, given those before it
        # [depth, bin]: how a fresh request's drafts are expected to spread over the bins.
        self._forecast = self.histogram(np.cumprod(np.full((1, depth), self.agreement), axis=1))
        self._refresh()
        self._padding = [[-1.5 / LEVELS] * count for count in range(depth + 1)]

    def _refresh(self) -> None:
        # Each level learns slowly, so a drafter that has lost its way is caught by all together.
        trust = min(1.25 * self._met / self._promised, 1)
        self._rates = np.append(trust * self._accepted / self._tried, 0)
        self.drafted = np.zeros((self._depth + 1, BINS))  # the same, for all up to each depth
        np.cumsum(self._forecast, axis=0, out=self.drafted[1:])

    def _levels(self, offers: Sequence[Branch], depth: int) -> NDArray[np.int64]:
        """[request, depth], with -1 past the end of its drafts."""
        flat: list[float] = []
        for offer in offers:
            given, count = offer.confidences, len(offer.drafts)
            flat += given if len(given) == count else (given + [1 + 0.5 / LEVELS] * count)[:count]
            flat += self._padding[depth - count]
        scaled = np.fromiter(flat, float, len(flat)) * (LEVELS - 1e-6)
        return np.asarray(scaled, np.int64).reshape(-1, depth)

    def of(self, offers: Sequence[Branch]) -> Floats:
        """[request, depth]: the chance that this draft and all before it are accepted."""
        levels = self._levels(offers, max([len(offer.drafts) for offer in offers] + [1]))
        return self._rates[levels].cumprod(axis=1)

    def as_confidence(self, chance: float) -> float:
        """About the product of confidences that a run of drafts with this chance has."""
        logs = np.log([_CLAIMED[:-1], self._rates[:LEVELS].clip(1e-3, 0.999)]) @ self._tried[:-1]
        return float(chance ** min(logs[0] / logs[1], 4))

    def histogram(self, chances: Floats) -> Floats:
        """[depth, bin]: how many of these drafts there are."""
        bins = ((1 - chances) * BINS).astype(np.int64).clip(0, BINS - 1)
        places = (bins + np.arange(chances.shape[1]) * BINS)[chances > 0]
        return np.bincount(places, minlength=self._depth * BINS).reshape(-1, BINS).astype(float)

    def learn(self, offers: Sequence[Branch], committed: Sequence[list[int]]) -> None:
        """A draft is judged by any token committed in its place, whether or not it was verified."""
        levels, places = self._levels(offers, self._depth), np.arange(self._depth)
        judged = [min(len(o.drafts), len(new)) for o, new in zip(offers, committed, strict=True)]
        right = [
            count - (offer.drafts[count - 1] != new[count - 1])
            for offer, new, count in zip(offers, committed, judged, strict=True)
        ]
        tried = np.bincount(levels[places < np.array(judged)[:, None]], minlength=LEVELS + 1)
        accepted = np.bincount(levels[places < np.array(right)[:, None]], minlength=LEVELS + 1)
        keep = 1 - 1 / TRUST_MEMORY
        self._met = keep * self._met + np.count_nonzero(right)
        self._promised = keep * self._promised + (self._accepted / self._tried)[levels[:, 0]].sum()
        fade = np.exp(-tried / LEVEL_MEMORY)
        self._tried, self._accepted = self._tried * fade + tried, self._accepted * fade + accepted

        weight, drafted, own = (
            min(len(offers) / FORECAST_MEMORY, 0.15),
            levels >= 0,
            self._rates[levels],
        )
        if self._met < 0.6 * self._promised:
            weight = max(weight, 0.25)
        self.agreement += weight * (float(own.sum() / drafted.sum()) - self.agreement)
        # Depths that were not drafted are filled in, or a shallow habit would never be left.
        # Agreement comes in runs, so a request goes on much as it began.
        onward = (own.sum(axis=1) + 4 * self.agreement) / (drafted.sum(axis=1) + 4)
        chances = np.where(drafted, own, onward[:, None]).cumprod(axis=1)
        self._forecast += weight * (self.histogram(chances) / len(offers) - self._forecast)
        self._refresh()
