"""Runs steps on the device. `launch` returns at once, and `collect` reads the result."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spectre.engine.device import batch as batches
from spectre.engine.device.batch import NO_CHANGES, Changes
from spectre.engine.device.graphs import Graph, Record, Stage, inputs_size
from spectre.engine.device.interface import Capacity, Hooks
from spectre.engine.device.transfer import upload
from spectre.engine.sequence import NO_DECODES, NO_SAMPLES, Decodes, Row, Samples
from spectre.kernels import Memory
from spectre.kernels.layout import PAGE, TAIL, Batch, Rows, Shape, Tables
from spectre.models.decoder import Model
from spectre.models.weights import rotary_table
from spectre.protocol.messages import MAX_DEPTH
from spectre.speculation.arrays import Ints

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
    results: list[NDArray[np.int32]]  # of each step, once it is done
    stages: list[Stage]
    began: "torch.cuda.Event | None"
    ended: "torch.cuda.Event | None"
    seconds: float

    def done(self) -> bool:
        return self.ended is None or self.ended.query()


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
        self._inputs = torch.zeros(inputs_size(BUCKETS[-1]), dtype=torch.int64, device=device)
        self._stream = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the new stream would not wait for what is set up above
            self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
            self._outer_stream = torch.cuda.current_stream(device)
        self._graphs: dict[Shape, Graph] = {}
        self._buckets: list[int] = []
        self._stages: list[Stage] = []  # that no step is using

    @property
    def padded_to(self) -> int:
        """The largest step that is padded to a graph's size."""
        return max(self._buckets, default=0)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """torch's own context takes 0.1 ms to find the device and its stream."""
        if self._stream:
            torch.cuda.set_stream(self._stream)
        try:
            yield
        finally:
            if self._stream:
                torch.cuda.set_stream(self._outer_stream)

    def _shape(self, tokens: int, rows: Rows) -> Shape:
        if (index := bisect_left(self._buckets, tokens)) < len(self._buckets):
            tokens = self._buckets[index]
        return Shape(tokens, self.model.ops.tile(tokens, rows))

    @torch.inference_mode()
    def capture(self, record: Record) -> None:
        """Records graphs for each bucket. Largest first, so the rest reuse its memory."""
        buckets = BUCKETS[: bisect_left(BUCKETS, self.capacity.step_tokens) + 1]
        decodes = buckets[: bisect_left(buckets, self.capacity.lanes) + 1]
        short = {self._shape(size, Rows.SHORT) for size in buckets}
        short |= {self._shape(size, Rows.SINGLE) for size in decodes}
        shapes = short | {self._shape(size, Rows.LONG) for size in buckets}
        with self._on_stream():
            for shape in sorted(shapes, reverse=True):
                self._graphs[shape] = Graph(
                    self.model, self.memory, shape, self._inputs, record, samples=shape in short
                )
        self._buckets = list(buckets)
        self._stages = [Stage(self._inputs) for _ in range(2 * MAX_DEPTH)]

    def _describe(self, rows: list[Row], decodes: Decodes) -> tuple[Shape, Ints, Ints, Changes]:
        tables, workers = self.memory.tables, self.model.ops.workers
        tokens = decodes.size + sum(row.size for row in rows)
        shape = self._shape(tokens, batches.kind_of(rows, tokens, decodes))
        described, picks = batches.describe(rows, shape, tables.padding_lane, workers, decodes)
        return shape, described, picks, batches.changes_for(tables, rows, decodes)

    def rehearse(self, decodes: Decodes) -> None:
        if not decodes.size:
            return
        shape, described, picks, changes = self._describe([], decodes)
        if (graph := self._graphs.get(shape)) and self._stages:
            graph.stage(self._stages[-1], described, picks, changes)

    @torch.inference_mode()
    def launch(
        self,
        rows: list[Row],
        hooks: Hooks | None = None,
        steps: int = 1,
        decodes: Decodes = NO_DECODES,
    ) -> Ticket:
        """Starts a step. With more `steps`, each takes the last one's samples as its tokens."""
        started, model, tables = time.perf_counter(), self.model, self.memory.tables
        shape, described, picks, changes = self._describe(rows, decodes)
        graph = self._graphs.get(shape)
        began, results, stages = None, [], []
        with self._on_stream():
            for step in range(steps):
                if step:
                    described, changes = batches.advance(described, len(picks)), NO_CHANGES
                if graph:
                    stages.append(self._stages.pop() if self._stages else Stage(self._inputs))
                    graph.load(stages[-1], described, picks, changes)
                    began = began or self._mark()
                    graph.forward()
                    result = None if hooks else graph.sample(stages[-1], len(picks))
                    if result is None:
                        picked = graph.picks[: len(picks)]
                        result = self._sample(graph.hidden, picked, graph.batch, hooks)
                else:
                    batches.apply_changes(tables, changes)
                    batch = batches.view(
                        upload(described, model.device), shape, rows, step, decodes
                    )
                    picked, began = upload(picks, model.device), began or self._mark()
                    result = self._sample(model.forward(batch, self.memory), picked, batch, hooks)
                results.append(result)
            return Ticket(results, stages, began, self._mark(), time.perf_counter() - started)

    def _sample(
        self, hidden: Tensor, picks: Tensor, batch: Batch, hooks: Hooks | None
    ) -> NDArray[np.int32]:
        model, result = self.model, None
        if len(picks):
            logits = model.logits(hidden if len(picks) == len(hidden) else hidden[picks])
            logits = hooks.adjust(logits) if hooks else logits
            result = model.ops.sample(logits, picks, batch, self.memory.tables)
        if hooks:
            hooks.observe(hidden, None if result is None else result[1], model.logits)
        return NO_SAMPLES.result if result is None else result.to("cpu", non_blocking=True).numpy()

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
        samples = Samples(np.concatenate(ticket.results, axis=1))
        self._stages += ticket.stages
        return samples, seconds
