"""The target's side of speculation.

An engine drives each round in this order, and delivers messages whenever it can:

    wait -> drafts -> launched -> commit

A round arrives as parallel arrays, and no call blocks: `wait` returns a time instead.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from spectre.core import messages as wire
from spectre.core.auto import Auto
from spectre.core.breaker import State
from spectre.core.drafters import Drafter, Purpose, longest_wait
from spectre.core.estimates import CostCurve, Estimate
from spectre.core.journal import Choices
from spectre.core.policies import Hybrid, Ordinary, Outlook, Parallel, Policy, Verdict
from spectre.core.roster import Borrowed, Roster, Session, Wave
from spectre.core.sessions import NO_DRAFTS, matching_branch
from spectre.settings import Settings

# After this many rounds with no repair, its measured time is no longer trusted.
REPAIR_STALE_ROUNDS = 64


def _policy(settings: Settings, cost: CostCurve) -> Policy:
    if settings.policy == "auto":
        return Auto(settings.depth, cost)
    fixed = {"ordinary": Ordinary, "parallel": Parallel, "hybrid": Hybrid}
    return fixed[settings.policy](settings.depth)


class Borrower:
    def __init__(
        self, settings: Settings, hello: wire.Hello, vocab_size: int, cost: CostCurve | None = None
    ) -> None:
        self._hello = hello
        self._vocab_size = vocab_size
        self._cost = cost or CostCurve()
        self._policy = _policy(settings, self._cost)
        self.roster = Roster(settings, hello, margin=2 * self._policy.depth + 2)
        self._requests: dict[int, Borrowed] = {}
        self._verify = Estimate(0.25)
        self._length = Estimate(0.05)
        self._rounds_since_repair = 0
        # The round that is being prepared.
        self._batch: list[Borrowed] = []
        self._live: list[Session] | None = None
        self._repaired: set[Session] = set()
        self._asked_ahead = False
        self._unlearned: Verdict | None = None
        self.rounds: Counter[str] = Counter()
        self.rollbacks = 0
        self.choices = Choices()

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
        request = self._requests.pop(key, None)
        if request and request.session:
            self.roster.close(request.session)

    def tick(self, now: float) -> None:
        """Pings drafters, and finds one for each request that has none."""
        self.roster.ping(now)
        self.roster.retry(self._verify.mean, now)
        sessions, most = self.roster.sessions, min(len(self._requests), self._policy.max_sessions)
        while len(sessions) > most:
            self.roster.close(next(reversed(sessions.values())))
        drafters = self.roster.drafters.values()
        if len(sessions) < most and any(drafter.takes_session(now) for drafter in drafters):
            homeless = (r for r in self._requests.values() if not r.session and r.room > 1)
            self.roster.place(islice(homeless, int(most) - len(sessions)), self._verify.mean, now)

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
                drafter.on_time = True
            if reply.branches and wave.purpose is not Purpose.SYNC:
                timed.add(wave)
            session.asked, session.overdue = None, False
        for wave in timed:
            seconds = min(max(now - wave.began, 0.0), 2 * longest_wait(self._verify.mean))
            drafter.measured(wave.purpose, wave.depth, seconds, now)
            ahead = wave.purpose is Purpose.AHEAD
            self._policy.replied(wave.depth, seconds, message.seconds, ahead=ahead)
        for ended in message.ended:
            if (session := sessions.get(ended.session)) and session.drafter is drafter:
                self.roster.ended(session, ended.cause, now)

    def wait(self, now: float) -> float | None:
        """The time at which to call again if no message comes first, or None to verify now."""
        if self._live is None:
            self._live = self._review(now)
        live = [session for session in self._live if session.request.session is session]
        deadlines, rolled_back, offers = [], [], []
        for session in live:
            wave = session.asked
            hopeless = wave and wave.purpose is Purpose.AHEAD and session.request.rejected
            if wave and not hopeless and session.ready:
                if now < wave.deadline:
                    deadlines.append(wave.deadline)
                    continue
                session.overdue = True
            if session not in self._repaired and (offer := self._offer(session)).drafts:
                offers.append(offer)
            else:
                rolled_back.append(session)
        # r only grows as replies come in, so repairs need not wait for the last of them.
        if repairs := [s for s in rolled_back if s.ready and s not in self._repaired]:
            outlook = Outlook(
                len(self._batch), len(live), len(rolled_back), offers,
                self._verify.mean, self._repair_time(repairs), self._length.mean or None,
            )  # fmt: skip
            if depth := self._policy.repair_depth(outlook):
                self.roster.ask(repairs, Purpose.REPAIR, depth, self._verify.mean, now)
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
        request = session.request
        start, since = session.sent - session.cut.dropped, request.tokens[session.sent :]
        most = min(self._policy.depth, request.room)
        return matching_branch(session.branches, start, since, most, self._vocab_size)

    def drafts(self, keys: Sequence[int]) -> list[list[int]]:
        """What each request should verify now."""
        offers = []
        for key in keys:
            request = self._requests[key]
            request.offer = self._offer(request.session)
            offers.append(request.offer)
        counts = self._policy.select(offers)
        return [offer.drafts[:count] for offer, count in zip(offers, counts, strict=True)]

    def launched(
        self, keys: Sequence[int], drafts: Sequence[list[int]], tokens: int, now: float
    ) -> None:
        """A step of `tokens` tokens has begun, in which these requests verify these drafts."""
        live = self._live or []
        if self._asked_ahead:
            self.rollbacks += sum(s in self._repaired or not s.request.offer.drafts for s in live)
        went_on = "parallel" if live and self._asked_ahead else "plain"
        self.rounds["ordinary" if self._repaired else went_on] += 1
        self.roster.judge_round(now)
        if self._unlearned:  # left until now, when the device is busy and the host is not
            self._policy.learn(self._unlearned, now)
            self._unlearned = None
        depth, ahead = self._policy.ahead_depth(), []
        for key, verifying in zip(keys, drafts, strict=True):
            request = self._requests[key]
            request.verifying, session = verifying, request.session
            useful = depth and request.room > len(verifying) + 1
            if useful and session and session.ready and session.fits and not session.far_behind:
                ahead.append(session)
        self.roster.ask(ahead, Purpose.AHEAD, depth, self._verify.mean, now)
        if self.speculating:
            self.roster.announce_verdict(self._cost.expect(tokens, contended=bool(ahead)))
        self._batch, self._live, self._repaired, self._asked_ahead = [], None, set(), bool(ahead)

    def commit(
        self,
        keys: Sequence[int],
        committed: Sequence[list[int]],
        tokens: int,
        seconds: float,
        now: float,
    ) -> None:
        """The verdict of a step of `tokens` tokens that took `seconds`."""
        self._batch, self._live = [self._requests[key] for key in keys], None
        offers = [request.offer for request in self._batch]
        verified = [len(request.verifying) for request in self._batch]
        lengths: dict[Drafter, list[int]] = {}
        for request, new in zip(self._batch, committed, strict=True):
            request.tokens += new
            request.rejected, request.offer = len(new) <= len(request.verifying), NO_DRAFTS
            if request.verifying and request.session:
                lengths.setdefault(request.session.drafter, []).append(len(new))
        for drafter, own in lengths.items():
            drafter.length.add(sum(own) / len(own))
        if lengths:
            self._length.add(sum(map(sum, lengths.values())) / sum(map(len, lengths.values())))
        if tokens == len(keys) + sum(verified):  # a step with prefill says little about T_T
            self._verify.add_clipped(seconds)
            self._cost.add(tokens, seconds, contended=self._asked_ahead)
        self._unlearned = Verdict(offers, verified, committed, self._asked_ahead)
        self._rounds_since_repair += 1
        self.roster.start_waiting(self._verify.mean, now)
