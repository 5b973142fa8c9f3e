"""One model's forward passes, in graphs where it has them. Callers choose the stream."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spectre.engine.device import batch as batches
from spectre.engine.device import states
from spectre.engine.device.batch import Room
from spectre.engine.device.graphs import Graph, Record, inputs_size
from spectre.engine.device.interface import Capacity, Hooks
from spectre.engine.device.transfer import upload
from spectre.engine.sequence import Row
from spectre.engine.step import Spans
from spectre.kernels import Memory
from spectre.kernels.layout import Batch, Rows, Shape
from spectre.models.decoder import Model
from spectre.speculation.arrays import Ints, TokenRows
from spectre.speculation.policy.plan import TREE_TOKENS

# Close enough together that padding costs little once matrix multiplications stop being free.
BUCKETS = (
    *(1, 2, 4, 8, 12),
    *range(16, 64, 8),
    *range(64, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2049, 128),
)
CHEAPER_TOKENS = 512  # a larger step is compute-bound, and not worth a second graph


def bucket_for(tokens: int) -> int:
    return (*BUCKETS, tokens)[bisect_left(BUCKETS, tokens)]


@dataclass(slots=True)
class Pass:
    """One whose inputs are on the device. They stay there until the next is prepared."""

    model: Model
    described: Tensor
    batch: Batch
    picks: Tensor
    count: int  # of the picks
    rows: list[Row]
    graph: Graph | None
    hidden: Tensor | None = None


class Passes:
    def __init__(
        self,
        model: Model,
        memory: Memory,
        capacity: Capacity,
        rebase: Callable[[Tensor, int], None],
        cheaper: Model | None = None,
    ) -> None:
        """A `cheaper` form of the model takes the passes that only draft."""
        self.model, self.memory, self._capacity = model, memory, capacity
        self._rebase, self._cheaper = rebase, cheaper
        # How many tokens each lane's recurrent state holds, once the passes under way are done.
        self.folded = np.zeros(capacity.lanes, np.int64)
        self._graphs: dict[Shape, Graph] = {}
        self._buckets: list[int] = []

    @property
    def padded_to(self) -> int:
        """The largest step that is padded to a graph's size."""
        return max(self._buckets, default=0)

    def _padded(self, tokens: int) -> int:
        return bucket_for(tokens) if tokens <= self.padded_to else tokens

    def _shape(self, tokens: int, rows: Rows) -> Shape:
        tile, recurrent = self.model.ops.tile(tokens, rows), self.memory.states is not None
        return Shape(tokens, tile, recurrent, trees=rows is Rows.TREES)

    def _model_for(self, shape: Shape) -> Model:
        return self._cheaper if shape.lent and self._cheaper else self.model

    def _describe(
        self, spans: list[Spans], rows: list[Row], shape: Shape, room: Room
    ) -> tuple[Ints, Ints]:
        described, picks = batches.describe(spans, shape, self.memory.tables.padding_lane, room)
        if shape.recurrent:
            described = np.append(described, states.describe(spans, rows, shape, room, self.folded))
        return described, picks

    def capture(self, record: Record) -> None:
        """Records graphs for each bucket. Largest first, so the rest reuse its memory."""
        if not self.model.network.fits_graphs:
            return
        buckets = BUCKETS[: bisect_left(BUCKETS, self._capacity.step_tokens) + 1]
        decodes = buckets[: bisect_left(buckets, self._capacity.lanes) + 1]
        short = {self._shape(size, Rows.SHORT) for size in buckets}
        short |= {self._shape(size, Rows.SINGLE) for size in decodes}
        shapes = short | {self._shape(size, Rows.LONG) for size in buckets}
        if self._cheaper:
            short |= {each._replace(lent=True) for each in short if each.tokens <= CHEAPER_TOKENS}
        if self._capacity.tree_depth:
            sizes = (size for size in buckets if 1 < size <= TREE_TOKENS)
            short |= {self._shape(size, Rows.TREES) for size in sizes}
        inputs = torch.zeros(inputs_size(buckets[-1]), dtype=torch.int64, device=self.model.device)
        for shape in sorted(shapes | short, reverse=True):
            padding, _ = self._describe([], [], shape, Room())
            self._graphs[shape] = Graph(
                self._model_for(shape), self.memory, shape, inputs, padding, record, self._rebase,
                samples=shape in short,
            )  # fmt: skip
        self._buckets = list(buckets)

    def prepare(
        self, spans: list[Spans], rows: list[Row], room: Room, *, only_drafts: bool = False
    ) -> Pass:
        """`rows` are those of the spans that prefill a sequence."""
        tables, device = self.memory.tables, self.model.device
        if self.memory.states:
            states.restore(self.memory.states, rows, self.folded)
        if likely := (self._cheaper or self.model).likely:
            for sequence, start, size, *_ in rows:
                if sequence.lent:
                    first = start if sequence.uploaded else 0
                    likely.notice(sequence.tokens[first : start + size])
            for each in spans:
                if each.tokens is not None:
                    likely.notice(each.tokens[TokenRows(each.sizes, each.tokens).present])
        tokens = room.rows + room.drafts + sum(int(each.sizes.sum()) for each in spans)
        kind = batches.kind_of(spans, room)
        shape = self._shape(self._padded(tokens), kind)
        is_small = shape.tokens <= CHEAPER_TOKENS and kind is not Rows.LONG
        if self._cheaper and only_drafts and is_small:
            shape = shape._replace(lent=True)
        described, picks = self._describe(spans, rows, shape, room)
        changes = batches.changes_for(tables, rows, self.folded)
        changes, model = batches.with_tokens(changes, tables, spans), self._model_for(shape)
        if graph := self._graphs.get(shape):
            graph.load(described, picks, changes)
            return Pass(model, graph.described, graph.batch, graph.picks, len(picks), rows, graph)
        batches.apply_changes(tables, changes)
        self._rebase(uploaded := upload(described, device), shape.tokens)
        # On a CPU, `uploaded` is the same memory as `described`, so the slots there are final.
        sizes = np.concatenate([each.sizes for each in spans] or [picks[:0]])
        firsts = room.rows + room.drafts + sizes.cumsum() - sizes
        columns = np.array([described[firsts], described[shape.tokens + firsts], sizes])
        places = list(zip(*columns.tolist(), strict=True))
        batch = batches.view(uploaded, shape, places)
        return Pass(model, uploaded, batch, upload(picks, device), len(picks), rows, None)

    def forward(self, prepared: Pass) -> None:
        if prepared.graph:
            prepared.graph.forward()
            prepared.hidden = prepared.graph.hidden
        else:
            prepared.hidden = prepared.model.forward(prepared.batch, self.memory)
        if self.memory.states:
            states.save(self.memory.states, prepared.rows)

    def absorb(self, prepared: Pass) -> None:
        """Gives the draft head, if there is one, the states of a pass that has been sampled."""
        if prepared.graph and prepared.graph.absorb:
            prepared.graph.absorb()
        elif prepared.model.draft_head:
            prepared.model.absorb(prepared.batch, self.memory)

    def sample(self, prepared: Pass, hooks: Hooks | None = None) -> Tensor | None:
        """As `Ops.sample` gives them, perhaps with more columns. None if no token needs one."""
        model, hidden, count = prepared.model, prepared.hidden, prepared.count
        assert hidden is not None
        samples = prepared.graph.sample(count) if prepared.graph and not hooks else None
        if samples is None and count:
            picks = prepared.picks[:count]
            logits = model.logits(hidden if count == len(hidden) else hidden[picks])
            logits = hooks.adjust(logits) if hooks else logits
            samples = model.sample(logits, picks, prepared.batch, self.memory.tables)
        if hooks:
            hooks.observe(hidden, None if samples is None else samples[1], model.logits)
        return samples
