"""What the target's step loses when a drafter works beside it, on the same cores or GPU."""

from enum import Enum, auto

from spectre.speculation.arrays import StepTime
from spectre.speculation.policy.average import Average
from spectre.speculation.policy.cost import LearnedCost

# Only a step with no drafting beside it shows what that drafting costs. Such a step forfeits its
# drafts ahead, so the gap between two of them grows from the first number to the last.
FIRST_GAP, GAP_GROWTH, LAST_GAP = 8, 4, 512
# The curve needs this many steps to settle after drafting ahead starts or stops.
SETTLED_STEPS = 4
# A step's own jitter can pass for this much contention, on a device that may not be shared at all.
NOISE = 0.12
# Contention that keeps the target from drafting ahead is no longer measured. It fades over this
# many steps, so that drafting ahead gets another try.
MEMORY_STEPS = 400


class Sharing(Enum):
    """What the target is told about its drafters' device."""

    UNKNOWN = auto()
    OVERLAPS = auto()  # a private drafter on the same GPU, or another process on the same CPU
    TAKES_TURNS = auto()  # a private drafter on the same thread of a CPU


class Contention:
    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        # The middle one of the last three measurements counts, so one stalled step changes nothing.
        # A drafter on the same device is taken to cost all its time, until that belief has faded.
        self._measured = [float(sharing is not Sharing.UNKNOWN)] * 3
        self._has_measured = False
        self._drafting = 0.0  # seconds of drafting beside the last step
        self._steps_alike = 0
        self._error = Average()  # seconds by which the curve has lately been wrong
        self._gap = self._rounds_left = FIRST_GAP

    @property
    def share(self) -> float:
        """Seconds that a step loses for each second of drafting beside it."""
        least = NOISE if self.sharing is Sharing.UNKNOWN else 0
        middle = sorted(self._measured)[1]
        return middle if middle > least else 0.0

    @property
    def shares_device(self) -> bool:
        return self.sharing is not Sharing.UNKNOWN or self.share > 0

    def takes_this_step_alone(self) -> bool:
        """Asked once before each step that is to have drafts made ahead."""
        self._rounds_left -= 1
        if self._rounds_left >= 0:
            return False
        self._gap = self._rounds_left = min(GAP_GROWTH * self._gap, LAST_GAP)
        return True

    def learn(self, step: StepTime, drafting: float, cost: LearnedCost) -> None:
        """A surprise is put down to drafting when that starts or stops, and else to the curve."""
        alone, change = step.seconds - self.share * drafting, drafting - self._drafting
        error = alone - cost(step.tokens)
        switched = bool(drafting) != bool(self._drafting)
        comparable = self._steps_alike >= SETTLED_STEPS and cost.knows(step.tokens)
        if not (switched and comparable) or step.prefill:
            cost.add(step.tokens, alone, prefill=step.prefill > 0)
            self._error.add(0 if step.prefill else abs(error))
        elif self._error.mean < abs(change) / 2:  # else steps vary too much for drafting to show
            self._measured = [*self._measured[1:], min(self.share + error / change, 1)]
            self._has_measured = True
            if abs(self._measured[-1] - self.share) > NOISE:  # it is soon confirmed, or outvoted
                self._gap = self._rounds_left = FIRST_GAP
        self._steps_alike = 0 if switched else self._steps_alike + 1
        self._drafting = drafting

    def fade(self, *, has_sessions: bool) -> None:
        """After a step with no drafting beside it.

        With no sessions, another try would cost a prefill for each request. So then only a belief
        fades, and not a measurement.
        """
        if has_sessions or not self._has_measured:
            self._measured = [each * (1 - 1 / MEMORY_STEPS) for each in self._measured]
