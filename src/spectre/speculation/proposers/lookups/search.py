"""Searches a request's own text, its prediction, and earlier answers, for what comes next."""

import numpy as np

from spectre.speculation.arrays import MAX_DRAFTS, Ints, Origin, TokenRows
from spectre.speculation.policy.acceptance import NO_DRAFT, Calibration, judge
from spectre.speculation.proposers.lookups.history import History
from spectre.speculation.proposers.lookups.matching import (
    COPY_STRENGTH,
    SCORES,
    TOP_STRENGTH,
    best_match,
)
from spectre.speculation.proposers.lookups.texts import RUNS, Texts, Tokens
from spectre.speculation.requests import Hints
from spectre.speculation.selection import Candidates, better_of

# Of two that give the same drafts, the earlier gets the credit.
ORIGINS = (Origin.PREDICTION, Origin.LOOKUP, Origin.HISTORY)
_PREDICTED, _OWN, _EARLIER = range(len(ORIGINS))
# About a millisecond's work, and several times what a step can read of a prompt.
INDEXED_AT_ONCE = 8192
NO_TEXT = -1
_LONG_AGO = -(1 << 32)
# A copy is read far enough for a round that is under way, its bonus token, and the round after it.
_AHEAD = np.arange(2 * MAX_DRAFTS)
_ROW = np.dtype(
    [
        ("text", np.int64),
        # Where in the text the last copy stopped, and the request's length then.
        ("bookmark", np.int64),
        ("marked_at", np.int64),
        # The last search: the request's length then, and what it found.
        ("found_at", np.int64),
        ("place", np.int64),
        ("strength", np.int64),
        ("drafts", np.int64, len(_AHEAD)),
        ("scores", np.int64, len(_AHEAD)),
    ]
)


class Search:
    def __init__(self, requests: int, history_tokens: int) -> None:
        self.texts = Texts()
        self.calibrations = {origin: Calibration() for origin in ORIGINS}
        self._history = History(self.texts, history_tokens) if history_tokens else None
        self._rows = np.zeros((requests, len(ORIGINS)), _ROW)  # [request, origin]
        self._uncounted: list[tuple[Ints, Ints, Ints, Ints]] = []

    def add(self, request: int, tokens: Tokens, prompt: int, hints: Hints) -> None:
        rows = self._rows[request]
        rows["text"], rows["marked_at"], rows["scores"] = NO_TEXT, _LONG_AGO, NO_DRAFT
        rows["bookmark"] = rows["found_at"] = rows["strength"] = 0
        rows["text"][_OWN] = self.texts.add(tokens)
        if hints.prediction:  # the answer is expected to begin where the prediction does
            rows["text"][_PREDICTED] = self.texts.add(hints.prediction)
            rows["marked_at"][_PREDICTED] = prompt
        if self._history:
            rows["text"][_EARLIER] = self._history.numbers.get(hints.tenant, NO_TEXT)

    def remove(self, request: int) -> None:
        for text in self._rows["text"][request, [_PREDICTED, _OWN]].tolist():
            if text != NO_TEXT:
                self.texts.remove(text)

    def lengths(self, requests: Ints) -> Ints:
        return np.asarray(self.texts.length[self._rows["text"][requests, _OWN]])

    def append(self, requests: Ints, committed: TokenRows) -> None:
        self.texts.append(self._rows["text"][requests, _OWN], committed)

    def remember(self, tenant: bytes, tokens: Tokens, prompt: int) -> None:
        """Keeps a finished answer, with the end of its prompt, by which its start is found."""
        if self._history:
            earlier = self._rows[:, _EARLIER]
            removed = self._history.add(tenant, tokens[max(prompt - RUNS[0], 0) :])
            gone = np.isin(earlier["text"], removed)
            earlier["text"][gone], earlier["scores"][gone] = NO_TEXT, NO_DRAFT

    def candidates(self, requests: Ints, most: Ints) -> Candidates | None:
        """The likeliest drafts for each request, and at most so many. None if none has any."""
        self._search(requests)
        scores, best = self._rows["scores"][requests], None
        allowed = most[:, None] > _AHEAD
        for column in np.flatnonzero((scores[:, :, 0] != NO_DRAFT).any(axis=0)).tolist():
            origin = ORIGINS[column]
            chances = self.calibrations[origin].by_score[scores[:, column]] * allowed
            own = Candidates(
                np.full(len(requests), origin), self._rows["drafts"][requests, column], chances
            )
            best = own if best is None else better_of(best, own)
        return best

    def _search(self, requests: Ints) -> None:
        """Searches for those that have new tokens since their last search."""
        rows, texts = self._rows, self.texts
        numbers = rows["text"][requests]
        own_lengths = texts.length[numbers[:, _OWN], None]
        outdated = (numbers != NO_TEXT) & (rows["found_at"][requests] != own_lengths)
        picked, columns = outdated.nonzero()
        if not len(picked):
            return
        at = requests[picked], columns
        own, numbers = numbers[picked, _OWN], numbers[picked, columns]
        old, lengths = rows[at], texts.length[own]
        self._judge(old, columns, own)
        since = lengths - old["marked_at"]
        places, strengths = best_match(texts, numbers, texts.tails(own), old["bookmark"], since)
        left = np.maximum(texts.length[numbers] - places, 1)[:, None]
        # A copy that reaches the end of the request's own text goes on with what it has just added.
        drafted = (strengths > 0)[:, None] & ((left > _AHEAD) | (columns == _OWN)[:, None])
        scores = SCORES[np.minimum(strengths[:, None] + _AHEAD, TOP_STRENGTH)]
        old["drafts"] = texts.read(numbers, places[:, None] + _AHEAD % left) * drafted
        old["scores"] = np.where(drafted, scores, NO_DRAFT)
        old["found_at"], old["place"], old["strength"] = lengths, places, strengths
        rows[at] = old

    def _judge(self, rows: np.ndarray, columns: Ints, own: Ints) -> None:
        """Compares the last drafts with what came, verified or not, and moves the bookmarks."""
        came = self.texts.read(own, rows["found_at"][:, None] + _AHEAD)
        count = self.texts.length[own] - rows["found_at"]
        judged, right = judge(rows["drafts"], rows["scores"], came, count)
        self._uncounted.append((columns, rows["scores"].copy(), judged, right))
        copied = (rows["strength"] + right >= COPY_STRENGTH) & (judged > 0)
        np.copyto(rows["bookmark"], rows["place"] + right, where=copied)
        np.copyto(rows["marked_at"], rows["found_at"] + right, where=copied)

    def do_chores(self) -> None:
        """What no step should wait for."""
        self.texts.index(INDEXED_AT_ONCE)
        for columns, scores, judged, right in self._uncounted:
            for column in set(columns[judged > 0].tolist()):
                own = (columns == column) & (judged > 0)
                self.calibrations[ORIGINS[column]].count(scores[own], judged[own], right[own])
        self._uncounted.clear()
