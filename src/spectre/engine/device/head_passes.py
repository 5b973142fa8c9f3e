"""A draft head's passes, in graphs where it has them. All that they depend on is on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.engine.device import batch as batches
from spectre.engine.device.batch import Room
from spectre.engine.device.graphs import Record
from spectre.engine.device.passes import BUCKETS, bucket_for
from spectre.engine.device.transfer import upload
from spectre.engine.step import Kind, Spans
from spectre.kernels import Memory
from spectre.kernels.layout import FIELDS, LENGTH, Rows, Shape
from spectre.models.families.network import Step
from spectre.models.heads.head import Head
from spectre.speculation.arrays import MAX_NODES, NO_ROWS, Ints
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.policy.plan import TREE_ROWS

# For a tree, a head that drafts a token at a time extends this many paths. A wider beam gains
# about 2% more on the recorded traces.
BEAM = CANDIDATES
# A job has at most this many tokens in a pass, so a large batch gets shorter blocks.
MOST_TOKENS = 1024


class Drafted(NamedTuple):
    """What a model has drafted, in passes of `width` paths. The first is its own likeliest."""

    samples: Tensor  # [row, pass, path, field], with the fields of `Ops.sample`
    # [row, pass, path]: which of that pass's candidates each path of the next pass takes. With
    # None, all of them lead to the next pass if it is a block's, and else only the first.
    taken: Tensor | None = None
    in_blocks: bool = False


class _Job:
    """The passes for one shape. A shape with `trees` is that of a beam."""

    def __init__(self, owner: "HeadPasses", shape: Shape) -> None:
        self._head, self._memory, self._rebase = owner.head, owner.memory, owner.rebase
        count, self._shape = shape.tokens, shape
        self.described = owner.inputs[: batches.described_size(shape)]
        self.batch = batches.view(self.described, shape, [])
        self._places = self.described[: FIELDS * count].view(FIELDS, count)[1:4]
        self._states, self._each = owner.states[:count], owner.indices[:count]
        self._tokens, self._bits, self._products = (each[:count] for each in owner.paths)
        self.begin: Callable[[], object] = self._begin
        self.step: Callable[[], Tensor] = self._step

    def capture(self, record: Record, padding: Ints) -> None:
        self.described.copy_(torch.from_numpy(padding))
        self.begin, _ = record(self._begin)
        replay, samples = record(self._step)

        def step() -> Tensor:
            replay()
            return samples.clone()

        self.step = step

    def _begin(self) -> Tensor:
        """Each path starts from its request's last token, and the state before that."""
        batch, tables, states = self.batch, self._memory.tables, self._memory.head
        assert states is not None
        self._rebase(self.described, self._shape.tokens)
        last = tables.all[batch.lane, LENGTH].long().clamp_(min=1) - 1
        self._tokens.copy_(tables.tokens[batch.lane, last])
        if self._head.in_blocks:
            return self._tokens.masked_fill_(batch.position > last, -1)
        if self._shape.trees:  # all paths are the same at first, so only one counts
            self._bits.copy_(batch.ancestors)
            self._products.copy_(batch.ancestors == 1)
        return torch.index_select(states.last, 0, batch.lane, out=self._states)

    def _step(self) -> Tensor:
        head, batch, memory = self._head, self.batch, self._memory
        logits, states = head.forward(Step(head.ops, batch, memory), self._tokens, self._states)
        # A sampler is given the position before the token that it draws, which decides the noise.
        before = batch._replace(position=batch.position + (-1 if head.in_blocks else 1))
        samples = head.sample(logits, self._each, before, memory.tables)
        if self._shape.trees:
            return torch.cat([samples, self._extend_beams(samples, states)])
        if not head.in_blocks:
            self._tokens.copy_(samples[1])
            self._states.copy_(states)
            self._places += 1
        return samples

    def _extend_beams(self, samples: Tensor, states: Tensor) -> Tensor:
        """Goes on with each request's likeliest paths, and returns which candidates those take."""
        batch, candidates = self.batch, BEAM * CANDIDATES
        tokens, bits = samples[1:].view(2, CANDIDATES, -1).transpose(1, 2)
        products = (self._products[:, None] * bits.view(torch.float32)).reshape(-1, candidates)
        ranked = products.clone()
        ranked[:, 0] = 2  # the chain of first choices always goes on
        taken: Tensor = ranked.topk(BEAM).indices
        parents = (taken // CANDIDATES + self._each[::BEAM, None]).view(-1)
        self._products.copy_(products.gather(1, taken).view(-1))
        self._tokens.copy_(tokens.reshape(-1, candidates).gather(1, taken).view(-1))
        torch.index_select(states.clone(), 0, parents, out=self._states)
        self._bits <<= BEAM
        torch.bitwise_or(batch.ancestors[parents], self._bits, out=batch.ancestors)
        batch.slot.add_(BEAM)
        batch.position.add_(1)
        return taken.view(1, -1).int()


class HeadPasses:
    def __init__(self, head: Head, memory: Memory, rebase: Callable[[Tensor, int], None]) -> None:
        assert memory.head is not None
        self.head, self.memory, self.rebase = head, memory, rebase
        lanes, device = memory.tables.padding_lane, memory.tables.all.device
        self._most = bucket_for(
            max(min(lanes * (1 + head.most_drafts), MOST_TOKENS), 2 * lanes)
            if head.in_blocks
            else max(lanes, min(lanes, TREE_ROWS) * BEAM)
        )
        # All jobs share these.
        self.indices = torch.arange(self._most, device=device)
        self.inputs = self.indices.new_zeros(batches.described_size(Shape(self._most, 1)))
        self.states = memory.head.last.new_zeros(self._most, head.state_size)
        self.paths = *self.indices.new_zeros(2, self._most), torch.zeros(self._most, device=device)
        self._graphs: dict[Shape, _Job] = {}

    def _shape(self, tokens: int, *, beams: bool) -> Shape:
        rows = Rows.SHORT if beams or self.head.in_blocks else Rows.SINGLE
        return Shape(tokens, self.head.ops.tile(tokens, rows), trees=beams)

    def deepest(self, rows: int, *, beams: bool) -> int:
        if self.head.in_blocks:
            return min(self.head.most_drafts, self._most // rows - 1)
        return min(self.head.most_drafts, MAX_NODES // BEAM if beams else MAX_NODES)

    def capture(self, record: Record, *, trees: bool) -> None:
        lanes = self.memory.tables.padding_lane
        most = self._most if self.head.in_blocks else bucket_for(lanes)
        shapes = [self._shape(size, beams=False) for size in BUCKETS if size <= most]
        if trees and not self.head.in_blocks:
            sizes = {bucket_for(BEAM * (1 + rows)) for rows in range(min(lanes, TREE_ROWS))}
            shapes += [self._shape(size, beams=True) for size in sizes]
        for shape in sorted(shapes, reverse=True):
            self._graphs[shape] = job = _Job(self, shape)
            job.capture(record, self._describe(NO_ROWS, NO_ROWS, 1, shape))

    def _describe(self, lanes: Ints, lengths: Ints, width: int, shape: Shape) -> Ints:
        first = -1 if self.head.in_blocks else -2  # counted from each request's length
        starts, sizes = np.full(len(lanes), first), np.full(len(lanes), width)
        spans = [Spans(lanes, starts, sizes, sizes, lengths, Kind.RELATIVE)] if len(lanes) else []
        described, _ = batches.describe(spans, shape, self.memory.tables.padding_lane, Room())
        fields = described.reshape(FIELDS, -1)[:, : sizes.sum()]
        _, slot, position, visible, _, following, *_, ancestors = fields
        following[:] = 0  # a sampler has to store its token somewhere, and nothing is there yet
        if self.head.in_blocks:
            visible[:] = first + width
        if shape.trees:
            position[:], visible[:], ancestors[:] = first, first, 1 << (slot - first)
        return described

    def draft(self, lanes: Ints, lengths: Ints, depth: int, *, beams: bool) -> Drafted:
        """Queues a job. The requests have at least these lengths."""
        in_blocks, rows = self.head.in_blocks, len(lanes)
        beams = beams and not in_blocks
        width = 1 + depth if in_blocks else BEAM if beams else 1
        tokens = bucket_for(rows * width) if self._graphs else rows * width
        shape = self._shape(tokens, beams=beams)
        job = self._graphs.get(shape) or _Job(self, shape)
        described = self._describe(lanes, lengths, width, shape)
        job.described.copy_(upload(described, job.described.device))
        job.batch.spans[:] = [(lane, 0, width) for lane in lanes.tolist()]
        job.begin()
        passes = [job.step() for _ in range(1 if in_blocks else depth)]
        found = torch.stack(passes)[:, :, : rows * width].unflatten(2, (rows, width))
        found = found.permute(2, 0, 3, 1)
        if in_blocks:
            return Drafted(found.transpose(1, 2)[:, 1:], in_blocks=True)
        return Drafted(found[..., :-1], found[..., -1]) if beams else Drafted(found)
