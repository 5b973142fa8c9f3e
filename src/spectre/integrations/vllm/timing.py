"""How long a round took. The worker times it: the scheduler is often waiting when a step ends.

The host's work runs beside the device's, so the longer of the two is the time of a round. With a
quick model or a large batch, that is often the host's, and drafts add to it.

A head drafts for the next step as this one ends. Its drafts travel with the verdict.
"""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from spectre.speculation.arrays import Ints
from spectre.speculation.speculator import Timing

_fields_of = operator.attrgetter(*(field.name for field in fields(ModelRunnerOutput)))


@dataclass(slots=True)
class TimedOutput(ModelRunnerOutput):
    """A step's output, with the seconds that a worker measured."""

    device_seconds: float = 0.0
    preparing_seconds: float = 0.0  # on the host, before the model was launched
    worker_seconds: float = 0.0  # all of the worker's time on the host, that included
    head_seconds: float = 0.0  # on the device, after the others
    head_drafts: Ints | None = None  # for each request
    measured: dict[int, float] | None = None  # the times from start-up, in the first output

    @property
    def has_drafted(self) -> bool:
        return self.head_drafts is not None and bool((self.head_drafts[:, 0] >= 0).any())

    def timing(self, scheduling: float, chores: float, config: Any) -> Timing:
        """Adds the scheduler's seconds. A step that is held waits for the first kind."""
        launching = scheduling + self.preparing_seconds
        # A head that is skipped still keeps its cache, which is then part of the plain step.
        device, proposing = self.device_seconds + self.head_seconds, self.head_seconds
        proposing *= self.has_drafted
        if not config.scheduler_config.async_scheduling:  # every step is held, whatever the plan
            return Timing(device + launching - proposing, proposing)
        one_thread = config.parallel_config.distributed_executor_backend == "uni"
        host = (sum if one_thread else max)([scheduling + chores, self.worker_seconds])
        return Timing(max(device, host) - proposing, proposing, launching)


class Stopwatch(AsyncModelRunnerOutput):
    """Times one step, but for its waits for a drafter or a verdict. Then stands for its output."""

    pending: AsyncModelRunnerOutput
    measured: dict[int, float] | None = None
    goes_on: Callable[[], bool] | None = None  # whether any request of the step still runs

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        # When the forward pass began, when sampling ended, and when the head's drafts were copied.
        self._marks: list[Any] = []
        self._seconds = self._preparing_seconds = 0.0
        self._drafts: torch.Tensor | None = None
        self.resume()

    def resume(self) -> None:
        self._resumed_at = time.monotonic()

    def pause(self) -> None:
        self._seconds = self._elapsed()

    def _elapsed(self) -> float:
        return self._seconds + time.monotonic() - self._resumed_at

    def _mark(self) -> None:
        self._marks.append(torch.Event(enable_timing=True) if self._on_gpu else self._elapsed())
        if self._on_gpu:
            self._marks[-1].record()

    def prepared(self) -> None:
        self._preparing_seconds = self._elapsed()
        self._mark()

    def sampled(self) -> None:
        self._mark()

    def drafted(self, drafts: torch.Tensor) -> None:
        self._drafts = drafts.to("cpu", non_blocking=True)
        self._mark()

    def get_output(self) -> TimedOutput:
        output = self.pending.get_output()
        # A step is often queued behind a request's last. The next request should not wait for the
        # head to draft after it.
        if self._drafts is not None and self.goes_on and not self.goes_on():
            self._drafts = None
            self._marks.pop()
        spans = list(pairwise(self._marks))
        if self._on_gpu:
            self._marks[-1].synchronize()
            device, *head = (start.elapsed_time(end) / 1000 for start, end in spans)
        else:
            device, *head = (end - start for start, end in spans)
        drafts = None if self._drafts is None else self._drafts.numpy()
        seconds = device, self._preparing_seconds, self._seconds, sum(head)
        return TimedOutput(*_fields_of(output), *seconds, drafts, self.measured)

    def get_kv_connector_output(self) -> Any:
        return self.pending.get_kv_connector_output()
