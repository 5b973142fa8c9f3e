"""What a target knows about one drafter: whether it is fit to use, and how fast it is."""

import logging
import math
from enum import Enum

from spectre.protocol.messages import Hello, ToDrafter, Welcome, mismatch
from spectre.speculation.policy.estimates import Estimate
from spectre.speculation.sources.breaker import Breaker, State

log = logging.getLogger(__name__)

PRIVATE = "private"  # the name of a --draft-model, in logs and metrics
PING_INTERVAL = 0.5
HANDSHAKE_INTERVAL = 0.1
SILENCE = 3.0
# Estimates this old are dropped, so that a drafter that was slow once gets another chance.
STALE = 30.0
# No wait outlasts the larger of these, whatever a drafter has taught the target to expect.
MAX_WAIT_SECONDS = 0.5
MAX_WAIT_STEPS = 3
MIN_SLACK = 0.004
# A drafter that passes each probe and then misses again costs a wait this often, at most.
RELAPSE_REST = 10.0
# About the number of sessions that doubles the time of a draft step.
SESSIONS_TO_DOUBLE = 32


class Purpose(Enum):
    SYNC = "sync"  # only brings the session up to date, and is never waited for
    AHEAD = "ahead"
    REPAIR = "repair"


def longest_wait(verify: float) -> float:
    return max(MAX_WAIT_SECONDS, MAX_WAIT_STEPS * verify)


class Drafter:
    def __init__(self, name: str, breaker: Breaker) -> None:
        self.name = name
        self.breaker = breaker
        self.welcome: Welcome | None = None
        self.sessions = 0
        self.on_time = False  # whether it has met a deadline in this round
        self.outbox: list[ToDrafter] = []
        self.closed: list[int] = []  # sessions whose end it has not been told
        self.no_sessions_until = -math.inf
        self.next_ping = -math.inf
        self._unanswered_since: float | None = None
        self._trouble: str | None = None
        self._refusal: str | None = None
        self._known = self._garbled = False
        self._forget_speed()

    def _forget_speed(self) -> None:
        self.latency = {Purpose.AHEAD: Estimate(), Purpose.REPAIR: Estimate()}
        self.length = Estimate(0.02)
        self._depth = Estimate()
        self._measured_at = math.inf

    @property
    def usable(self) -> bool:
        lending = self.welcome is not None and self.welcome.lending
        return lending and self.breaker.state is not State.OPEN

    def takes_session(self, now: float) -> bool:
        probing = self.breaker.state is State.PROBING
        return self.usable and now >= self.no_sessions_until and not (probing and self.sessions)

    def seconds_per_token(self, verify: float, depth: int) -> float:
        """What one more session could expect here. An untried drafter is assumed to be good."""
        assert self.welcome is not None
        latency = (self.latency[Purpose.REPAIR].mean or self.latency[Purpose.AHEAD].mean) + 1e-3
        crowding = 1 + self.sessions / SESSIONS_TO_DOUBLE + self.welcome.load
        return (verify + latency * crowding) / (self.length.mean or depth + 1)

    def patience(self, purpose: Purpose, depth: int, verify: float) -> float:
        """How many seconds a round may wait for a reply."""
        longest = longest_wait(verify)
        latency = self.latency.get(purpose)
        if latency is None or not latency.samples:
            return longest
        # Enough for a hiccup, but a drafter that freezes costs little more than one step.
        usual = max(latency.mean, self.latency[Purpose.REPAIR].mean)
        slack = max(min(4 * latency.deviation, max(verify, usual)), verify / 2, usual / 2)
        deeper = max(depth / (self._depth.mean or depth), 1)
        return min(usual * deeper + max(slack, MIN_SLACK), longest)

    def measured(self, purpose: Purpose, depth: int, seconds: float, now: float) -> None:
        self._depth.add(depth)
        self.latency[purpose].add_clipped(seconds)
        self._measured_at = now

    def ping_due(self, now: float) -> bool:
        if now - self._measured_at > STALE:
            self._forget_speed()
        if self._unanswered_since is not None and now - self._unanswered_since > SILENCE:
            self.welcome = None
            self.stopped("it does not answer")
        if now < self.next_ping:
            return False
        waiting = self.welcome is None and self._refusal is None
        self.next_ping = now + (HANDSHAKE_INTERVAL if waiting else PING_INTERVAL)
        if self._unanswered_since is None:
            self._unanswered_since = now
        return True

    def heard(self) -> None:
        self._unanswered_since = None

    def welcomed(self, hello: Hello, welcome: Welcome) -> None:
        if reason := mismatch(hello, welcome):
            self.refused(reason)
            return
        if not self._known:
            log.info("Connected to drafter %s (%a)", self.name, welcome.model)
            self._known, self._trouble = True, None
        self.welcome, self._refusal = welcome, None
        if not welcome.lending:
            self.stopped("its owner has stopped lending")

    def refused(self, reason: str) -> None:
        self.welcome = None
        if reason != self._refusal:
            printable = "".join(char if char.isprintable() else "?" for char in reason)
            log.error("Cannot use drafter %s: %s", self.name, printable)
        self._trouble = self._refusal = reason

    def sent_garbage(self, error: str) -> None:
        if not self._garbled:
            log.warning("Ignoring malformed messages from drafter %s: %s", self.name, error)
        self._garbled = True

    def stopped(self, reason: str) -> None:
        self.on_time = False
        if self._trouble is None:
            what = "Drafting with %s stopped" if self._known else "Serving without drafter %s"
            log.warning(what + ": %s", self.name, reason)
            self._trouble = reason

    def judge_round(self, now: float, *, owes_replies: bool) -> None:
        self.breaker.round_passed()
        if self.on_time:
            self.breaker.hit()
            if self._trouble is not None:
                log.info("Drafting with %s resumed", self.name)
            self._trouble, self.on_time = None, False
        elif owes_replies:
            self.breaker.miss()
            if self.breaker.state is State.OPEN:
                if self._trouble is not None:
                    self.no_sessions_until = now + RELAPSE_REST
                self.stopped(f"it missed {self.breaker.max_misses} replies in a row")
