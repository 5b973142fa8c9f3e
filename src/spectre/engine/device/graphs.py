"""A forward pass as CUDA graphs: changes to the tables, the model, and sampling.

A call into torch that comes only once a round takes up to 0.1 ms. Here a pass needs one copy and
one replay to begin.
"""

import gc
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spectre.engine.device import batch as batches
from spectre.engine.device.batch import Changes
from spectre.kernels import Memory
from spectre.kernels.layout import Shape
from spectre.models.decoder import Model
from spectre.speculation.arrays import Ints

# A larger step hides the host's time anyway, and its logits would hold much memory.
MOST_SAMPLED = 1024

# Takes some work. Returns a call that repeats it, and the tensor that each repeat fills.
Record = Callable[[Callable[[], Tensor]], tuple[Callable[[], None], Tensor]]


def cuda_recorder() -> Record:
    """Its graphs share their memory, so the largest should come first."""
    pool = torch.cuda.graph_pool_handle()

    def record(work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        work()  # compiles, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # a collection could free another graph, which would end the capture
        try:
            graph.capture_begin(pool)
            output = work()
            graph.capture_end()
        finally:
            gc.enable()
        return graph.replay, output

    return record


def _parts(shape: Shape) -> list[int]:
    """The sizes of a step's inputs: its description, its picks, and the two halves of changes."""
    room = 2 * shape.tokens + 64  # for a prompt that fits in the step, with its pages and settings
    return [batches.described_size(shape), shape.tokens, room, room]


def inputs_size(tokens: int) -> int:
    return sum(_parts(Shape(tokens, 1, recurrent=True)))


class Graph:
    """All graphs read the same `inputs`, each in its own layout."""

    def __init__(
        self,
        model: Model,
        memory: Memory,
        shape: Shape,
        inputs: Tensor,
        padding: Ints,
        record: Record,
        rebase: Callable[[Tensor, int], None],
        *,
        samples: bool,
    ) -> None:
        """`padding` describes a step of this shape that has nothing else."""
        self._tables = tables = memory.tables
        size, tokens, self._room, _ = parts = _parts(shape)
        self._starts = size, size + tokens, size + tokens + self._room
        # Unused picks are never read, and unused changes go to the padding's lane.
        self._spare = np.repeat([-1, tables.all.numel() - 1, 0], parts[1:])
        self._inputs = inputs[: sum(parts)].copy_(torch.from_numpy(np.append(padding, self._spare)))
        self.described, self.picks, places, values = self._inputs.split_with_sizes(parts)
        self.batch = batches.view(self.described, shape, [])

        def forward() -> Tensor:
            tables.all.view(-1).scatter_(0, places, values.int())
            rebase(self.described, tokens)
            return model.forward(self.batch, memory)

        def sample() -> Tensor:
            logits = model.logits(self.hidden[self.picks])
            return model.sample(logits, self.picks, self.batch, tables)

        self.forward, self.hidden = record(forward)
        self._sampler = record(sample) if samples and tokens <= MOST_SAMPLED else None
        self.absorb = (
            record(lambda: model.absorb(self.batch, memory))[0] if model.draft_head else None
        )

    def load(self, described: Ints, picks: Ints, changes: Changes) -> None:
        staged = torch.empty(len(self._inputs), dtype=torch.int64, pin_memory=self._inputs.is_cuda)
        array, (picks_at, places_at, values_at) = staged.numpy(), self._starts
        array[:picks_at], array[picks_at:] = described, self._spare
        array[picks_at : picks_at + len(picks)] = picks
        if (count := len(changes.places)) > self._room:
            batches.apply_changes(self._tables, changes)
        elif count:
            array[places_at : places_at + count] = changes.places
            array[values_at : values_at + count] = changes.values
        self._inputs.copy_(staged, non_blocking=True)

    def sample(self, count: int) -> Tensor | None:
        """As `Ops.sample`, with more columns than the `count` picks. None if the caller should."""
        # The graph works out logits for every token, which is wasted on a step of mostly prompts.
        if self._sampler is None or not count or len(self.picks) > 64 + 4 * count:
            return None
        replay, samples = self._sampler
        replay()
        return samples
