"""The target's side of speculation.

An engine drives each round in this order, and delivers messages whenever it can:

    wait -> drafts -> launched -> commit

A round arrives as parallel arrays, and no call blocks: `wait` returns a time instead.
"""

from collections import Counter
from collections.abc import Sequence

from spectre.core import messages as wire
from spectre.core.drafters import Drafter, Purpose
from spectre.core.estimates import CostCurve, Estimate
from spectre.core.policies import POLICIES, Outlook
from spectre.core.roster import Borrowed, Roster, Session, Wave
from spectre.core.sessions import matching_drafts
from spectre.settings import Settings

# A session further behind than this needs a prefill, which no round waits for.
MAX_BACKLOG = 64
# A reply this late was probably lost, so the session is asked again.
RETRY_SECONDS = 1.0
# After this many rounds with no repair, its measured time is no longer trusted.
REPAIR_STALE_ROUNDS = 64


class Borrower:
    def __init__(
        self, settings: Settings, hello: wire.Hello, vocab_size: int, cost: CostCurve | None = None
    ) -> None:
        self._policy = POLICIES[settings.policy](settings.num_speculative_tokens)
        self._hello = hello
        self._vocab_size = vocab_size
        self._cost = cost or CostCurve()
        self.roster = Roster(settings, hello, margin=2 * self._policy.depth + 2)
        self._requests: dict[int, Borrowed] = {}
        self._verify = Estimate(0.25)
        self._length = Estimate(0.05)
        self._rounds_since_repair = 0
        # The round that is being prepared.
        self._batch: list[Borrowed] = []
        self._live: list[Session] | None = None
        self._repaired: set[Session] = set()
        self._delivered: set[Drafter] = set()
        self.rounds: Counter[str] = Counter()
        self.rollbacks = 0

    @property
    def speculating(self) -> bool:
        return bool(self.roster.sessions)

    def open(
        self, key: int, tokens: Sequence[int], prompt: int, limit: int, sampling: wire.Sampling
    ) -> None:
        """A request starts or resumes. It ends at `limit` tokens, its prompt included."""
        self._requests[key] = Borrowed(list(tokens), prompt, limit, sampling)

    def close(self, key: int) -> None:
        request = self._requests.pop(key, None)
        if request and request.session:
            self.roster.close(request.session)

    def tick(self, now: float) -> None:
        """Pings drafters, and finds one for each request that has none."""
        self.roster.ping(now)
        if len(self.roster.sessions) < len(self._requests):
            homeless = (r for r in self._requests.values() if not r.session and r.room > 1)
            if any(drafter.takes_session(now) for drafter in self.roster.drafters.values()):
                self.roster.place(homeless, self._verify.mean, now)

    def receive(self, name: str, frame: bytes, now: float) -> None:
        drafter = self.roster.drafters[name]
        try:
            message = wire.decode_for_target(frame)
        except wire.MalformedError as error:
            drafter.stopped(f"it sent a malformed message: {error}")
            return
        drafter.heard()
        if isinstance(message, wire.Welcome):
            drafter.welcomed(self._hello, message)
        elif isinstance(message, wire.Refuse):
            drafter.refused(message.reason)
        else:
            self._take_replies(drafter, message, now)

    def _take_replies(self, drafter: Drafter, message: wire.Drafts, now: float) -> None:
        sessions = self.roster.sessions
        timed: set[Wave] = set()
        for reply in message.replies:
            session = sessions.get(reply.session)
            wave = session.asked if session and session.drafter is drafter else None
            if session is None or wave is None or wave.round != reply.round:
                continue
            if wave.purpose is Purpose.SYNC:
                drafter.breaker.probe_answered()
            elif not session.overdue:
                session.branches = reply.branches
                self._delivered.add(drafter)
            if reply.branches and wave.purpose is not Purpose.SYNC:
                timed.add(wave)
            session.asked, session.overdue = None, False
        for wave in timed:
            drafter.measured(wave.purpose, max(now - wave.began, 0.0), now)
        for ended in message.ended:
            if (session := sessions.get(ended.session)) and session.drafter is drafter:
                self.roster.ended(session, ended.cause, now)

    def wait(self, now: float) -> float | None:
        """The time at which to call again if no message comes first, or None to verify now."""
        if self._live is None:
            self._live = self._review(now)
        live = [session for session in self._live if session.request.session is session]
        deadlines, rolled_back = [], []
        for session in live:
            wave = session.asked
            hopeless = wave and wave.purpose is Purpose.AHEAD and session.request.rejected
            if wave and not hopeless and not session.overdue:
                if now < wave.deadline:
                    deadlines.append(wave.deadline)
                    continue
                session.overdue = True
            if session in self._repaired or not self._drafts(session):
                rolled_back.append(session)
        # r only grows as replies come in, so repairs need not wait for the last of them.
        repairs = [s for s in rolled_back if not s.overdue and s not in self._repaired]
        if repairs and self._policy.waits(len(rolled_back) / len(live), self._outlook(repairs)):
            self.roster.ask(repairs, Purpose.REPAIR, self._policy.depth, self._verify.mean, now)
            self._repaired.update(repairs)
            self._rounds_since_repair = 0
            deadlines += [session.asked.deadline for session in repairs if session.asked]
        return min(deadlines, default=None)

    def _review(self, now: float) -> list[Session]:
        """The sessions that this round may wait for. It is fixed once, so the wait is bounded."""
        live, behind = [], []
        for request in self._batch:
            session, length = request.session, len(request.tokens)
            if session is None or request.room < 1:
                continue
            if length - session.cut.dropped > session.window:
                self.roster.close(session)  # the next tick opens it again, cut to fit
            elif not session.ready:
                if session.asked and now > session.asked.deadline + RETRY_SECONDS:
                    behind.append(session)
            elif length - session.sent > MAX_BACKLOG:
                behind.append(session)
            else:
                live.append(session)
        self.roster.ask(behind, Purpose.SYNC, 0, self._verify.mean, now)
        return live

    def _outlook(self, repairs: list[Session]) -> Outlook:
        drafters = {session.drafter for session in repairs}
        repair = max(drafter.latency[Purpose.REPAIR].mean for drafter in drafters)
        fresh = self._rounds_since_repair < REPAIR_STALE_ROUNDS
        return Outlook(self._verify.mean, repair if fresh else None, self._length.mean or None)

    def _drafts(self, session: Session) -> list[int]:
        start, since = session.sent - session.cut.dropped, session.request.tokens[session.sent :]
        return matching_drafts(session.branches, start, since, self._vocab_size)

    def drafts(self, keys: Sequence[int]) -> list[list[int]]:
        """What each request should verify now."""
        depth = self._policy.depth
        requests = (self._requests[key] for key in keys)
        return [
            self._drafts(r.session)[: min(depth, r.room)] if r.session else [] for r in requests
        ]

    def launched(
        self, keys: Sequence[int], drafts: Sequence[list[int]], tokens: int, now: float
    ) -> None:
        """A step of `tokens` tokens has begun, in which these requests verify these drafts."""
        live = self._live or []
        self.rounds["ordinary" if self._repaired else "parallel" if live else "plain"] += 1
        if self._policy.drafts_ahead:
            self.rollbacks += sum(s in self._repaired or not self._drafts(s) for s in live)
        self._judge_drafters()
        ahead = []
        for key, verifying in zip(keys, drafts, strict=True):
            request = self._requests[key]
            request.verifying = verifying
            session = request.session
            if session and session.ready and request.room > len(verifying) + 1:
                length = len(request.tokens)
                fits = length - session.cut.dropped <= session.window
                if fits and length - session.sent <= MAX_BACKLOG:
                    ahead.append(session)
        if self._policy.drafts_ahead:
            self.roster.ask(ahead, Purpose.AHEAD, self._policy.depth, self._verify.mean, now)
        self.roster.announce_verdict(self._cost(tokens))
        self._batch, self._live, self._repaired = [], None, set()

    def _judge_drafters(self) -> None:
        late = {session.drafter for session in self.roster.sessions.values() if session.overdue}
        for drafter in self.roster.drafters.values():
            drafter.breaker.round_passed()
            if drafter in self._delivered:
                drafter.delivered()
            elif drafter in late:
                drafter.missed()
        self._delivered.clear()

    def commit(
        self,
        keys: Sequence[int],
        committed: Sequence[list[int]],
        tokens: int,
        seconds: float,
        now: float,
    ) -> None:
        """The verdict of a step of `tokens` tokens that took `seconds`."""
        self._batch, self._live = [], None
        verified = 0
        lengths: dict[Drafter, list[int]] = {}
        for key, new in zip(keys, committed, strict=True):
            request = self._requests[key]
            request.tokens += new
            request.rejected = len(new) <= len(request.verifying)
            verified += len(request.verifying) + 1
            if request.verifying and request.session:
                lengths.setdefault(request.session.drafter, []).append(len(new))
            self._batch.append(request)
        for drafter, own in lengths.items():
            drafter.length.add(sum(own) / len(own))
        if lengths:
            self._length.add(sum(map(sum, lengths.values())) / sum(map(len, lengths.values())))
        self._cost.add(tokens, seconds)
        if verified == tokens:  # a step with prefill in it says little about T_T
            self._verify.add(seconds)
        self._rounds_since_repair += 1
        self.roster.start_waiting(self._verify.mean, now)
