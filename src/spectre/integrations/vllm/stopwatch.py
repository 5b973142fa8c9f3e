"""Times each step in the worker.

The scheduler cannot: it is often waiting for a drafter when a queued step ends.
"""

import dataclasses
import operator
import time
from typing import Any, NamedTuple

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import StepTimingCollector

from spectre.integrations.vllm.timing import TimedOutput

_fields_of = operator.attrgetter(*(field.name for field in dataclasses.fields(ModelRunnerOutput)))


class Lap(NamedTuple):
    events: tuple[torch.Event, torch.Event] | None  # on a CPU, the host's time is the device's
    preparing_seconds: float
    worker_seconds: float


class Stopwatch(StepTimingCollector):
    """vLLM runs a step in two calls, and with a grammar it waits for a verdict between them."""

    def __init__(self, *, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu
        self._events: tuple[torch.Event, torch.Event] | None = None
        self._began = self._paused_at = self._preparing_seconds = 0.0

    def begin(self) -> None:
        self._began, self._events = time.monotonic(), None

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        self._began += time.monotonic() - self._paused_at

    def forward_start(self) -> None:
        """vLLM calls this just before it launches the model."""
        super().forward_start()
        self._preparing_seconds = time.monotonic() - self._began
        if self._on_gpu:
            self._events = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
            self._events[0].record()

    def sampled(self) -> None:
        if self._events:
            self._events[1].record()

    def added_to(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        lap = Lap(self._events, self._preparing_seconds, time.monotonic() - self._began)
        return _Timed(output, lap)


class _Timed(AsyncModelRunnerOutput):
    def __init__(self, pending: AsyncModelRunnerOutput, lap: Lap) -> None:
        self._pending, self._lap = pending, lap

    def get_output(self) -> TimedOutput:
        output, (events, preparing, worker) = self._pending.get_output(), self._lap
        # The tokens were copied after the second event, so both have passed.
        device = events[0].elapsed_time(events[1]) / 1000 if events else worker - preparing
        return TimedOutput(*_fields_of(output), device, preparing, worker)

    def get_kv_connector_output(self) -> Any:
        return self._pending.get_kv_connector_output()
