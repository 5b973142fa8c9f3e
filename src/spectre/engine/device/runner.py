"""Runs steps on the device. `launch` returns at once, and `collect` reads the result."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spectre.engine.device import batch as batches
from spectre.engine.device.batch import NO_CHANGES, Changes
from spectre.engine.device.graphs import Graph, Record, Stage, inputs_size
from spectre.engine.device.interface import Capacity, Hooks, Unsampled
from spectre.engine.device.states import Folding
from spectre.engine.device.transfer import upload
from spectre.engine.sequence import NO_DECODES, NO_SAMPLES, Decodes, Row, Samples
from spectre.kernels.layout import Batch, Rows, Shape
from spectre.models.decoder import Model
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
CHEAPER_TOKENS = 512  # a larger step is bound by arithmetic, and not worth a second graph


class Ticket(NamedTuple):
    results: list[NDArray[np.int32]]  # of each step, once it is done
    stages: list[Stage]
    began: "torch.cuda.Event | None"
    ended: "torch.cuda.Event | None"
    seconds: float

    def done(self) -> bool:
        return self.ended is None or self.ended.query()


class Runner:
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        *,
        urgent: bool = False,
        cheaper: Model | None = None,
    ) -> None:
        """An `urgent` runner's kernels go before those of another on the same GPU.

        A `cheaper` form of the model takes the draft steps that hold none of the server's own rows.
        """
        self.model, self.capacity, self._cheaper = model, capacity, cheaper
        device, size = model.device, model.size
        self.memory = model.new_memory(
            capacity.lanes, capacity.window, capacity.pages, capacity.recent
        )
        self._folding = Folding(self.memory.states) if self.memory.states else None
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
        return Shape(tokens, self.model.ops.tile(tokens, rows), self._folding is not None)

    def _model_for(self, shape: Shape) -> Model:
        return self._cheaper if shape.lent and self._cheaper else self.model

    def _take_in(self, rows: list[Row]) -> None:
        """What must be done for new sequences and tokens before they are uploaded."""
        if self._folding:
            self._folding.restore(rows)
        if likely := (self._cheaper or self.model).likely:
            lent = (row.sequence for row in rows if row.sequence.lent)
            likely.notice([token for each in lent for token in each.tokens[each.uploaded_tokens :]])

    @torch.inference_mode()
    def capture(self, record: Record) -> None:
        """Records graphs for each bucket. Largest first, so the rest reuse its memory."""
        buckets = BUCKETS[: bisect_left(BUCKETS, self.capacity.step_tokens) + 1]
        decodes = buckets[: bisect_left(buckets, self.capacity.lanes) + 1]
        short = {self._shape(size, Rows.SHORT) for size in buckets}
        short |= {self._shape(size, Rows.SINGLE) for size in decodes}
        shapes = short | {self._shape(size, Rows.LONG) for size in buckets}
        if self._cheaper:
            short |= {each._replace(lent=True) for each in short if each.tokens <= CHEAPER_TOKENS}
        with self._on_stream():
            for shape in sorted(shapes | short, reverse=True):
                model = self._model_for(shape)
                self._graphs[shape] = Graph(
                    model, self.memory, shape, self._inputs, record, samples=shape in short
                )
        self._buckets = list(buckets)
        self._stages = [Stage(self._inputs) for _ in range(2 * MAX_DEPTH)]

    def _describe(self, rows: list[Row], decodes: Decodes) -> tuple[Shape, Ints, Ints, Changes]:
        tables, workers = self.memory.tables, self.model.ops.workers
        tokens = decodes.size + sum(row.size for row in rows)
        shape = self._shape(tokens, kind := batches.kind_of(rows, tokens, decodes))
        if self._cheaper and shape.tokens <= CHEAPER_TOKENS and kind is not Rows.LONG:
            lent = not decodes.size and all(row.sequence.lent for row in rows)
            shape = shape._replace(lent=lent)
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
    ) -> Ticket | Unsampled:
        """Starts a step. With more `steps`, each takes the last one's samples as its tokens."""
        started, tables = time.perf_counter(), self.memory.tables
        began, results, stages = None, [], []
        with self._on_stream():
            self._take_in(rows)
            shape, described, picks, changes = self._describe(rows, decodes)
            if self._folding:
                described = np.append(described, self._folding.describe(rows, decodes, shape))
            graph, model = self._graphs.get(shape), self._model_for(shape)
            for step in range(steps):
                if step:
                    described, changes = batches.advance(described, shape, len(picks)), NO_CHANGES
                if graph:
                    stages.append(self._stages.pop() if self._stages else Stage(self._inputs))
                    graph.load(stages[-1], described, picks, changes)
                    began = began or self._mark()
                    graph.forward()
                    result = None if hooks else graph.sample(stages[-1], len(picks))
                    hidden, picked, batch = graph.hidden, graph.picks, graph.batch
                else:
                    batches.apply_changes(tables, changes)
                    batch = batches.view(
                        upload(described, model.device), shape, rows, step, decodes
                    )
                    picked, began = upload(picks, model.device), began or self._mark()
                    hidden, result = model.forward(batch, self.memory), None
                if result is None:
                    sample = partial(self._sample, hidden, picked[: len(picks)], batch, hooks)
                    result = NO_SAMPLES.result if hooks and hooks.waits else sample()
                results.append(result)
            if self._folding:
                self._folding.save(rows)
            ticket = Ticket(results, stages, began, self._mark(), time.perf_counter() - started)
        if hooks and hooks.waits:
            return Unsampled(partial(self._finish, ticket, sample))
        return ticket

    @torch.inference_mode()
    def _finish(self, ticket: Ticket, sample: Callable[[], NDArray[np.int32]]) -> Ticket:
        """Hooks come only with single steps, so there is one result."""
        with self._on_stream():
            return ticket._replace(results=[sample()], ended=self._mark())

    def _sample(
        self, hidden: Tensor, picks: Tensor, batch: Batch, hooks: Hooks | None
    ) -> NDArray[np.int32]:
        model, result = self._model_for(batch.shape), None
        if len(picks):
            logits = model.logits(hidden if len(picks) == len(hidden) else hidden[picks])
            logits = hooks.adjust(logits) if hooks else logits
            result = model.sample(logits, picks, batch, self.memory.tables)
        if hooks:
            hooks.observe(hidden, None if result is None else result[1], model.logits)
        return NO_SAMPLES.result if result is None else result.to("cpu", non_blocking=True).numpy()

    def _mark(self) -> "torch.cuda.Event | None":
        if self._stream is None:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def collect(self, ticket: Ticket | Unsampled) -> tuple[Samples, float]:
        """The samples, and the seconds that the device took."""
        assert isinstance(ticket, Ticket)
        seconds = ticket.seconds
        if ticket.began and ticket.ended:
            ticket.ended.synchronize()
            seconds = ticket.began.elapsed_time(ticket.ended) / 1000
        samples = Samples(np.concatenate(ticket.results, axis=1))
        self._stages += ticket.stages
        return samples, seconds
