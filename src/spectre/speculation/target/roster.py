"""The target's sessions: which drafter holds each request, and what it has been told."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from spectre.protocol import messages as wire
from spectre.settings import Settings
from spectre.speculation.policy.policies import Job
from spectre.speculation.sources.breaker import Breaker
from spectre.speculation.sources.drafters import Drafter, Purpose
from spectre.speculation.target.compression import Cut, choose_cut
from spectre.speculation.target.sessions import NO_DRAFTS

# How long a drafter that ended a session is offered no new one.
BACK_OFF, SHORT_BACK_OFF = 1.0, 0.05
MIN_ROOM = 8
RETRY_SECONDS = 1.0
# A session further behind than this needs a prefill, which no round waits for.
MAX_BACKLOG = 64


@dataclass(slots=True, eq=False)
class Wave:
    """The asks sent to one drafter under one round id."""

    round: int
    purpose: Purpose
    job: Job
    began: float = math.inf  # the time from which a round could be waiting for it
    deadline: float = math.inf

    def start_clock(self, drafter: Drafter, verify: float, now: float) -> None:
        self.began, self.deadline = (
            now,
            now + drafter.patience(self.purpose, self.job.depth, verify),
        )


@dataclass(slots=True, eq=False)
class Borrowed:
    """A running request, as the core sees it."""

    tokens: list[int]
    prompt: int
    limit: int
    sampling: wire.Sampling
    session: "Session | None" = None
    offer: wire.Branch = field(default_factory=lambda: NO_DRAFTS)
    verifying: list[int] = field(default_factory=list)  # the part of the offer that was taken
    rejected: bool = False

    @property
    def room(self) -> int:
        """How many drafts could still be committed, beside the round's own token."""
        return self.limit - len(self.tokens) - 1


@dataclass(slots=True, eq=False)
class Session:
    id: int
    request: Borrowed
    drafter: Drafter
    cut: Cut
    window: int
    sent: int = 0  # how many of the request's tokens the drafter has been told
    asked: Wave | None = None
    overdue: bool = False
    branches: list[wire.Branch] = field(default_factory=list)
    late: bool = False  # whether they missed their round
    offer: wire.Branch | None = None  # what is valid of them, once that is worked out

    @property
    def fits(self) -> bool:
        return len(self.request.tokens) - self.cut.dropped <= self.window

    @property
    def far_behind(self) -> bool:
        return len(self.request.tokens) - self.sent > MAX_BACKLOG

    @property
    def ready(self) -> bool:
        """A round may wait for it: the drafter has caught up, and owes no late reply."""
        return self.asked is None or not (self.overdue or self.asked.purpose is Purpose.SYNC)


