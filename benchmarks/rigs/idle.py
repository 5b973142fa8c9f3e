"""How idle a target's device is, by its own clock."""

import itertools
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from spectre.engine.device.runner import Mark, Ticket
from spectre.engine.engine import Engine
from spectre.engine.proposers.draft_model import DraftModel
from spectre.engine.step import Result, Step
from spectre.speculation.arrays import Branches, Ints, Proposal
from spectre.speculation.journal import Round


@dataclass(slots=True)
class _Metered:
    """One step, with whatever came between it and the last."""

    waited: bool = False  # for a drafter, while the device had nothing to do
    prefill: bool = False
    draft_prefills: list[tuple[Mark, Mark]] = field(default_factory=list)
    seconds: float = 0.0
    end: Any = None  # a `Mark`, or an emulated device's time
    seen_at: float = 0.0

    def busy(self) -> float:
        return self.seconds + sum(
            began.seconds_until(ended) for began, ended in self.draft_prefills
        )

    def since(self, earlier: "_Metered") -> float:
        if isinstance(self.end, Mark):
            return earlier.end.seconds_until(self.end)
        return self.end - earlier.end


class IdleMeter:
    """Takes the place of an engine's runner, and passes every call on."""

    def __init__(self, engine: Engine) -> None:
        self._runner = runner = engine.runner
        self.capacity, self.overlaps, self.resume = runner.capacity, runner.overlaps, runner.resume
        self._next, self._under_way, self._steps = _Metered(), list[_Metered](), list[_Metered]()
        engine.runner = self
        if speculator := engine.speculator:
            self._real_propose, speculator.propose = speculator.propose, self._propose

    def _propose(self, *args: Any, **options: Any) -> Proposal | float:
        proposal = self._real_propose(*args, **options)
        self._next.waited |= isinstance(proposal, float) and not self._under_way
        return proposal

    def launch(self, step: Step) -> Any:
        self._next.prefill = bool(step.rows)
        self._under_way.append(self._next)
        self._next = _Metered()
        return self._runner.launch(step)

    def deliver(self, ticket: Any, branches: Branches) -> None:
        self._under_way[-1].waited |= len(self._under_way) == 1
        self._runner.deliver(ticket, branches)

    def collect(self, ticket: Any) -> Result:
        result, step = self._runner.collect(ticket), self._under_way.pop(0)
        # The time before a step's verification counts as work, unless it went on a mailbox.
        proposing = 0 if ticket.step.decodes.proposal.awaited else result.proposing
        step.seconds, step.seen_at = result.seconds + proposing, time.monotonic()
        step.end = ticket.ended if isinstance(ticket, Ticket) else ticket.end
        self._steps.append(step)
        return result

    def timing_draft_prefills(self) -> AbstractContextManager[Any]:
        """A draft model reads prompts between the target's steps, where no `Result` counts them."""
        prefill = DraftModel._prefill

        def timed(model: DraftModel, rows: Ints) -> None:
            stream = torch.cuda.current_stream() if self._runner.uuid else None
            began = Mark(stream)
            prefill(model, rows)
            self._next.draft_prefills.append((began, Mark(stream)))

        return mock.patch.object(DraftModel, "_prefill", timed)

    def take(self, rounds: list[Round]) -> dict[str, float]:
        """The idle share of this stretch, and of its rounds with no prefill and no wait."""
        steps, self._steps = self._steps, []
        timed = [
            (step.busy(), step.since(last), step)
            for last, step in itertools.pairwise(steps)
            if rounds[0].ended < step.seen_at <= rounds[-1].ended
        ]
        decoding = [each for each in timed if not each[2].prefill] or timed
        unwaiting = [each for each in decoding if not each[2].waited]
        return {
            "idle_overall": _idle(timed),
            "idle_decoding": _idle(decoding),
            "idle_unwaiting": _idle(unwaiting),
            "unwaiting": len(unwaiting) / len(decoding),
        }


def _idle(timed: list[tuple[float, float, _Metered]]) -> float:
    return 1 - sum(each[0] for each in timed) / sum(each[1] for each in timed) if timed else 0.0
