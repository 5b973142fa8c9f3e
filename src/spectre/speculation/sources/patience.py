"""How long a round waits for one source: a little longer than that source usually takes."""

import math

from spectre.speculation.policy.average import STALL_FACTOR, WAKE_UP_SECONDS, Average

# No wait outlasts the larger of these, whatever a source has taught the target to expect.
MAX_WAIT_SECONDS = 0.5
MAX_WAIT_STEPS = 3
# Times this old are dropped, so that a source that was slow once gets another chance.
STALE_SECONDS = 30.0


def longest_wait(verification: float) -> float:
    return max(MAX_WAIT_SECONDS, MAX_WAIT_STEPS * verification)


class Patience:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self.repair_wait = Average()
        self.ahead_wait = Average()  # counted from the verdict, because until then it is free
        self._depth = Average()
        self._measured_at = math.inf

    def waited(self, seconds: float, depth: int, now: float, *, ahead: bool) -> None:
        self._depth.add(depth)
        (self.ahead_wait if ahead else self.repair_wait).add_time(seconds)
        self._measured_at = now

    def forget_if_stale(self, now: float) -> bool:
        if stale := now - self._measured_at > STALE_SECONDS:
            self._forget()
        return stale

    def allowance(self, depth: int, verification: float, *, ahead: bool) -> float:
        """Seconds until a job of this depth is overdue."""
        longest, wait = longest_wait(verification), self.ahead_wait if ahead else self.repair_wait
        if not (depth and wait.samples):
            return longest
        usual = max(wait.mean, self.repair_wait.mean)
        # Enough for a hiccup, but a source that freezes costs little more than one step.
        scale = max(verification, usual)
        margin = max(min(STALL_FACTOR * wait.deviation, scale), scale / 2, WAKE_UP_SECONDS)
        deeper = max(depth / self._depth.mean, 1)
        return min(usual * deeper + margin, longest)
