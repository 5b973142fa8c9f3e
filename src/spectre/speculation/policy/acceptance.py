"""How often one source's drafts, and its guesses at the verdict, turn out right. All is counted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from spectre.protocol.messages import MAX_BRANCHES, MAX_DEPTH
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.arrays import Floats, Ints

NO_DRAFT = 256  # the score of a place that holds no draft
# Scores are counted in this many levels. They are narrowest near certainty, because that is where
# a small difference decides how deep a run of drafts is worth verifying.
LEVELS = 16
_LEVEL_OF = np.append(
    np.minimum(np.sqrt(np.linspace(1, 0, TOP_SCORE + 1)) * LEVELS, LEVELS - 1).astype(np.int64),
    [LEVELS, LEVELS + 1],  # a source that gives no score, and no draft
)
# Until a level has been counted, a source is taken at its word, and one with no word as a coin.
_CLAIMED = np.append(1 - ((np.arange(LEVELS) + 0.5) / LEVELS) ** 2, 0.5)
# Every prior belief in this file weighs as much as this many observations.
PRIOR_WEIGHT = 2
# Counts fade over this many rounds: enough for a lone request to fill every level.
MEMORY_ROUNDS = 256
# A source that has stopped being right is noticed within about this many rounds. Falling short of
# the counted rates by less than the tolerance is put down to chance.
ALARM_ROUNDS = 12
ALARM_TOLERANCE = 0.2
RECENT_OFFERS = 128  # plans are tried on so many
# Plans sort drafts into this many bins by their chance, the likeliest first.
BINS = 24
BIN_CHANCES = (np.arange(BINS, 0, -1) - 0.5) / BINS


def judge(
    drafts: NDArray[Any], scores: NDArray[Any], committed: NDArray[Any], counts: Ints
) -> tuple[Ints, Ints]:
    """For each row, how many drafts have been judged by its `counts` committed tokens, and how many
    of those were right. Nothing after a wrong draft can be judged.
    """
    met = (np.arange(drafts.shape[1]) < counts[:, None]) & (scores != NO_DRAFT)
    right = (met & (committed == drafts)).cumprod(axis=1).sum(axis=1)
    return np.minimum(right + 1, met.cumprod(axis=1).sum(axis=1)), right


class Calibration:
    """From a draft's score to the chance that it is accepted, given the drafts before it."""

    def __init__(self) -> None:
        self._tried, self._accepted = np.zeros((2, LEVELS + 1))
        self._first_expected = self._first_accepted = 0.0
        self._recent = np.zeros((0, MAX_DEPTH), np.int64)
        self._refresh()

    def _refresh(self) -> None:
        self._counted = (self._accepted + PRIOR_WEIGHT * _CLAIMED) / (self._tried + PRIOR_WEIGHT)
        lately = (self._first_accepted + 1) / (self._first_expected + 1)
        self._rates = self._counted * min(lately / (1 - ALARM_TOLERANCE), 1)
        self.by_score: Floats = np.append(self._rates, 0)[_LEVEL_OF]

    def count(self, scores: Ints, judged: Ints, right: Ints) -> None:
        """Each row is an offer, of which `judged` drafts met a verdict and `right` were right."""
        levels, places = _LEVEL_OF[scores], np.arange(scores.shape[1])
        for total, counts in ((self._tried, judged), (self._accepted, right)):
            total *= 1 - 1 / MEMORY_ROUNDS
            total += np.bincount(levels[places < counts[:, None]], minlength=LEVELS + 1)
        keep = 1 - 1 / ALARM_ROUNDS
        self._first_expected = keep * self._first_expected + self._counted[levels[:, 0]].sum()
        self._first_accepted = keep * self._first_accepted + int(np.count_nonzero(right))
        sample = np.full((len(scores), MAX_DEPTH), NO_DRAFT)
        sample[:, : scores.shape[1]] = scores[:, :MAX_DEPTH]
        self._recent = np.concatenate([sample, self._recent])[:RECENT_OFFERS]
        self._refresh()

    def discount(self) -> None:
        """Makes old counts weigh no more than the prior, so that a few rounds can overturn them."""
        scale = PRIOR_WEIGHT / np.maximum(self._tried, PRIOR_WEIGHT)
        self._tried, self._accepted = self._tried * scale, self._accepted * scale
        self._recent = self._recent[:PRIOR_WEIGHT]

    @property
    def acceptance_rate(self) -> float:
        """The mean chance of a recent draft, given those before it."""
        chances = self.by_score[self._recent[self._recent != NO_DRAFT]]
        return float(chances.mean() if len(chances) else self._rates[-1])

    def _recent_chances(self) -> Floats:
        """[offer, depth]: the chance that a recent offer's drafts up to there are all accepted."""
        recent = self._recent if len(self._recent) else np.full((1, MAX_DEPTH), NO_DRAFT)
        # Depths that were not drafted are filled in, or a shallow plan would never be left.
        each = np.where(recent == NO_DRAFT, self.acceptance_rate, self.by_score[recent])
        return np.asarray(each.cumprod(axis=1))

    def typical(self, count: int) -> Floats:
        """[request, depth]: the chances that so many requests' drafts can be expected to have."""
        chances = np.sort(self._recent_chances(), axis=0)
        return np.asarray(chances[(2 * np.arange(count) + 1) * len(chances) // (2 * count)])

    def forecast(self) -> Floats:
        """[depth, bin]: how many drafts of each chance a request has, if drafted to that depth."""
        chances = self._recent_chances()
        bins = np.minimum((1 - chances) * BINS, BINS - 1).astype(np.int64)
        cells = np.arange(1, MAX_DEPTH + 1) * BINS + bins
        # A draft counts in its bin with the weight that gives the bin its true expected tokens.
        weights = chances / BIN_CHANCES[bins] / len(chances)
        counts = np.bincount(cells.ravel(), weights.ravel(), (MAX_DEPTH + 1) * BINS)
        return np.asarray(counts.reshape(-1, BINS).cumsum(axis=0), np.float64)

    def confidence_for(self, chance: float) -> float:
        """About the product of confidences that a run of drafts with this chance has."""
        claimed, counted = np.log([_CLAIMED, self._rates])[:, :-1] @ (self._tried[:-1] + 1)
        return float(chance ** (claimed / counted))


class BranchHits:
    """How often the verdict matched a source's first branch, its second, and so on."""

    def __init__(self) -> None:
        self._tried, self._matched = np.zeros((2, MAX_BRANCHES))

    def count(self, asked: int, ranks: Ints) -> None:
        """Each request asked for so many branches. A rank of MAX_BRANCHES means none matched."""
        places = np.arange(MAX_BRANCHES)
        tried = (places < asked) & (places <= ranks[:, None])
        # The counts of branches that are not asked for fade too, so those get another try.
        self._tried = self._tried * (1 - 1 / MEMORY_ROUNDS) + tried.sum(axis=0)
        self._matched *= 1 - 1 / MEMORY_ROUNDS
        self._matched += (tried & (places == ranks[:, None])).sum(axis=0)

    def discount(self) -> None:
        scale = PRIOR_WEIGHT / np.maximum(self._tried, PRIOR_WEIGHT)
        self._tried, self._matched = self._tried * scale, self._matched * scale

    def foreseen(self) -> Floats:
        """By the number of branches, from 0: the chance that one of them matches."""
        # Until they are counted, k branches are taken to foresee k verdicts in k + 1.
        prior = 1 / np.arange(2, MAX_BRANCHES + 2)
        matches = (self._matched + PRIOR_WEIGHT * prior) / (self._tried + PRIOR_WEIGHT)
        return np.append(0, 1 - np.cumprod(1 - matches))
