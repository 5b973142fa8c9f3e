"""What the scheduler keeps of a step, and what it and the workers add to vLLM's messages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from spectre.speculation.arrays import BranchOffer


@dataclass(slots=True)
class Step:
    """One that has been scheduled, and has no verdict yet."""

    output: Any  # the scheduler's
    # The requests that it samples for, with their drafts. Until the drafters are told of a queued
    # step, only the number of each one's drafts is known.
    verifying: dict[Any, list[int]]
    prefill: int  # how many of its tokens are prompts
    began: float
    host_seconds: float  # that it took to schedule
    queued: bool = False
    told: bool = False  # whether the drafters know of it


class Branches(NamedTuple):
    """Travels with a queued step, as the `spectre_branches` of the scheduler's output."""

    names: list[str]  # the request of each row
    offer: BranchOffer


@dataclass(slots=True)
class TimedOutput(ModelRunnerOutput):
    device_seconds: float = 0.0
    host_seconds: float = 0.0  # that the worker took to prepare the step
