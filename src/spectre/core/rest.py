"""Whether `auto` has paused drafting, and when it takes another look."""

import logging
import math

log = logging.getLogger(__name__)

# Estimates go stale during a rest, so one request drafts for a few rounds now and then.
PROBE_ROUNDS = 6
PROBE_DEPTH = 2
PROBE_SHARE = 0.01  # of the time, at most
MIN_REST_SECONDS = 2.0


class Rest:
    def __init__(self) -> None:
        self.max_sessions = math.inf
        self.probe_left = 0  # rounds
        self._probe_at = math.inf

    @property
    def resting(self) -> bool:
        return self.max_sessions < math.inf

    def end(self, batch: int) -> None:
        if self.resting:
            log.info("Drafting resumed: it pays again, at batch %d", batch)
        self.max_sessions = self._probe_at = math.inf

    def go_on(self, batch: int, reason: str, probe_round_seconds: float, now: float) -> None:
        if not self.resting:
            log.info("Drafting paused: at batch %d, plain decoding is as fast (%s)", batch, reason)
        self.max_sessions = 0
        if now >= self._probe_at:
            self.max_sessions, self.probe_left, self._probe_at = 1, PROBE_ROUNDS, math.inf
        elif self._probe_at == math.inf:
            pause = PROBE_ROUNDS * probe_round_seconds / PROBE_SHARE
            self._probe_at = now + max(pause, MIN_REST_SECONDS)
