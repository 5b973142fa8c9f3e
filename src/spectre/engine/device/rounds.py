"""The stages of a round around the forward pass: select, commit, and a drafter's fork.

On a CPU they are numpy, on the same tables. `cuda_rounds.py` queues them on a GPU instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from spectre.engine.step import Decodes, Spans
from spectre.kernels.layout import FIELDS, FORKS, LENGTH, Tables
from spectre.speculation.arrays import Branches, Ints, Selection, TokenRows
from spectre.speculation.drafter.outcomes import likeliest_outcomes
from spectre.speculation.selection import select

if TYPE_CHECKING:
    from spectre.engine.device.passes import Pass


@dataclass(slots=True)
class Chosen:
    """The drafts that a step's decodes verify."""

    spans: list[Spans]  # their rows, if the host knows them
    state: Any = None  # otherwise what the device knows, and the room that the step leaves it:
    rows: int = 0
    drafts: int = 0
    offered: bool = False  # whether the selection is known only once the device has made it
    read: Callable[[], Selection] | None = None  # None if no request had a candidate
    deliver: Callable[[Branches], None] | None = None  # if the device waits for some

    @property
    def tokens(self) -> int:
        return self.rows + self.drafts + sum(int(each.sizes.sum()) for each in self.spans)


class Rounds(Protocol):
    def select(self, decodes: Decodes) -> Chosen:
        """Runs the proposers that are on the device, and chooses among all the candidates."""

    def lay_out(self, chosen: Chosen, prepared: "Pass") -> None:
        """Describes the rows for which the pass has left room."""

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        """Moves each length on. For each request, the result has how many tokens it commits, what
        the sampler reported of the last, and then those tokens.
        """

    def fork(self, survey: Spans, first_sample: int, samples: Tensor) -> Tensor:
        """Begins each session's branches. The result is that of `likeliest_outcomes`."""

    def rebase(self, described: Tensor, tokens: int) -> None:
        """Adds to each token's place what its `Batch.base` points to."""


def survey_columns(survey: Spans, first_sample: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Each session's lane, its first sample, its pending drafts, and the slot after them."""
    firsts = first_sample + survey.sampled.cumsum() - survey.sampled
    return survey.lanes, firsts, survey.sampled - 1, survey.starts + survey.sizes


class HostRounds:
    def __init__(self, tables: Tables, vocab_size: int) -> None:
        self._tables, self._tokens = tables.all.numpy(), tables.tokens.numpy()
        self._vocab_size = vocab_size

    def select(self, decodes: Decodes) -> Chosen:
        lanes, lengths = decodes.lanes, self._tables[decodes.lanes, LENGTH].astype(np.int64)
        selection = select(decodes.proposal, self._tokens, lanes, lengths, self._vocab_size)
        row, place = selection.drafts.present.nonzero()
        self._tokens[lanes[row], lengths[row] + place] = selection.drafts.tokens[row, place]
        sizes = selection.drafts.counts + 1
        return Chosen([Spans(lanes, lengths - 1, sizes, sizes, lengths)], read=lambda: selection)

    def lay_out(self, chosen: Chosen, prepared: "Pass") -> None:
        """The host has described these rows like any others."""

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        [spans], (reports, tokens) = chosen.spans, samples.numpy()[:2]
        firsts, places = spans.sizes.cumsum() - spans.sizes, np.arange(spans.sizes.max())
        agreed = reports.take(firsts[:, None] + places, mode="clip") == 1
        accepted = (agreed & (places < spans.sizes[:, None] - 1)).argmin(axis=1)
        self._tables[spans.lanes, LENGTH] += accepted + 1
        committed = tokens[firsts[:, None] + np.minimum(places, accepted[:, None])]
        columns = [accepted + 1, reports[firsts + accepted], committed]
        return torch.from_numpy(np.column_stack(columns))

    def fork(self, survey: Spans, first_sample: int, samples: Tensor) -> Tensor:
        lanes, firsts, counts, ends = survey_columns(survey, first_sample)
        lanes, committed = lanes[:, None], (ends - counts)[:, None]
        branches = np.arange(survey.width)
        pending = TokenRows(counts, self._tokens[lanes, committed + np.arange(counts.max())])
        ranked = likeliest_outcomes(pending, firsts, samples.numpy(), survey.width)
        self._tokens[lanes, ends[:, None] + branches] = ranked[1]
        self._tables[lanes, FORKS + branches] = committed + np.maximum(ranked[0], 0)
        return torch.from_numpy(ranked)

    def rebase(self, described: Tensor, tokens: int) -> None:
        fields = described.numpy()[: FIELDS * tokens].reshape(FIELDS, tokens)
        lane, slot, position, visible, _, following, base, _, _ = fields
        if base.any():
            shift = self._tables[lane, base] * (base > 0)
            position += shift
            visible += shift
            # A branch is stored at a known slot, and only its place in the text is not known.
            slot += shift * (base == LENGTH)
            following += shift * (base == LENGTH)