class Roster:
    def __init__(self, settings: Settings, hello: wire.Hello) -> None:
        self._settings = settings
        self._keep = settings.context_keep
        self._hello = hello
        self.depth = settings.depth
        self._session_ids = itertools.count(1)
        self._round_ids = itertools.count(1)
        self._next_retry = -math.inf
        self._ahead: list[tuple[Drafter, Wave]] = []
        self.drafters: dict[str, Drafter] = {}
        self.sessions: dict[int, Session] = {}

    def add_drafter(self, name: str) -> None:
        breaker = Breaker(self._settings.breaker_misses, self._settings.breaker_rounds)
        self.drafters[name] = Drafter(name, breaker)

    def remove_drafter(self, name: str) -> None:
        self.vacate(self.drafters.pop(name))

    def ping(self, now: float) -> None:
        for drafter in self.drafters.values():
            if drafter.ping_due(now):
                drafter.outbox.append(self._hello)
            if drafter.sessions and not drafter.usable:
                self.vacate(drafter)

    def retry(self, verify: float, now: float) -> None:
        """Asks again where a reply is so late that it, or the ask, was probably lost."""
        if now >= self._next_retry:
            self._next_retry = now + RETRY_SECONDS / 4
            silent = (session for session in self.sessions.values() if not session.ready)
            lost = [s for s in silent if s.asked and now > s.asked.deadline + RETRY_SECONDS]
            self.ask(lost, Purpose.SYNC, 0, verify, now)

    def place(self, requests: Iterable[Borrowed], verify: float, now: float) -> None:
        """Opens a session for each request, on the drafter that should serve it best."""
        opened = []
        for request in requests:
            offers = [d for d in self.drafters.values() if self._holds(d) and d.takes_session(now)]
            if not offers:
                break
            size = len(request.tokens)
            _, _, drafter = min(
                ((self._holds(d) < size, d.seconds_per_token(verify, self.depth)), rank, d)
                for rank, d in enumerate(offers)
            )
            slow = drafter.latency[Purpose.REPAIR].mean > verify > 0
            room = self._holds(drafter)
            cut = choose_cut(request.prompt, size, room, self._keep, slow=slow)
            request.session = Session(next(self._session_ids), request, drafter, cut, room)
            self.sessions[request.session.id] = request.session
            drafter.sessions += 1
            opened.append(request.session)
        self.ask(opened, Purpose.SYNC, 0, verify, now)

    def _holds(self, drafter: Drafter) -> int:
        window = min(drafter.welcome.window, wire.MAX_MESSAGE_TOKENS) if drafter.welcome else 0
        window -= 2 * self.depth + 2  # positions that drafting needs past the committed tokens
        return window if window >= MIN_ROOM else 0

    def close(self, session: Session) -> None:
        del self.sessions[session.id]
        session.request.session = session.asked = None
        session.drafter.sessions -= 1
        session.drafter.closed.append(session.id)

    def vacate(self, drafter: Drafter) -> None:
        for session in [s for s in self.sessions.values() if s.drafter is drafter]:
            self.close(session)

    def ended(self, session: Session, cause: str, now: float) -> None:
        drafter = session.drafter
        self.close(session)
        if now >= drafter.no_sessions_until:
            # A restart or one lost message is soon mended. Each reopening resends a prompt.
            mishap = cause == wire.UNKNOWN and now > drafter.no_sessions_until + BACK_OFF
            drafter.no_sessions_until = now + (SHORT_BACK_OFF if mishap else BACK_OFF)
        drafter.next_ping = -math.inf  # it may have restarted, and forgotten the handshake
        if cause == wire.PAUSED:
            drafter.stopped("its owner has stopped lending")
        elif cause == wire.FULL and not drafter.sessions:
            drafter.stopped("it is full")

    def ask(
        self,
        sessions: Iterable[Session],
        purpose: Purpose,
        depth: int,
        verify: float,
        now: float,
        outcomes: int = 0,
        least: float = 0.0,
    ) -> None:
        """Tells each session its new tokens, in one message for each drafter."""
        groups: dict[Drafter, list[Session]] = {}
        for session in sessions:
            groups.setdefault(session.drafter, []).append(session)
        for drafter, group in groups.items():
            asks = [_catch_up(session, depth, outcomes, least) for session in group]
            job = Job(len(asks), depth, outcomes)
            wave = Wave(next(self._round_ids), purpose, job)
            for session in group:
                session.asked, session.overdue, session.branches = wave, False, []
            if purpose is Purpose.AHEAD:
                self._ahead.append((drafter, wave))
            else:
                wave.start_clock(drafter, verify, now)
            drafter.outbox += [wire.Asks(wave.round, part) for part in _split(asks)]

    def judge_round(self, now: float) -> None:
        late = {session.drafter for session in self.sessions.values() if session.overdue}
        for drafter in self.drafters.values():
            drafter.judge_round(now, owes_replies=drafter in late)

    def start_waiting(self, verify: float, now: float) -> None:
        """Drafting ahead costs nothing until the verdict, so its clock starts then."""
        for drafter, wave in self._ahead:
            wave.start_clock(drafter, verify, now)
        self._ahead.clear()

    def announce_verdict(self, seconds: float) -> None:
        """Lets drafters keep their device free for the repairs that may follow."""
        for drafter in self.drafters.values():
            if drafter.sessions:
                drafter.outbox.append(wire.Asks(0, verdict_in=min(seconds, 3600)))

    def take_messages(self, name: str) -> list[wire.ToDrafter]:
        drafter = self.drafters[name]
        # Closes go first, so that a full drafter has space for the opens behind them.
        messages: list[wire.ToDrafter] = [
            wire.Asks(0, closed=drafter.closed[at : at + wire.MAX_SESSIONS])
            for at in range(0, len(drafter.closed), wire.MAX_SESSIONS)
        ]
        messages += drafter.outbox
        drafter.closed, drafter.outbox = [], []
        return messages


def _catch_up(session: Session, depth: int, outcomes: int, least: float) -> wire.Ask:
    request, (head, dropped) = session.request, session.cut
    tokens, sent = request.tokens, session.sent
    session.sent = len(tokens)
    if not sent:
        opening = wire.Open(request.prompt - dropped, request.sampling)
        return wire.Ask(session.id, 0, tokens[:head] + tokens[head + dropped :], open=opening)
    pending = request.verifying if outcomes else []
    return wire.Ask(
        session.id, sent - dropped, tokens[sent:], depth, pending, outcomes, least=least
    )


def _split(asks: list[wire.Ask]) -> Iterable[list[wire.Ask]]:
    """Keeps a burst of long prompts under the size limit of a message."""
    first = tokens = 0
    for index, ask in enumerate(asks):
        tokens += len(ask.tokens)
        if tokens > wire.MAX_MESSAGE_TOKENS and index > first:
            yield asks[first:index]
            first, tokens = index, len(ask.tokens)
    yield asks[first:]
