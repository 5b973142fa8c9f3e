"""The target's side of speculation.

An engine drives each round in this order, and delivers messages whenever it can:

    wait -> drafts -> launched -> commit

A round arrives as parallel arrays, and no call blocks: `wait` returns a time instead.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from spectre.protocol import messages as wire
from spectre.settings import PolicyName, Settings
from spectre.speculation import journal
from spectre.speculation.policy.auto import Auto
from spectre.speculation.policy.estimates import CostCurve, Estimate
from spectre.speculation.policy.policies import FIXED, NOT_AHEAD, Outlook, Policy, Step, Verdict
from spectre.speculation.sources.breaker import State
from spectre.speculation.sources.drafters import Drafter, Purpose, longest_wait
from spectre.speculation.target.roster import Borrowed, Roster, Session, Wave
from spectre.speculation.target.sessions import NO_DRAFTS, matching_branch

# After this many rounds with no repair, its measured time is no longer trusted.
REPAIR_STALE_ROUNDS = 64


class Borrower:
    def __init__(
        self, settings: Settings, hello: wire.Hello, vocab_size: int, cost: CostCurve | None = None
    ) -> None:
        self._hello = hello
        self._vocab_size = vocab_size
        self.cost = cost or CostCurve()
        self.roster = Roster(settings, hello)
        self._requests: dict[int, Borrowed] = {}
        self._verify = Estimate(0.25)
        self._length = Estimate(0.05)
        self._rounds_since_repair = 0
        # The round that is being prepared.
        self._batch: list[Borrowed] = []
        self._live: list[Session] | None = None
        self._repaired: set[Session] = set()
        self._ahead = NOT_AHEAD
        self._asked_ahead: set[Session] = set()
        self._next = journal.Round()
        # What `wait` last said, and for how many sessions: it holds until a reply comes.
        self._answer: tuple[float | None, int] | None = None
        self._unlearned: Verdict | None = None
        self._timed: Step | None = None
        self._free_at: float | None = None  # the last verdict's time, moved on by each wait
        self._waiting_since: float | None = None
        self._decoding = 0  # the tokens of the last launch, prefill aside
        self.record = journal.Round()  # of the round that was launched last
        self.rounds: Counter[str] = Counter()
        self.rollbacks = 0
        self._overlaps: bool | None = None  # None unless the only drafter is on this device
        self._policies: dict[tuple[str, int], Policy] = {}
        self.set_policy(settings.policy, settings.num_speculative_tokens)

    def set_policy(self, name: PolicyName, depth: int | None) -> None:
        """Sessions start afresh. A policy that was in force before keeps what it had learned."""
        depth = Settings("", policy=name, num_speculative_tokens=depth).depth
        if (name, depth) not in self._policies:
            self._policies[name, depth] = (Auto if name == "auto" else FIXED[name])(
                depth, self.cost
            )
        self.policy = self._policies[name, depth]
        self.roster.depth = depth
        for session in list(self.roster.sessions.values()):
            self.roster.close(session)
        for request in self._requests.values():
            request.offer = NO_DRAFTS
        self._timed = self._unlearned = None
        if self._overlaps is not None:
            self.share_device(overlaps=self._overlaps)

    def share_device(self, *, overlaps: bool) -> None:
        self._overlaps = overlaps
        self.policy.shares_device(overlaps=overlaps)

    @property
    def choices(self) -> journal.Choices:
        return self.policy.choices

    @property
    def speculating(self) -> bool:
        """Whether the next round may have drafts. A probe's session gives none."""
        drafters = self.roster.drafters.values()
        return any(each.sessions and each.breaker.state is State.CLOSED for each in drafters)

    def open(
        self, key: int, tokens: Sequence[int], prompt: int, limit: int, sampling: wire.Sampling
    ) -> None:
        """A request starts or resumes. It ends at `limit` tokens, its prompt included."""
        self._requests[key] = Borrowed(list(tokens), prompt, limit, sampling)

    def close(self, key: int) -> None:
        if request := self._requests.pop(key, None):
            self.policy.finished(len(request.tokens) - request.prompt + 1)
            if request.session:
                self.roster.close(request.session)

    def tick(self, now: float) -> None:
        """Pings drafters, and finds one for each request that has none."""
        self.roster.ping(now)
        self.roster.retry(self._verify.mean, now)
        self.policy.expect(len(self._requests))
        sessions, most = self.roster.sessions, min(len(self._requests), self.policy.max_sessions)
        while len(sessions) > most:
            self.roster.close(next(reversed(sessions.values())))
        drafters = self.roster.drafters.values()
        if len(sessions) < most and any(drafter.takes_session(now) for drafter in drafters):
            homeless = (r for r in self._requests.values() if not r.session and self._wants(r))
            self.roster.place(islice(homeless, int(most) - len(sessions)), self._verify.mean, now)

    def _wants(self, request: Borrowed) -> bool:
        size, room = len(request.tokens), request.room
        return room > 1 and self.policy.worth_a_session(size, size - request.prompt, room)

    def receive(self, name: str, frame: bytes, now: float) -> None:
        drafter = self.roster.drafters[name]
        try:
            message = wire.decode_for_target(frame)
        except wire.MalformedError as error:
            drafter.sent_garbage(str(error))
            return
        drafter.heard()
        if isinstance(message, wire.Welcome):
            drafter.welcomed(self._hello, message)
        elif isinstance(message, wire.Refuse):
            drafter.refused(message.reason)
        else:
            self._take_replies(drafter, message, now)

    def _take_replies(self, drafter: Drafter, message: wire.Drafts, now: float) -> None:
        sessions, self._answer = self.roster.sessions, None
        timed: dict[Wave, int] = {}  # with the depth that was drafted
        for reply in message.replies:
            session = sessions.get(reply.session)
            wave = session.asked if session and session.drafter is drafter else None
            if session is None or wave is None or wave.round != reply.round:
                continue
            if wave.purpose is Purpose.SYNC:
                drafter.breaker.probe_answered()
            elif not session.overdue or self.policy.uses_late_replies:
                session.branches, session.offer = reply.branches, None
                session.late = session.overdue
                drafter.on_time |= not session.overdue
            if reply.branches and wave.job.depth:
                timed[wave] = max(timed.get(wave, 1), len(reply.branches[0].drafts))
            session.asked, session.overdue = None, False
        for wave, depth in timed.items():
            seconds = min(max(now - wave.began, 0.0), 2 * longest_wait(self._verify.mean))
            if wave.purpose is Purpose.AHEAD:
                self._next.ahead = message.seconds
            else:
                self._next.repair, self._next.repair_depth = message.seconds, depth
            drafter.measured(wave.purpose, depth, seconds, now)
            self.policy.replied(wave.job._replace(depth=depth), seconds, message.seconds)
        for ended in message.ended:
            if (session := sessions.get(ended.session)) and session.drafter is drafter:
                self.roster.ended(session, ended.cause, now)

    def wait(self, now: float) -> float | None:
        """The time at which to call again if no message comes first, or None to verify now."""
        if self._answer:
            deadline, sessions = self._answer
            if sessions == len(self.roster.sessions) and now < (deadline or math.inf):
                return deadline
        if self._waiting_since is not None and self._free_at is not None:
            self._free_at += now - self._waiting_since
        deadline = self._sort(now)
        self._waiting_since = None if deadline is None else now
        self._answer = deadline, len(self.roster.sessions)
        return deadline

    def _sort(self, now: float) -> float | None:
        """Finds the requests that have rolled back, and asks for the repairs worth a wait."""
        if self._live is None:
            self._live = self._review(now)
        live = [session for session in self._live if session.request.session is session]
        deadlines, rolled_back = [], []
        for session in live:
            if (wave := session.asked) and session.ready:
                # A single guess is always that every draft passes.
                hopeless = wave.job.outcomes == 1 and session.request.rejected
                if not hopeless and now < wave.deadline:
                    deadlines.append(wave.deadline)
                    continue
                session.overdue = not hopeless
            if session in self._repaired or not self._offer(session).drafts:
                rolled_back.append(session)
        # r only grows as replies come in, so repairs need not wait for the last of them.
        if repairs := [s for s in rolled_back if s not in self._repaired and s.ready]:
            outlook = Outlook(
                len(self._batch), len(live), len(rolled_back),
                self._verify.mean, self._repair_time(repairs), self._length.mean or None,
            )  # fmt: skip
            if depth := self.policy.repair_depth(outlook):
                welcome, least = repairs[0].drafter.welcome, 0.0
                if len(repairs) == 1 and welcome and welcome.stops:
                    least = self.policy.least_confidence()
                    depth = min(self.policy.depth, repairs[0].request.room) if least else depth
                self.roster.ask(repairs, Purpose.REPAIR, depth, self._verify.mean, now, 0, least)
                self._repaired.update(repairs)
                self._rounds_since_repair = 0
                deadlines += [session.asked.deadline for session in repairs if session.asked]
        return min(deadlines, default=None)

    def _review(self, now: float) -> list[Session]:
        """The sessions that this round may wait for. It is fixed once, so the wait is bounded."""
        live: list[Session] = []
        behind: list[Session] = []
        for request in self._batch:
            session = request.session
            if session is None or request.room < 1:
                continue
            if not session.fits:
                self.roster.close(session)  # the next tick opens it again, cut to fit
            elif session.ready:
                (behind if session.far_behind else live).append(session)
        self.roster.ask(behind, Purpose.SYNC, 0, self._verify.mean, now)
        return live

    def _repair_time(self, repairs: list[Session]) -> float | None:
        drafters = {session.drafter for session in repairs}
        slowest = max(drafter.latency[Purpose.REPAIR].mean for drafter in drafters)
        return slowest if slowest and self._rounds_since_repair < REPAIR_STALE_ROUNDS else None

    def _offer(self, session: Session | None) -> wire.Branch:
        if session is None or not session.branches:
            return NO_DRAFTS
        if session.offer is None:
            request = session.request
            start, since = session.sent - session.cut.dropped, request.tokens[session.sent :]
            most = min(self.policy.depth, request.room)
            session.offer = matching_branch(
                session.branches, start, since, most, self._vocab_size, late=session.late
            )
        return session.offer

    def drafts(self, keys: Sequence[int], *, prefill: bool = False) -> list[list[int]]:
        """What each request should verify now, in a step that may have a `prefill` too."""
        offers = []
        for key in keys:
            request = self._requests[key]
            request.offer = self._offer(request.session)
            offers.append(request.offer)
        counts = self.policy.select(offers, prefill=prefill)
        return [offer.drafts[:count] for offer, count in zip(offers, counts, strict=True)]

    def launched(
        self, keys: Sequence[int], drafts: Sequence[list[int]], tokens: int, now: float
    ) -> None:
        """A step of `tokens` tokens has begun, in which these requests verify these drafts."""
        self._record(sum(map(len, drafts)))
        self.roster.judge_round(now)
        self._decoding = int(self.cost.size(len(keys), self.record.drafts))
        if self._unlearned and self._asked_ahead:
            asked = [s for s in self._live or () if s in self._asked_ahead]
            foreseen = sum(bool(s.request.offer.drafts) and s not in self._repaired for s in asked)
            self._unlearned = self._unlearned._replace(answered=len(asked), foreseen=foreseen)
        ahead, sessions = self.policy.ahead(), []
        for key, verifying in zip(keys, drafts, strict=True):
            request = self._requests[key]
            request.verifying, session = verifying, request.session
            useful = ahead.depth and request.room > len(verifying) + 1
            if useful and session and session.ready and session.fits and not session.far_behind:
                sessions.append(session)
        verify = self._verify.mean
        self.roster.ask(sessions, Purpose.AHEAD, ahead.depth, verify, now, ahead.outcomes)
        if self.speculating:
            self.roster.announce_verdict(self.policy.expected_seconds(tokens))
        self._batch, self._live, self._repaired, self._answer = [], None, set(), None
        self._ahead, self._asked_ahead = ahead if sessions else NOT_AHEAD, set(sessions)

    def reflect(self) -> None:
        """Learns from the last round. It is best called once the asks of `launched` have left."""
        if self._timed:
            self.policy.timed(self._timed)
        if self._unlearned:
            self.policy.learn(self._unlearned)
        self._timed = self._unlearned = None

    def _record(self, drafts: int) -> None:
        record, live = self._next, self._live or []
        self.record, self._next = record, journal.Round()
        record.drafts, record.repaired = drafts, len(self._repaired)
        if live and self._ahead.depth:
            record.mode, (record.ahead_depth, record.outcomes) = "parallel", self._ahead
            record.rolled_back = sum(
                session in self._repaired or not session.request.offer.drafts for session in live
            )
        if self._repaired:
            record.mode = "ordinary"
        self.rollbacks += record.rolled_back
        self.rounds[record.mode] += 1

    def commit(
        self,
        keys: Sequence[int],
        committed: Sequence[list[int]],
        tokens: int,
        seconds: float,
        now: float,
    ) -> None:
        """The verdict of a step of `tokens` tokens that took `seconds`."""
        self.reflect()
        self._batch, self._live, self._answer = [self._requests[key] for key in keys], None, None
        offers = [request.offer for request in self._batch]
        verified = [len(request.verifying) for request in self._batch]
        lengths: dict[Drafter, list[int]] = {}
        for request, new, count in zip(self._batch, committed, verified, strict=True):
            request.tokens += new
            request.rejected, request.offer = len(new) <= count, NO_DRAFTS
            if session := request.session:
                session.offer = None
                if count:
                    lengths.setdefault(session.drafter, []).append(len(new))
        for drafter, own in lengths.items():
            drafter.length.add(sum(own) / len(own))
        if lengths:
            self._length.add(sum(map(sum, lengths.values())) / sum(map(len, lengths.values())))
            self.record.judged = journal.sample(keys, offers, committed)
        if tokens == self._decoding:  # a step with prefill says little about T_T
            self._verify.add_clipped(seconds)
        host = None if self._free_at is None else max(now - self._free_at - seconds, 0.0)
        drafted, prefill = self.record.mode != "plain", max(tokens - self._decoding, 0)
        self._timed = Step(max(len(keys), 1), tokens, prefill, seconds, self._ahead, host, drafted)
        self._free_at, self._waiting_since = now if keys else None, None
        self._unlearned = Verdict(offers, verified, committed, self._ahead)
        self._rounds_since_repair += 1
        self.roster.start_waiting(self._verify.mean, now)
