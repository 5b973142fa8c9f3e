"""A model's calibration for each length of context, since a head fades where a drafter does not."""

import copy

import numpy as np

from spectre.speculation.arrays import Floats, Ints
from spectre.speculation.policy.acceptance import Calibration

BANDS = np.array([2048, 8192, 32768])  # each of these lengths begins a new one


class ByContext:
    """A band that has not been counted yet is taken to be like the nearest that has."""

    def __init__(self) -> None:
        self._counted: dict[int, Calibration] = {}
        self._bands = [Calibration()] * (len(BANDS) + 1)
        self._shares = {0: 1.0}
        self.by_score: Floats = np.array([each.by_score for each in self._bands])  # [band, score]

    @staticmethod
    def band_of(lengths: Ints) -> Ints:
        return BANDS.searchsorted(lengths, side="right")

    def at(self, length: int) -> Calibration:
        return self._bands[int(BANDS.searchsorted(length, side="right"))]

    def count(self, lengths: Ints, scores: Ints, judged: Ints, right: Ints) -> None:
        bands = self.band_of(lengths)
        for band in set(bands.tolist()):
            if band not in self._counted:
                self._counted[band] = copy.deepcopy(self._bands[band])
                self._counted[band].discount()
                self._bands = list(map(self._nearest, range(len(self._bands))))
            own = bands == band
            self._counted[band].count(scores[own], judged[own], right[own])
        self.by_score = np.array([each.by_score for each in self._bands])

    def _nearest(self, band: int) -> Calibration:
        return self._counted[min(self._counted, key=lambda counted: abs(counted - band))]

    def discount(self) -> None:
        for band in self._shares.keys() & self._counted.keys():
            self._counted[band].discount()

    def typical(self, lengths: Ints) -> Floats:
        """As `Calibration.typical`, for requests of these lengths."""
        bands = self.band_of(lengths)
        found: Floats = self._bands[bands[0]].typical(len(bands))
        for band in set(bands.tolist()) - {bands[0]}:
            found[bands == band] = self._bands[band].typical(np.count_nonzero(bands == band))
        return found

    def follow(self, lengths: Ints) -> None:
        """The two methods below speak for requests of these lengths."""
        counts = np.bincount(self.band_of(lengths)).tolist()
        self._shares = {band: count / len(lengths) for band, count in enumerate(counts) if count}

    @property
    def acceptance_rate(self) -> float:
        return sum(self._bands[at].acceptance_rate * share for at, share in self._shares.items())

    def forecast(self) -> Floats:
        parts = [self._bands[band].forecast() * share for band, share in self._shares.items()]
        return np.asarray(np.sum(parts, axis=0))
