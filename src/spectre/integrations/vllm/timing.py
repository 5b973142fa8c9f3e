"""How long a round took, from the device's time and the host's.

The host's work runs beside the device's, so the longer of the two is the time of a round. With a
quick model or a large batch, that is often the host's, and drafts add to it.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from spectre.speculation.average import Average
from spectre.speculation.speculator import Timing


@dataclass(slots=True)
class TimedOutput(ModelRunnerOutput):
    """A step's output, with the seconds that a worker measured."""

    device_seconds: float = 0.0
    preparing_seconds: float = 0.0  # on the host, before the model was launched
    worker_seconds: float = 0.0  # all of the worker's time on the host, that included


class RoundTimer:
    """The scheduler's side."""

    def __init__(self, config: Any, *, overlaps: bool) -> None:
        self._queues = overlaps and bool(config.scheduler_config.async_scheduling)
        self._one_thread = config.parallel_config.distributed_executor_backend == "uni"
        self._scheduling: deque[float] = deque()  # the seconds for each step that is under way
        # These vary from round to round with work that is not the step's, such as making a plan.
        self._proposing, self._handling, self._chores = Average(), Average(), Average()

    @property
    def steps_under_way(self) -> int:
        return len(self._scheduling)

    def scheduled(self, proposing: float, scheduling: float) -> None:
        self._proposing.add_time(proposing)
        self._scheduling.append(scheduling)

    def did_chores(self, seconds: float) -> None:
        self._chores.add_time(seconds)

    def handled_verdict(self, seconds: float) -> None:
        self._handling.add_time(seconds)

    def ended(self, output: Any) -> Timing | None:
        """For the oldest step. None if its worker did not time it."""
        scheduling = self._scheduling.popleft()
        if not isinstance(output, TimedOutput):
            return None
        launching = self._handling.mean + scheduling + output.preparing_seconds
        if not self._queues:  # every step is held, so holding one costs nothing more
            return Timing(output.device_seconds + launching)
        scheduler = self._handling.mean + self._chores.mean + self._proposing.mean + scheduling
        worker = output.worker_seconds
        host = scheduler + worker if self._one_thread else max(scheduler, worker)
        return Timing(max(output.device_seconds, host), launching=launching)
