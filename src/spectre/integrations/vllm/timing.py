"""How long a round took, from the device's time and the host's.

The host's work runs beside the device's, so the longer of the two is the time of a round. With a
quick model or a large batch, that is often the host's, and drafts add to it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from spectre.speculation.speculator import Timing


@dataclass(slots=True)
class TimedOutput(ModelRunnerOutput):
    """A step's output, with the seconds that a worker measured."""

    device_seconds: float = 0.0
    preparing_seconds: float = 0.0  # on the host, before the model was launched
    worker_seconds: float = 0.0  # all of the worker's time on the host, that included


class Scheduled(NamedTuple):
    """The scheduler's seconds for one step."""

    urgent: float  # to take the last verdict and to schedule, which a held step waits for
    other: float  # to propose and to do chores


def timing_of(output: Any, scheduled: Scheduled, config: Any) -> Timing | None:
    """None if the worker did not time the step."""
    if not isinstance(output, TimedOutput):
        return None
    launching = scheduled.urgent + output.preparing_seconds
    if not config.scheduler_config.async_scheduling:  # every step is held, whatever the plan
        return Timing(output.device_seconds + launching)
    one_thread = config.parallel_config.distributed_executor_backend == "uni"
    host = (sum if one_thread else max)([sum(scheduled), output.worker_seconds])
    return Timing(max(output.device_seconds, host), launching=launching)
