"""One drafter as its target sees it: the handshake, the messages, and whether it is fit to use."""

import logging
import math

import msgspec

from spectre.logs import printable
from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted, unpack_reply
from spectre.speculation.peers import PeerState, PeerStats, Summaries
from spectre.speculation.policy.estimates import SourceEstimates
from spectre.speculation.proposers.remote.breaker import Breaker, BreakerState

log = logging.getLogger(__name__)

# All in seconds. A drafter is greeted more often until it answers, and is dropped if it is silent.
HANDSHAKE_INTERVAL, PING_INTERVAL, SILENCE = 0.1, 0.5, 3.0
# How long a drafter that ended a session gets no new one, since each resends a whole prompt. The
# short time is for a restart or one lost message, which are mended at once.
BACK_OFF, SHORT_BACK_OFF = 1.0, 0.05
# A drafter that passes each probe and then misses again costs a wait this often, at most.
RELAPSE_BACK_OFF = 10.0


class Connection:
    def __init__(self, name: str, hello: wire.Hello, breaker: Breaker, *, local: bool) -> None:
        """A `local` drafter is on the target's host."""
        self.name, self.breaker, self._hello, self.local = name, breaker, hello, local
        self.estimates, self.stats = SourceEstimates(), PeerStats()
        self._summaries = Summaries("drafter", name, self.stats)
        self.welcome: wire.Welcome | None = None
        self.sessions = 0  # that it holds
        self._outbox: list[wire.ToDrafter] = []
        self._closed: list[int] = []  # sessions whose end it has not been told
        self._met_a_deadline = False  # in this round
        self._no_sessions_until = self._next_ping = -math.inf
        self._unanswered_since: float | None = None
        # What the log has said already, so that it says each thing once.
        self._trouble: str | None = None
        self._refusal: str | None = None
        self._has_connected = self._has_sent_garbage = False

    @property
    def usable(self) -> bool:
        lending = self.welcome is not None and self.welcome.lending
        return lending and self.breaker.state is not BreakerState.OPEN

    def _state(self, now: float) -> PeerState:
        if self.welcome is None:
            return "dead" if self._refusal is None else "refused"
        if not self.welcome.lending:
            return "draining"
        relapsed = self.breaker.state is BreakerState.PROBING and now < self._no_sessions_until
        return "up" if self.usable and not relapsed else "late"

    def window(self, now: float) -> int:
        """The most tokens of one more session. 0 if it takes none."""
        if not (self.welcome and self.usable) or now < self._no_sessions_until:
            return 0
        if self.sessions and self.breaker.state is BreakerState.PROBING:
            return 0  # one session is enough to test it
        return min(self.welcome.window, wire.MAX_MESSAGE_TOKENS)

    def send(self, ask: wire.Ask) -> None:
        self._outbox.append(ask)

    def close(self, session: int) -> None:
        self._closed.append(session)
        self.sessions -= 1

    def outgoing(self) -> list[wire.ToDrafter]:
        # Closes go first, so that a full drafter has space for the opens behind them.
        messages: list[wire.ToDrafter] = [
            wire.Ask(0, closed=self._closed[at : at + wire.MAX_SESSIONS])
            for at in range(0, len(self._closed), wire.MAX_SESSIONS)
        ]
        messages += self._outbox
        self._closed, self._outbox = [], []
        return messages

    def receive(self, frame: bytes) -> tuple[wire.Reply, Drafted] | None:
        """Returns a reply, and deals with any other message itself."""
        try:
            message = wire.decode_for_target(frame)
            self._unanswered_since = None
            if isinstance(message, wire.Reply):
                return message, unpack_reply(message)
        except wire.MalformedError as error:
            if not self._has_sent_garbage:
                log.warning("Ignoring malformed messages from drafter %s: %s", self.name, error)
            self._has_sent_garbage = True
            return None
        if isinstance(message, wire.Welcome):
            self._welcomed(message)
        else:
            self.refused(message.reason)
        return None

    def tick(self, now: float) -> None:
        if self._unanswered_since is not None and now - self._unanswered_since > SILENCE:
            self.welcome = None
            self.stopped("it does not answer")
        if now >= self._next_ping:
            greeting = self.welcome is None and self._refusal is None
            self._next_ping = now + (HANDSHAKE_INTERVAL if greeting else PING_INTERVAL)
            if self._unanswered_since is None:
                self._unanswered_since = now
            totals = {"judged": self.stats.judged, "accepted": self.stats.accepted}
            self._outbox.append(msgspec.structs.replace(self._hello, **totals))
        self.stats.state, self.stats.sessions = self._state(now), self.sessions
        self._summaries.tick(now)

    def _welcomed(self, welcome: wire.Welcome) -> None:
        if reason := wire.mismatch(self._hello, welcome):
            self.refused(reason)
            return
        if not self._has_connected:
            log.info("Connected to drafter %s (%a)", self.name, welcome.model)
            self._has_connected, self._trouble = True, None
        self.welcome, self._refusal = welcome, None
        if not welcome.lending:
            self.stopped("its owner has stopped lending")

    def refused(self, reason: str) -> None:
        self.welcome = None
        if reason != self._refusal:
            log.error("Cannot use drafter %s: %s", self.name, printable(reason))
        self._trouble = self._refusal = reason

    def stopped(self, reason: str) -> None:
        self._met_a_deadline = False
        if self._trouble is None:
            if self._has_connected:
                log.warning("Drafting with %s stopped: %s", self.name, reason)
            else:
                log.warning("Serving without drafter %s: %s", self.name, reason)
            self._trouble = reason

    def answered(self, *, on_time: bool, drafts: bool) -> None:
        if drafts:
            self._met_a_deadline |= on_time
        else:
            self.breaker.probe_answered()

    def lost_session(self, cause: str, now: float) -> None:
        if now >= self._no_sessions_until:
            first_mishap = cause == wire.UNKNOWN and now > self._no_sessions_until + BACK_OFF
            self._no_sessions_until = now + (SHORT_BACK_OFF if first_mishap else BACK_OFF)
        self._next_ping = -math.inf  # it may have restarted, and forgotten the handshake
        if cause == wire.PAUSED:
            self.stopped("its owner has stopped lending")
        elif cause == wire.FULL and not self.sessions:
            self.stopped("it is full")

    def round_passed(self, now: float, *, overdue: bool) -> None:
        self.breaker.round_passed()
        if self._met_a_deadline:
            self.breaker.hit()
            if self._trouble is not None:
                log.info("Drafting with %s resumed", self.name)
            self._trouble, self._met_a_deadline = None, False
        elif overdue:
            self.breaker.miss()
            if self.breaker.state is BreakerState.OPEN:
                if self._trouble is not None:
                    self._no_sessions_until = now + RELAPSE_BACK_OFF
                self.stopped(f"it missed {self.breaker.max_misses} replies in a row")
