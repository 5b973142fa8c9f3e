"""Whether `auto` has paused drafting, and when it takes another look."""

import logging
import math

log = logging.getLogger(__name__)

# Estimates go stale during a rest, so one request drafts for a few rounds now and then.
PROBE_ROUNDS = 6
PROBE_DEPTH = 2
PROBE_SHARE = 0.01  # of the time in steps, at most
MIN_REST_SECONDS = 2.0


class Rest:
    def __init__(self) -> None:
        self.max_sessions = math.inf
        self.probe_left = 0  # rounds
        self._pause = math.inf  # what is left of it

    @property
    def resting(self) -> bool:
        return self.max_sessions < math.inf

    def stepped(self, seconds: float) -> None:
        """Idle time does not count, or with sparse traffic every request would pay for a probe."""
        self._pause -= seconds

    def end(self, batch: int) -> None:
        if self.resting:
            log.info("Drafting resumed: it pays again, at batch %d", batch)
        self.max_sessions = self._pause = math.inf

    def go_on(self, batch: int, reason: str, probe_seconds: float) -> None:
        if not self.resting:
            log.info("Drafting paused: at batch %d, plain decoding is as fast (%s)", batch, reason)
        self.max_sessions = 0
        if self._pause <= 0:
            self.max_sessions, self.probe_left, self._pause = 1, PROBE_ROUNDS, math.inf
        elif self._pause == math.inf:
            self._pause = max(probe_seconds / PROBE_SHARE, MIN_REST_SECONDS)
