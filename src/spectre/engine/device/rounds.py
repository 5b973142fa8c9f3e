"""The stages of a round around the forward pass: select, commit, and a drafter's fork.

On a CPU they are numpy, on the same tables. `cuda_rounds.py` queues them on a GPU instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spectre.engine.step import Decodes, Kind, Spans
from spectre.kernels import Memory
from spectre.kernels.layout import FIELDS, FORKS, LENGTH, NOT_FINITE, PAGE
from spectre.speculation.arrays import Branches, Ints, Selection, TokenRows
from spectre.speculation.drafter.outcomes import likeliest_outcomes
from spectre.speculation.selection import select, select_trees
from spectre.speculation.trees import accepted_path

if TYPE_CHECKING:
    from spectre.engine.device.passes import Pass


@dataclass(slots=True)
class Chosen:
    """The drafts that a step's decodes verify."""

    spans: list[Spans]  # their rows, if the host knows them
    state: Any = None  # whatever else `lay_out` and `commit` need
    rows: int = 0  # if only the device knows its rows, this is the room that the step leaves them
    drafts: int = 0
    offered: bool = False  # whether the selection is known only once the device has made it
    read: Callable[[], Selection] | None = None  # None if no request had a candidate
    deliver: Callable[[Branches], None] | None = None  # if the device waits for some
    trees: bool = False

    @property
    def tokens(self) -> int:
        return self.rows + self.drafts + sum(int(each.sizes.sum()) for each in self.spans)


class Rounds(Protocol):
    def select(self, decodes: Decodes) -> Chosen:
        """Chooses among the candidates. The proposers on the device must have drafted."""

    def lay_out(self, chosen: Chosen, prepared: "Pass") -> None:
        """Describes the rows for which the pass has left room."""

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        """Moves each length on. For each request, the result has how many tokens it commits, what
        the sampler reported of the last, and then those tokens.

        What a tree's accepted nodes have stored moves to where a chain would have left it.
        """

    def fork(self, survey: Spans, first_sample: int, samples: Tensor) -> Tensor:
        """Begins each session's branches. The result is that of `likeliest_outcomes`."""

    def rebase(self, described: Tensor, tokens: int) -> None:
        """Adds to each token's place what its `Batch.base` points to."""


def survey_columns(survey: Spans, first_sample: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Each session's lane, its first sample, its pending drafts, and the slot after them."""
    firsts = first_sample + survey.sampled.cumsum() - survey.sampled
    return survey.lanes, firsts, survey.sampled - 1, survey.starts + survey.sizes


def _accepted_paths(chosen: Chosen, samples: Ints, firsts: Ints) -> TokenRows:
    """Of each tree: its root as 0, and then one more than the index of each accepted node."""
    [spans], nodes = chosen.spans, chosen.state
    assert spans.ancestors is not None
    sampled = [each.tolist() for each in np.split(samples, firsts[1:])]
    trees = zip(nodes.lists(), spans.ancestors.tolist(), sampled, strict=True)
    return TokenRows.of([[0, *(1 + node for node in accepted_path(*tree))] for tree in trees])


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """If torch copied entries, its threads would wake, and spin on the C kernels' cores."""
    return tensor.view(torch.uint8).numpy()


class HostRounds:
    def __init__(self, memory: Memory, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._caches = [(_as_bytes(each.kv), each.group) for each in memory.caches]
        self._pages = [each.numpy() for each in memory.tables.pages]
        self._rings = list(map(_as_bytes, memory.states.rings if memory.states else ()))
        self._head = memory.head and (_as_bytes(memory.head.of_step), _as_bytes(memory.head.last))
        self._tables, self._tokens = memory.tables.all.numpy(), memory.tables.tokens.numpy()

    def select(self, decodes: Decodes) -> Chosen:
        lanes, lengths = decodes.lanes, self._tables[decodes.lanes, LENGTH].astype(np.int64)
        inputs = decodes.proposal, self._tokens, lanes, lengths, self._vocab_size
        if trees := decodes.proposal.has_trees:
            drafts, ancestors, origins = select_trees(*inputs)
            selection = Selection.of_trees(drafts, ancestors, origins)
        else:
            drafts = (selection := select(*inputs)).drafts
        row, place = drafts.present.nonzero()
        self._tokens[lanes[row], lengths[row] + place] = drafts.tokens[row, place]
        sizes = drafts.counts + 1
        spans = Spans(lanes, lengths - 1, sizes, sizes, lengths)
        if trees:
            spans = spans._replace(settled=lengths - 1, kind=Kind.TREE, ancestors=ancestors)
        return Chosen([spans], drafts, read=lambda: selection, trees=trees)

    def lay_out(self, chosen: Chosen, prepared: "Pass") -> None:
        """The host has described these rows like any others."""

    def commit(self, chosen: Chosen, samples: Tensor) -> Tensor:
        [spans], (reports, tokens) = chosen.spans, samples.numpy()[:2]
        firsts, places = spans.sizes.cumsum() - spans.sizes, np.arange(spans.sizes.max())
        # Each path has the places in its row whose samples are committed.
        if chosen.trees:
            paths = _accepted_paths(chosen, np.where(reports == NOT_FINITE, -1, tokens), firsts)
            self._move_entries(spans, paths)
        else:
            agreed = reports.take(firsts[:, None] + places, mode="clip") == 1
            accepted = (agreed & (places < spans.sizes[:, None] - 1)).argmin(axis=1)
            paths = TokenRows(accepted + 1, np.tile(places, (len(firsts), 1)))
        up_to_the_last = np.minimum(places, paths.counts[:, None] - 1)
        kept = firsts[:, None] + np.take_along_axis(paths.tokens, up_to_the_last, axis=1)
        if chosen.trees:  # the sampler has left a chain's tokens in their places
            self._tokens[spans.lanes[:, None], spans.starts[:, None] + 1 + places] = tokens[kept]
        self._tables[spans.lanes, LENGTH] += paths.counts
        if self._head:
            of_step, last = self._head
            last[spans.lanes] = of_step[kept[:, -1]]
        return torch.from_numpy(np.column_stack([paths.counts, reports[kept[:, -1]], tokens[kept]]))

    def _move_entries(self, spans: Spans, paths: TokenRows) -> None:
        row, rank = (paths.present & (paths.tokens != np.arange(paths.tokens.shape[1]))).nonzero()
        lanes, slots = spans.lanes[row], spans.starts[row] + [paths.tokens[row, rank], rank]
        places = [pages[lanes, slots // PAGE] * PAGE + slots % PAGE for pages in self._pages]
        for cache, group in self._caches:
            source, to = places[group]
            cache[to] = cache[source]
        for ring in self._rings:
            source, to = slots % ring.shape[2]
            ring[:, lanes, to] = ring[:, lanes, source]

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
        lane, slot, position, visible, _, following, base, *_ = fields
        if base.any():
            shift = self._tables[lane, base] * (base > 0)
            position += shift
            visible += shift
            # A branch is stored at a known slot, and only its place in the text is not known.
            slot += shift * (base == LENGTH)
            following += shift * (base == LENGTH)
