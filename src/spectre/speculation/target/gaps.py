"""Times the device's pauses between steps, from the verdicts alone."""

import math
from typing import NamedTuple


class Pause(NamedTuple):
    """The seconds before a step in which the device had none."""

    idle: float  # all of them
    gap: float | None  # the host's own, without waits for drafts; None if it is not typical


class Gaps:
    def __init__(self) -> None:
        self._verdict_at = -math.inf
        self._waited = 0.0  # for drafts, since then
        self._had_requests = False
        self._could_queue = True

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def restart(self, verdict_at: float, *, has_requests: bool) -> None:
        self._verdict_at, self._waited, self._had_requests = verdict_at, 0.0, has_requests

    def before(self, step_seconds: float, now: float, *, may_queue: bool) -> Pause:
        """For the step that has just ended."""
        idle = now - self._verdict_at - step_seconds
        # The step after one with drafts could not queue, even if drafting had stopped by then.
        typical = self._had_requests and (self._could_queue or not may_queue)
        self._could_queue = may_queue
        return Pause(idle, max(idle - self._waited, 0.0) if typical else None)
