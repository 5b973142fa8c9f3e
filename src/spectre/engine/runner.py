"""Runs steps on the device. `launch` returns at once, and `collect` reads the result."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.engine import batch as batches
from spectre.engine.batch import TAIL, Batch, Rows, Shape, Tables
from spectre.engine.device import Capacity, Hooks
from spectre.engine.kernels import Memory
from spectre.engine.model import Model
from spectre.engine.pages import PAGE
from spectre.engine.sequence import NO_SAMPLES, Row, Samples
from spectre.engine.weights import rotary_table

# Close enough together that padding costs little once matrix products stop being free.
BUCKETS = (
    *(1, 2, 4, 8, 12),
    *range(16, 64, 8),
    *range(64, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2049, 128),
)


class Ticket(NamedTuple):
    result: Tensor | None
    began: "torch.cuda.Event | None"
    ended: "torch.cuda.Event | None"
    seconds: float

    def done(self) -> bool:
        return self.ended is None or self.ended.query()


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    described: Tensor
    batch: Batch
    hidden: Tensor


class Runner:
    def __init__(self, model: Model, capacity: Capacity, *, urgent: bool = False) -> None:
        """An `urgent` runner's kernels go before those of another on the same GPU."""
        self.model, self.capacity = model, capacity
        device, size = model.device, model.size
        shape = size.layers, capacity.pages * PAGE, 2, size.kv_heads, size.head
        self.memory = Memory(
            Tables(capacity.lanes, capacity.window, device),
            list(torch.empty(shape, dtype=model.dtype, device=device)),
            rotary_table(model.config, capacity.window + TAIL, device),
        )
        # Whether `launch` leaves the host free, so that a second step can be queued.
        self.overlaps = device.type == "cuda"
        self.vocab_size = size.vocab
        self._stream = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
        self._graphs: dict[Shape, _Graph] = {}
        self._buckets: list[int] = []
        self._described = torch.zeros(
            batches.described_size(Shape(BUCKETS[-1], 1)), dtype=torch.int64, device=device
        )

    @property
    def padded_to(self) -> int:
        """The largest step that is padded to a graph's size."""
        return max(self._buckets, default=0)

    def _on_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def _shape(self, tokens: int, rows: Rows) -> Shape:
        if (index := bisect_left(self._buckets, tokens)) < len(self._buckets):
            tokens = self._buckets[index]
        return Shape(tokens, self.model.ops.tile(tokens, rows))

    @torch.inference_mode()
    def capture(self) -> None:
        """Records a CUDA graph for each bucket. Largest first, so the rest reuse its memory."""
        buckets = BUCKETS[: bisect_left(BUCKETS, self.capacity.step_tokens) + 1]
        decodes = buckets[: bisect_left(buckets, self.capacity.lanes) + 1]
        shapes = {self._shape(size, rows) for size in buckets for rows in (Rows.SHORT, Rows.LONG)}
        shapes |= {self._shape(size, Rows.SINGLE) for size in decodes}
        pool = torch.cuda.graph_pool_handle()
        with self._on_stream():
            for shape in sorted(shapes, reverse=True):
                described = self._described[: batches.described_size(shape)]
                batch = batches.view(described.copy_(self._upload([], shape, 1)[0]), shape, [])
                self.model.forward(batch, self.memory)  # compiles, which a capture cannot
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                hidden = self.model.forward(batch, self.memory)
                graph.capture_end()
                self._graphs[shape] = _Graph(graph, described, batch, hidden)
        self._buckets = list(buckets)

    def _upload(self, rows: list[Row], shape: Shape, steps: int) -> Sequence[Tensor]:
        """Brings the tables up to date. Returns each step's description, and then the picks."""
        tables = self.memory.tables
        first, picks = batches.describe(rows, shape, tables.padding_lane, self.model.ops.workers)
        described = [first]
        while len(described) < steps:
            described.append(batches.advance(described[-1], len(picks)))
        places, values = tables.changes(rows)
        rest = np.fromiter(places + values, np.int64)
        packed = torch.from_numpy(np.concatenate([*described, picks, rest]))
        if self._stream:
            packed = packed.pin_memory().to(self.model.device, non_blocking=True)
        *parts, at, new = packed.split_with_sizes(
            [len(first)] * steps + [len(picks), len(places), len(values)]
        )
        if places:
            tables.all.view(-1).scatter_(0, at, new.int())
        return parts

    @torch.inference_mode()
    def launch(self, rows: list[Row], hooks: Hooks | None = None, steps: int = 1) -> Ticket:
        """Starts a step. With more `steps`, each takes the last one's samples as its tokens."""
        started, tokens = time.perf_counter(), sum(row.size for row in rows)
        shape, results = self._shape(tokens, Rows.of(rows, tokens)), []
        graph = self._graphs.get(shape)
        with self._on_stream():
            *descriptions, picks = self._upload(rows, shape, steps)
            began = self._mark()
            for step, described in enumerate(descriptions):
                if graph:
                    graph.described.copy_(described)
                    graph.graph.replay()
                    batch, hidden = graph.batch, graph.hidden
                else:
                    batch = batches.view(described, shape, rows, step)
                    hidden = self.model.forward(batch, self.memory)
                if len(picks):
                    picked = hidden[:tokens] if len(picks) == tokens else hidden[picks]
                    logits = self.model.logits(picked)
                    logits = hooks.adjust(logits) if hooks else logits
                    results.append(self.model.ops.sample(logits, picks, batch, self.memory.tables))
            result = torch.cat(results, dim=1) if steps > 1 else results[0] if results else None
            if hooks:
                hooks.observe(hidden, None if result is None else result[1], self.model.logits)
            if result is not None:
                result = result.to("cpu", non_blocking=True)
            return Ticket(result, began, self._mark(), time.perf_counter() - started)

    def _mark(self) -> "torch.cuda.Event | None":
        if self._stream is None:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def collect(self, ticket: Ticket) -> tuple[Samples, float]:
        """The samples, and the seconds that the device took."""
        seconds = ticket.seconds
        if ticket.began and ticket.ended:
            ticket.ended.synchronize()
            seconds = ticket.began.elapsed_time(ticket.ended) / 1000
        return NO_SAMPLES if ticket.result is None else Samples.of(ticket.result.numpy()), seconds
