"""Where in a text a request should go on copying from, and how strong that match is."""

from typing import NamedTuple

import numpy as np

from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.arrays import Ints
from spectre.speculation.proposers.lookups.texts import Texts, Tokens

# A shorter match is hardly ever worth a place in a step.
LEAST_MATCH = 2
# A match that grew this strong was a copy, so where it stopped becomes the request's bookmark.
COPY_STRENGTH = 8
# An edit seldom skips more than this many tokens after the bookmark, or adds more than this many.
NEAR_PLACES, NEAR_TOKENS = 48, 64
# A place near the bookmark is chosen by so many tokens, and counts as so many tokens stronger.
NEAR_RUN, NEAR_BONUS = 3, 3
TOP_STRENGTH = 64
# Only a first guess at each strength's chance. It matters more that strengths are told apart,
# because a calibration then counts the true chance of each.
SCORES = np.rint(TOP_SCORE * (1 - (1 + np.arange(TOP_STRENGTH + 1) / 4) ** -1.25)).astype(np.int64)


class Match(NamedTuple):
    places: Ints
    strengths: Ints  # about how many tokens match; 0 if there is no match


def best_match(texts: Texts, numbers: Ints, tails: Tokens, bookmarks: Ints, since: Ints) -> Match:
    """For each tail, in the text with that number. It has had `since` tokens since its bookmark."""
    rows, lengths = np.arange(len(numbers)), texts.length[numbers, None]
    near = _near_bookmark(texts, numbers, tails, bookmarks, since)
    places = np.column_stack([near, texts.candidates(numbers, tails)])
    strengths = texts.matched(numbers, places, tails)
    # With no token to go by, the best guess is that one token has replaced another.
    strengths[:, 0] += NEAR_BONUS * ((since <= NEAR_TOKENS) & (strengths[:, 0] > 0) | (since <= 1))
    strengths *= (strengths >= LEAST_MATCH) & (places < lengths)
    best = strengths.argmax(axis=1)
    return Match(places[rows, best], strengths[rows, best])


def _near_bookmark(
    texts: Texts, numbers: Ints, tails: Tokens, bookmarks: Ints, since: Ints
) -> Ints:
    """The first place from the bookmark on that follows most of the tail's last few tokens."""
    places = bookmarks[:, None] + np.arange(-NEAR_RUN, NEAR_PLACES)
    tokens = texts.read(numbers, places)
    same = places[:, NEAR_RUN:] < texts.length[numbers, None]
    matched = np.zeros(same.shape, np.int64)
    for back in range(1, NEAR_RUN + 1):
        same &= tokens[:, NEAR_RUN - back : -back] == tails[:, back - 1, None]
        matched += same
    return np.asarray(bookmarks + np.where(matched.any(axis=1), matched.argmax(axis=1), since > 0))
