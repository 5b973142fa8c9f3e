"""Adds the verdicts of another engine's steps to Spectre's statistics."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.engine.commands import Stats
from spectre.speculation.arrays import Bools, Ints, Selection


class Verdict(NamedTuple):
    # The engine's own lists of new tokens, which it may since have cut at a request's stop.
    every_list: list[list[int]]
    # The next four have only the requests that the speculator follows.
    lists: list[list[int]]
    rows: Ints
    tokens: NDArray[Any]
    first: Bools  # whether the request had no token of its answer before
    # What the step verified, in the order of its launch.
    verified_rows: Ints
    selection: Selection


def count(verdict: Verdict, stats: Stats, most_rows: int) -> None:
    lengths = list(map(len, verdict.every_list))
    stats.generated_tokens += sum(lengths)
    stats.request_rounds += len(lengths) - lengths.count(0)
    if verdict.first.any():
        starting = np.flatnonzero(verdict.first).tolist()
        stats.request_rounds -= sum(bool(verdict.lists[place]) for place in starting)
    if verdict.selection.drafts.counts.any():
        _count_drafts(verdict, stats, most_rows)


def _count_drafts(verdict: Verdict, stats: Stats, most_rows: int) -> None:
    (counts, drafts), origins = verdict.selection
    places = np.full(most_rows, -1)
    places[verdict.verified_rows] = np.arange(len(counts))
    places, new = places[verdict.rows], np.fromiter(map(len, verdict.lists), np.int64)
    own = np.flatnonzero((places >= 0) & (counts[places] > 0) & (new > 0))
    places, new = places[own], new[own]
    # An engine that pads its drafts may accept the padding too, which is not counted.
    drafted = counts[places]
    last = np.minimum(new, drafted) - 1
    # Drafts after an accepted stop were never part of the answer.
    stopped = (new <= drafted) & (drafts[places, last] == verdict.tokens[own, last])
    accepted = np.minimum(new - 1 + stopped, drafted)
    drafted = np.where(stopped, new, drafted)
    stats.drafts += len(own)
    stats.draft_tokens += int(drafted.sum())
    stats.accepted_tokens += int(accepted.sum())
    for totals, amounts in (stats.drafted_by, drafted), (stats.accepted_by, accepted):
        for origin, amount in enumerate(np.bincount(origins[places], amounts).tolist()):
            totals[origin] += int(amount)
