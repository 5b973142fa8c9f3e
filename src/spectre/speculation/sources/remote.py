"""A drafter as a source: the handshake, the messages, and whether it is fit to use."""

import logging
import math
from collections.abc import Iterator, Mapping

import msgspec

from spectre.protocol import messages as wire
from spectre.protocol.packing import read_replies
from spectre.speculation.sources.breaker import Breaker, BreakerState
from spectre.speculation.sources.source import News, Source

log = logging.getLogger(__name__)

PRIVATE = "private"  # the name of a --draft-model, in logs and metrics
# All in seconds. A drafter is greeted more often until it answers, and is dropped if it is silent.
HANDSHAKE_INTERVAL, PING_INTERVAL, SILENCE = 0.1, 0.5, 3.0
# How long a drafter that ended a session gets no new one, since each resends a whole prompt. The
# short time is for a restart or one lost message, which are mended at once.
BACK_OFF, SHORT_BACK_OFF = 1.0, 0.05
# A drafter that passes each probe and then misses again costs a wait this often, at most.
RELAPSE_BACK_OFF = 10.0


class RemoteDrafter(Source):
    def __init__(self, name: str, hello: wire.Hello, breaker: Breaker) -> None:
        super().__init__(name)
        self.breaker = breaker
        self._hello = msgspec.structs.replace(hello, features=[wire.PACKED])
        self._welcome: wire.Welcome | None = None
        self._outbox: list[wire.ToDrafter] = []
        self._closed: list[int] = []  # sessions whose end it has not been told
        self._unread: list[wire.Drafts] = []
        self._met_a_deadline = False  # in this round
        self._no_sessions_until = self._next_ping = -math.inf
        self._unanswered_since: float | None = None
        # What the log has said already, so that it says each thing once.
        self._trouble: str | None = None
        self._refusal: str | None = None
        self._has_connected = self._has_sent_garbage = False

    @property
    def usable(self) -> bool:
        lending = self._welcome is not None and self._welcome.lending
        return lending and self.breaker.state is not BreakerState.OPEN

    @property
    def trusted(self) -> bool:
        return self.breaker.state is BreakerState.CLOSED

    @property
    def idle(self) -> bool:
        return self._welcome is not None and self._welcome.idle

    @property
    def load(self) -> float:
        return self._welcome.load if self._welcome else 0.0

    @property
    def stops_early(self) -> bool:
        return self._welcome is not None and self._welcome.stops

    def has_noise(self, name: str) -> bool:
        return not name or (self._welcome is not None and name in self._welcome.noises)

    def window(self, now: float, sessions: int) -> int:
        if not (self._welcome and self.usable) or now < self._no_sessions_until:
            return 0
        if sessions and not self.trusted:
            return 0  # one session is enough to test it
        return min(self._welcome.window, wire.MAX_MESSAGE_TOKENS)

    def ask(self, round_id: int, asks: list[wire.Ask]) -> None:
        if asks[0].depth:  # such asks carry only a few tokens each
            self._outbox.append(wire.Asks(round_id, asks))
        else:
            self._outbox += [wire.Asks(round_id, part) for part in _within_limits(asks)]

    def close(self, session: int) -> None:
        self._closed.append(session)

    def expect_verdict(self, seconds: float) -> None:
        self._outbox.append(wire.Asks(0, verdict_in=min(seconds, wire.MAX_SECONDS)))

    def outgoing(self) -> list[wire.ToDrafter]:
        # Closes go first, so that a full drafter has space for the opens behind them.
        messages: list[wire.ToDrafter] = [
            wire.Asks(0, closed=self._closed[at : at + wire.MAX_SESSIONS])
            for at in range(0, len(self._closed), wire.MAX_SESSIONS)
        ]
        messages += self._outbox
        self._closed, self._outbox = [], []
        return messages

    def receive(self, frame: bytes, now: float) -> None:
        try:
            message = wire.decode_for_target(frame)
        except wire.MalformedError as error:
            self._sent_garbage(error)
            return
        self._unanswered_since = None
        if isinstance(message, wire.Welcome):
            self._welcomed(message)
        elif isinstance(message, wire.Refuse):
            self.refused(message.reason)
        else:
            self._unread.append(message)

    def take_news(self, awaited: Mapping[int, int]) -> list[News]:
        news, unread, self._unread = [], self._unread, []
        for message in unread:
            try:
                news.append(News(read_replies(message, awaited), message.seconds, message.ended))
            except wire.MalformedError as error:
                self._sent_garbage(error)
        return news

    def _sent_garbage(self, error: wire.MalformedError) -> None:
        if not self._has_sent_garbage:
            log.warning("Ignoring malformed messages from drafter %s: %s", self.name, error)
        self._has_sent_garbage = True

    def tick(self, now: float) -> None:
        if self._unanswered_since is not None and now - self._unanswered_since > SILENCE:
            self._welcome = None
            self.stopped("it does not answer")
        if now >= self._next_ping:
            greeting = self._welcome is None and self._refusal is None
            self._next_ping = now + (HANDSHAKE_INTERVAL if greeting else PING_INTERVAL)
            if self._unanswered_since is None:
                self._unanswered_since = now
            self._outbox.append(self._hello)

    def _welcomed(self, welcome: wire.Welcome) -> None:
        if reason := wire.mismatch(self._hello, welcome):
            self.refused(reason)
            return
        if not self._has_connected:
            log.info("Connected to drafter %s (%a)", self.name, welcome.model)
            self._has_connected, self._trouble = True, None
        self._welcome, self._refusal = welcome, None
        if not welcome.lending:
            self.stopped("its owner has stopped lending")

    def refused(self, reason: str) -> None:
        self._welcome = None
        if reason != self._refusal:
            printable = "".join(char if char.isprintable() else "?" for char in reason)
            log.error("Cannot use drafter %s: %s", self.name, printable)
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

    def lost_session(self, cause: str, sessions: int, now: float) -> None:
        if now >= self._no_sessions_until:
            first_mishap = cause == wire.UNKNOWN and now > self._no_sessions_until + BACK_OFF
            self._no_sessions_until = now + (SHORT_BACK_OFF if first_mishap else BACK_OFF)
        self._next_ping = -math.inf  # it may have restarted, and forgotten the handshake
        if cause == wire.PAUSED:
            self.stopped("its owner has stopped lending")
        elif cause == wire.FULL and not sessions:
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


def _within_limits(asks: list[wire.Ask]) -> Iterator[list[wire.Ask]]:
    """Splits a burst of long prompts, so that each part fits in a message."""
    first = tokens = 0
    for index, ask in enumerate(asks):
        tokens += len(ask.tokens)
        if tokens > wire.MAX_MESSAGE_TOKENS and index > first:
            yield asks[first:index]
            first, tokens = index, len(ask.tokens)
    yield asks[first:]
