"""How long a round took. The worker times it: the scheduler is often waiting when a step ends.

The host's work runs beside the device's, so the longer of the two is the time of a round. With a
quick model or a large batch, that is often the host's, and drafts add to it.
"""

import operator
import time
from dataclasses import dataclass, fields
from typing import Any

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from spectre.speculation.speculator import Timing

_fields_of = operator.attrgetter(*(field.name for field in fields(ModelRunnerOutput)))


@dataclass(slots=True)
class TimedOutput(ModelRunnerOutput):
    """A step's output, with the seconds that a worker measured."""

    device_seconds: float = 0.0
    preparing_seconds: float = 0.0  # on the host, before the model was launched
    worker_seconds: float = 0.0  # all of the worker's time on the host, that included

    def timing(self, scheduling: float, chores: float, config: Any) -> Timing:
        """Adds the scheduler's seconds. A step that is held waits for the first kind."""
        launching = scheduling + self.preparing_seconds
        if not config.scheduler_config.async_scheduling:  # every step is held, whatever the plan
            return Timing(self.device_seconds + launching)
        one_thread = config.parallel_config.distributed_executor_backend == "uni"
        host = (sum if one_thread else max)([scheduling + chores, self.worker_seconds])
        return Timing(max(self.device_seconds, host), launching=launching)


class Stopwatch(AsyncModelRunnerOutput):
    """Times one step, but for its waits for a drafter or a verdict. Then stands for its output."""

    pending: AsyncModelRunnerOutput

    def __init__(self, *, on_gpu: bool) -> None:
        self._events = [torch.Event(enable_timing=True) for _ in range(2 * on_gpu)]
        self._seconds = self._preparing_seconds = 0.0
        self.resume()

    def resume(self) -> None:
        self._resumed_at = time.monotonic()

    def pause(self) -> None:
        self._seconds += time.monotonic() - self._resumed_at

    def prepared(self) -> None:
        self._preparing_seconds = self._seconds + time.monotonic() - self._resumed_at
        if self._events:
            self._events[0].record()

    def sampled(self) -> None:
        if self._events:
            self._events[1].record()

    def get_output(self) -> TimedOutput:
        output, device = self.pending.get_output(), self._seconds - self._preparing_seconds
        if self._events:  # the tokens were copied after the second, so both have passed
            device = self._events[0].elapsed_time(self._events[1]) / 1000
        return TimedOutput(*_fields_of(output), device, self._preparing_seconds, self._seconds)

    def get_kv_connector_output(self) -> Any:
        return self.pending.get_kv_connector_output()
