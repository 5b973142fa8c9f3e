"""Whose drafts a queued step verifies. The engine's device decides, once it has the last verdict.

It takes a request's first valid branch, in the order of the offers. If there is none, the request
keeps the drafts of the engine's own head.
"""

import numpy as np

from spectre.speculation.arrays import (
    MAX_DRAFTS,
    NO_BRANCH,
    Branches,
    Floats,
    Ints,
    Offer,
    Proposal,
    Selection,
    TokenRows,
)
from spectre.speculation.requests import Requests
from spectre.speculation.selection import follow


def without_weaker_branches(proposal: Proposal) -> Proposal:
    """The device compares no chances. So a branch stays only if it beats the offers after it."""
    if len(proposal.offers) < 2:
        return proposal

    def accepted(expected: Floats, places: Ints) -> Floats:
        verified = np.arange(expected.shape[-1]) < proposal.most[places, None, None]
        return np.asarray((expected * verified).sum(axis=-1))

    to_beat, offers = np.zeros((len(proposal.most), 1)), list[Offer]()
    for offer in reversed(proposal.offers):
        if isinstance(offer.branches, Branches):
            starts, tokens, chances = offer.branches
            # A branch's first two tokens stand for the verdict, and its drafts follow.
            if_valid = accepted(chances[:, :, 2:].cumprod(axis=2), offer.places)
            starts = np.where(if_valid > to_beat[offer.places], starts, NO_BRANCH)
            offer = offer._replace(branches=Branches(starts, tokens, chances))
        own = accepted(offer.expected[:, None], offer.places) * offer.valid_share
        to_beat[offer.places] = np.maximum(to_beat[offer.places], own)
        offers.insert(0, offer)
    return proposal._replace(offers=offers)


def followed(proposal: Proposal, table: Requests, rows: Ints) -> Selection:
    """What the device has chosen for these rows. It fills every slot, so no budget applies."""
    drafts, origins, _ = Selection.nothing(len(rows))
    counts, tokens = drafts.counts, np.zeros((len(rows), MAX_DRAFTS), np.int64)
    lengths, room = table.length[rows], np.maximum(table.room(rows), 0)
    for places, own_origins, branches, *_ in reversed(proposal.drafted(lengths).offers):
        assert isinstance(branches, Branches)
        _, found, chances = follow(branches, table.tokens, rows[places], lengths[places])
        found = found[:, 0]
        usable = np.logical_and.accumulate((chances[:, 0] > 0) & (found < table.size.vocab), 1)
        own_counts = np.minimum(usable.sum(axis=1), room[places])
        at = places[has := own_counts > 0]
        counts[at], origins[at] = own_counts[has], own_origins[has]
        tokens[at, : found.shape[1]] = found[has]
    return Selection(TokenRows(counts, tokens[:, : counts.max(initial=0)]), origins)
