"""Runs steps on the device. `launch` returns at once, and `collect` reads the result."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from spectre.engine import batch as batches
from spectre.engine.batch import TAIL, Batch, Shape, Tables
from spectre.engine.kernels import Memory
from spectre.engine.model import Model
from spectre.engine.pages import PAGE
from spectre.engine.sequence import Row, Samples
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


class Capacity(NamedTuple):
    window: int
    pages: int
    lanes: int
    step_tokens: int


class Hooks(Protocol):
    """Both calls run on the step's stream, so what they copy out is there when it is done."""

    def adjust(self, logits: Tensor) -> Tensor:
        """Changes the logits, one row for each sample, before they are sampled."""

    def observe(
        self, hidden: Tensor, tokens: Tensor | None, logits_of: Callable[[Tensor], Tensor]
    ) -> None:
        """`hidden` has a row for each token of the step, and `tokens` are its samples, if any."""


class Ticket(NamedTuple):
    result: Tensor | None
    began: "torch.cuda.Event | None"
    ended: "torch.cuda.Event | None"
    seconds: float

    def done(self) -> bool:
        return self.ended is None or self.ended.query()


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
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
        self._threads = torch.get_num_threads()
        self._stream = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
        self._graphs: dict[int, _Graph] = {}
        self._buckets: list[int] = []
        self._described = torch.zeros(
            batches.described_size(Shape(BUCKETS[-1], 1)), dtype=torch.int64, device=device
        )

    @property
    def padded_to(self) -> int:
        """The largest step that is padded to a graph's size."""
        return max(self._buckets, default=0)

    def share_cores(self, shared: bool) -> None:
        """Two processes that each take every core are slower than two that take half."""
        threads = max(self._threads // 2, 1) if shared else self._threads
        if self._stream is None and threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _on_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def _shape(self, tokens: int) -> Shape:
        if (index := bisect_left(self._buckets, tokens)) < len(self._buckets):
            tokens = self._buckets[index]
        return Shape(tokens, self.model.ops.tile(tokens))

    @torch.inference_mode()
    def capture(self) -> None:
        """Records a CUDA graph for each bucket. Largest first, so the rest reuse its memory."""
        buckets = BUCKETS[: bisect_left(BUCKETS, self.capacity.step_tokens) + 1]
        pool = torch.cuda.graph_pool_handle()
        with self._on_stream():
            for tokens in reversed(buckets):
                shape = self._shape(tokens)
                batch = self._upload([], shape, static=True)[0]
                self.model.forward(batch, self.memory)  # compiles, which a capture cannot
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                hidden = self.model.forward(batch, self.memory)
                graph.capture_end()
                self._graphs[tokens] = _Graph(graph, batch, hidden)
        self._buckets = list(buckets)

    def _upload(self, rows: list[Row], shape: Shape, *, static: bool) -> tuple[Batch, Tensor]:
        tables = self.memory.tables
        described, picks = batches.describe(
            rows, shape, tables.padding_lane, self.model.ops.workers
        )
        places, values = tables.changes(rows)
        host = torch.from_numpy(np.append(described, np.array(picks + places + values, np.int64)))
        packed = (
            host.pin_memory().to(self.model.device, non_blocking=True) if self._stream else host
        )
        fields, picked, at, new = packed.split_with_sizes(
            [len(described), len(picks), len(places), len(values)]
        )
        if places:
            tables.all.view(-1).scatter_(0, at, new.int())
        if static:
            fields = self._described[: len(described)].copy_(fields)
        graph = self._graphs.get(shape.tokens)
        return graph.batch if graph else batches.view(fields, shape, rows), picked

    @torch.inference_mode()
    def launch(self, rows: list[Row], hooks: Hooks | None = None) -> Ticket:
        started, tokens = time.perf_counter(), sum(row.size for row in rows)
        shape = self._shape(tokens)
        graph = self._graphs.get(shape.tokens)
        with self._on_stream():
            batch, picks = self._upload(rows, shape, static=graph is not None)
            began = self._mark()
            if graph:
                graph.graph.replay()
            hidden = graph.hidden if graph else self.model.forward(batch, self.memory)
            result = None
            if len(picks):
                logits = self.model.logits(
                    hidden[:tokens] if len(picks) == tokens else hidden[picks]
                )
                logits = hooks.adjust(logits) if hooks else logits
                result = self.model.ops.sample(logits, picks, batch, self.memory.tables)
            if hooks:
                hooks.observe(hidden, None if result is None else result[0], self.model.logits)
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
        if ticket.result is None:
            return Samples([], [], []), seconds
        tokens, agreed, confidences = ticket.result.numpy()
        return Samples(tokens.tolist(), agreed.tolist(), confidences.view("f4").tolist()), seconds
