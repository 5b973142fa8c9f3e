"""Remote drafters as one proposer: when they are asked, and when a round waits for them."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted
from spectre.settings import Settings
from spectre.speculation.arrays import (
    NO_BRANCH,
    NO_ORIGIN,
    Awaited,
    Bools,
    Branches,
    Floats,
    Ints,
    Offer,
    Origin,
    from_a_model,
)
from spectre.speculation.policy.estimates import SourceEstimates
from spectre.speculation.policy.kept_length import KeptLength
from spectre.speculation.policy.plan import Source
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import UNTIL_THE_VERDICT, Proposer, Round
from spectre.speculation.proposers.remote.breaker import Breaker
from spectre.speculation.proposers.remote.connection import Connection
from spectre.speculation.proposers.remote.jobs import Asked, Jobs
from spectre.speculation.proposers.remote.learning import Learning
from spectre.speculation.proposers.remote.replies import Replies
from spectre.speculation.proposers.remote.sessions import Sessions
from spectre.speculation.requests import Requests
from spectre.speculation.selection import follow

# A drafter that has lost all its sessions to others is taken as untried after this many seconds.
STALE_SECONDS = 30.0


class Drafters(Proposer):
    def __init__(
        self, requests: Requests, planning: Planning, settings: Settings, hello: wire.Hello
    ) -> None:
        super().__init__(requests, planning)
        self._settings, self._hello = settings, hello
        self.sessions = Sessions(requests, settings.context_keep)
        self._jobs = Jobs(requests, self.sessions, planning.estimates.verification)
        self._replies = Replies(requests)
        self._numbers: dict[str, int] = {}
        self._upcoming, self._current = Round(0), Round(0)
        self._has_asked_ahead = True  # beside the current round
        self._waiting = False  # whether the upcoming round waits, so that replies are read at once
        self._drafted_ahead = np.zeros(requests.size.rows, np.bool_)  # for each row's next round
        self._used_at: dict[int, float] = {}
        self._learning = Learning(requests, self._calibrate)
        self._started: list[tuple[Round, Bools]] = []  # since the last tick
        self._kept = KeptLength(planning.estimates) if settings.context_keep is None else None

    # The link's side

    @property
    def connections(self) -> dict[str, Connection]:
        return {name: self.sessions.connections[number] for name, number in self._numbers.items()}

    def connect(self, name: str, *, local: bool = True) -> Connection:
        connections = self.sessions.connections
        self._numbers[name] = number = next(n for n in itertools.count() if n not in connections)
        breaker = Breaker(self._settings.breaker_misses, self._settings.breaker_rounds)
        connections[number] = Connection(name, self._hello, breaker, local=local)
        return connections[number]

    def disconnect(self, name: str) -> None:
        self.sessions.close(self.sessions.rows(number := self._numbers.pop(name)))
        del self.sessions.connections[number]

    def receive(self, name: str, frame: bytes, now: float) -> None:
        connection = self.sessions.connections[holder := self._numbers[name]]
        if received := connection.receive(frame):
            reply, drafted = received
            if (asked := self._jobs.open.get(reply.id)) and asked.connection is connection:
                self._take(holder, asked, reply, drafted, now)
            if reply.ended:
                self._take_ends(holder, reply.ended, now)

    def _take(
        self, holder: int, asked: Asked, reply: wire.Reply, drafted: Drafted, now: float
    ) -> None:
        sessions = self.sessions
        if len(drafted.sessions) > len(asked.rows):
            return
        rows, known = sessions.find(holder, drafted.sessions)
        if not (known := known & (sessions.owes[rows] == reply.id)).all():
            rows, drafted = rows[known], Drafted(*(array[known] for array in drafted))
        if not len(rows):
            return
        sessions.owes[rows] = 0
        if reply.id not in sessions.owes[asked.rows]:
            del self._jobs.open[reply.id]
        asked.connection.answered(on_time=not asked.overdue, drafts=asked.length > 0)
        if not asked.length:
            self._ask_ahead(now)
        elif drafted.tokens.size:
            places, sent = self._jobs.place[rows], sessions.sent[rows]
            received = self._replies.store(asked, rows, places, sent, drafted)
            for_round = max(self._upcoming.number, self._current.number + 1)
            self._learning.note(received, for_round, now, reply.seconds, awaited=self._waiting)
            record = self._upcoming.record
            if asked.beside:
                record.ahead, record.ahead_depth = reply.seconds, asked.length - 1
                record.outcomes = asked.outcomes
            else:
                record.repair, record.repair_depth = reply.seconds, received.tokens.shape[2] - 1

    def _take_ends(self, holder: int, ended: list[wire.Ended], now: float) -> None:
        causes = {each.session: each.cause for each in ended}
        rows, known = self.sessions.find(holder, np.array(list(causes)))
        self.sessions.close(rows[known])
        connection = self.sessions.connections[holder]
        for cause in set(itertools.compress(causes.values(), known.tolist())):
            connection.lost_session(cause, now)
            if cause == wire.UNKNOWN:
                # It may have restarted, and then the replies that it is late with will never come.
                for ask_id, asked in self._jobs.open.items():
                    if asked.overdue and asked.connection is connection:
                        self.sessions.close(np.flatnonzero(self.sessions.owes == ask_id))

    # The round's side

    def remove(self, row: int, *, finished: bool) -> None:
        self._replies.forget(row)
        self._drafted_ahead[row] = False
        if self.sessions.id[row]:
            self.sessions.close(np.array([row]))

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | float | None:
        self._upcoming, self._waiting = upcoming, False
        if not self.sessions.count:
            return None
        rows, plan = upcoming.rows, self._planning.plan
        wanted = self._uncovered(covered)
        may_repair = plan.repair_depth > 0 and not upcoming.record.repaired
        if (until := self._wait_for_replies(rows[wanted], upcoming, now)) > now:
            offer = None if may_repair else self._offer_before_the_reply(upcoming)
            self._waiting = offer is None
            return offer or until
        if may_repair:
            wanted &= self.sessions.can_draft(rows) & (self._requests.room(rows) > 0)
            if upcoming.launch_by is not None and wanted.any():
                return UNTIL_THE_VERDICT
        offer = self._offer(upcoming)
        if may_repair:
            if offer:
                wanted[offer.places] &= ~offer.expected[:, :1].any(axis=1)
            if self._repair(rows[wanted], upcoming, now):
                return self.propose(upcoming, covered, now)
        return offer

    def _wait_for_replies(self, rows: Ints, upcoming: Round, now: float) -> float:
        """Until when the round should wait for what these rows are owed."""
        jobs, until = self._jobs, now
        if not jobs.open:
            return until
        jobs.check_deadlines(now)
        for ask_id in set(self.sessions.owes[rows].tolist()) - {0}:
            asked = jobs.open[ask_id]
            if asked.overdue or (not asked.length and self._has_asked_ahead):
                continue
            if asked.length and (self._planning.plan.waits_for_ahead or not asked.beside):
                until = max(until, jobs.deadline(asked))
            elif upcoming.launch_by is not None:  # waiting so long leaves the device busy
                until = max(until, upcoming.launch_by)
        return until

    def _offer(self, upcoming: Round) -> Offer | None:
        places = np.flatnonzero(self._replies.waiting(upcoming.rows))
        if not len(places):
            return None
        requests, plan, rows = self._requests, self._planning.plan, upcoming.rows[places]
        branches, origins = self._replies.branches(rows), np.full(len(rows), Origin.DRAFTER)
        if upcoming.launch_by is None:
            branches = follow(branches, requests.tokens, rows, requests.length[rows])
            expected = branches.chances[:, 0, : self._planning.depth].cumprod(axis=1)
            return Offer(places, origins, branches, expected.shape[1], expected)
        # Until the verdict, the likeliest branch stands for whichever will be valid.
        expected = branches.chances[:, 0, 2 + plan.lag :].cumprod(axis=1)
        deepest = branches.tokens.shape[2] - 2
        return Offer(places, origins, branches, deepest, expected, plan.valid_share)

    def _offer_before_the_reply(self, upcoming: Round) -> Offer | None:
        """The round is launched while the drafters work, so their replies wait for no launch."""
        plan, replies = self._planning.plan, self._replies
        asks = [each for each in self._jobs.open.values() if each.beside is self._current]
        is_queued = upcoming.launch_by is not None and plan.waits_for_ahead
        if not (asks and is_queued and self._planning.estimates.stepping.has_mailbox):
            return None
        places = np.flatnonzero(self._drafted_ahead[upcoming.rows])
        # A device that waits is busy, which would hold up a drafter that shares it.
        if not len(places) or any(self._shares_device(each.connection) for each in asks):
            return None
        rows, asked = upcoming.rows[places], asks[0]
        shape, answered = (asked.outcomes, 1 + asked.length), replies.waiting(rows)

        def take(now: float) -> Branches | None:
            self._waiting = self._wait_for_replies(rows, upcoming, now) > now
            if self._waiting:
                return None
            branches = replies.branches(rows, shape)
            branches.starts[~(answered | replies.waiting(rows))] = NO_BRANCH
            replies.forget(rows)
            return branches

        blanks = replies.branches(rows, shape)
        blanks.starts[:] = NO_BRANCH
        due, depth = self._current.due, asked.length - 1
        awaited = Awaited(take, max(self._jobs.deadline(each, due) for each in asks) - due)
        expected = asked.connection.estimates.calibration.typical(self._requests.length[rows])
        expected = expected[:, :depth]
        origins = np.full(len(rows), Origin.DRAFTER)
        return Offer(places, origins, blanks, depth, expected, plan.valid_share, awaited)

    def _shares_device(self, connection: Connection) -> bool:
        stepping, welcome = self._planning.estimates.stepping, connection.welcome
        same_gpu = bool(welcome and welcome.device == stepping.uuid != "")
        return same_gpu or (stepping.shares_cores and connection.local)

    def _repair(self, rows: Ints, upcoming: Round, now: float) -> bool:
        plan, record = self._planning.plan, upcoming.record
        if len(rows) <= plan.tolerated:
            return False
        least = 0.0
        if len(rows) == 1 and plan.least_chance:
            own = self.sessions.connections[int(self.sessions.holder[rows[0]])].estimates
            calibration = own.calibration.at(self._requests.length[rows[0]])
            least = calibration.confidence_for(plan.least_chance)
        self._jobs.ask(rows, now, plan.repair_depth, least=least)
        record.repaired, record.mode = len(rows), "ordinary"
        record.rolled_back = int(np.count_nonzero(self._drafted_ahead[rows]))
        self._drafted_ahead[rows] = False
        return True

    def started(self, current: Round, now: float) -> None:
        self._current, self._has_asked_ahead = current, False
        self._started.append((current, self._drafted_ahead[current.rows]))
        self._drafted_ahead[current.rows] = False
        self._ask_ahead(now)
        if not self._has_asked_ahead:
            # A drafter keeps its device free for a repair, and leaves a CPU's cores to the target.
            verdict_in = min(current.expected_seconds, wire.MAX_SECONDS)
            for connection in self.sessions.connections.values():
                if connection.sessions:
                    connection.send(wire.Ask(0, verdict_in=verdict_in))

    def _ask_ahead(self, now: float) -> None:
        """A round gets one job, as soon as it has a session that can take one."""
        current, plan, requests = self._current, self._planning.plan, self._requests
        too_late = self._has_asked_ahead or current.ended <= now
        if too_late or not (plan.ahead.depth and self.sessions.count):
            return
        rows, (drafts, origins, _) = current.rows, current.selection
        wanted = self.sessions.can_draft(rows) & (requests.room(rows) > 1)
        wanted &= requests.still_there(rows, current.serials)
        # A long copy will probably go on, and may have more drafts than an ask can carry.
        longest_copy = min(self._planning.estimates.usual_accepted, wire.MAX_DEPTH)
        wanted &= from_a_model(origins) | (drafts.counts <= longest_copy)
        drafts = drafts._replace(counts=np.minimum(drafts.counts, wire.MAX_DEPTH))
        if not plan.waits_for_ahead:
            # A drafter gets one such job at a time, so that its sessions stay in step.
            for asked in self._jobs.open.values():
                if asked.length:
                    wanted &= self.sessions.holder[rows] != self.sessions.holder[asked.rows[0]]
            wanted &= ~self._replies.waiting(rows)
        if not wanted.all():
            rows, drafts = rows[wanted], drafts.take(wanted)
        if len(rows):
            job = plan.job_beside(current.expected_seconds * bool(current.record.prefill))
            self._jobs.ask(rows, now, 1 + job.depth, job.outcomes, current, drafts)
            self._has_asked_ahead = self._drafted_ahead[rows] = True

    # What can wait until the device is busy

    def sources(self) -> Sequence[Source]:
        """Those that hold sessions, or else the best one that could."""
        sessions, estimates = self.sessions, self._planning.estimates
        usable = {number: each for number, each in sessions.connections.items() if each.usable}
        chosen = [each for each in usable.values() if each.sessions]
        if usable and not chosen:
            timed = [number for number, each in usable.items() if each.estimates.timed]
            rank = partial(sessions.rank, step_seconds=estimates.verification.mean)
            chosen = [usable[min(timed or usable, key=rank)]]
        return [
            Source(
                each.estimates,
                shares_device=self._shares_device(each),
                share=each.sessions / sessions.count if each.sessions else 1.0,
                idle=each.welcome.idle,
                kept=sessions.kept,
                window=max(each.welcome.window, 1),
                room=each.welcome.room or math.inf,
            )
            for each in chosen
            if each.welcome
        ]

    def tick(self, now: float) -> None:
        while self._started:
            self._round_passed(*self._started.pop(0), now)
        self._learning.catch_up(now)
        sessions = self.sessions
        for number, connection in sessions.connections.items():
            connection.tick(now)
            if connection.sessions and not connection.usable:
                sessions.close(sessions.rows(number))
            if connection.sessions or not sessions.count:
                self._used_at[number] = now
            elif now > self._used_at.setdefault(number, now) + STALE_SECONDS:
                connection.estimates = SourceEstimates()
        if sessions.connections:
            if self._kept and now >= self._kept.due:
                self._review_kept(self._kept, now)
            self._follow_the_plan(now)
            self._jobs.tidy(now)

    def _round_passed(self, current: Round, drafted_ahead: Bools, now: float) -> None:
        """Completes its record, and tells the breakers whether a reply was missed."""
        record, lacking = current.record, current.selection.origins == NO_ORIGIN
        if record.rolled_back or drafted_ahead.any():
            record.rolled_back += int(np.count_nonzero(drafted_ahead & lacking))
            record.mode = "ordinary" if record.repaired else "parallel"
        self._jobs.check_deadlines(now)
        overdue = {asked.connection for asked in self._jobs.open.values() if asked.overdue}
        for connection in self.sessions.connections.values():
            connection.round_passed(now, overdue=connection in overdue)
        self._learning.unended.append(current)

    def _review_kept(self, kept: KeptLength, now: float) -> None:
        sources, lengths = self.sources(), self._requests.length[self._requests.in_use()]
        kept.review(sources, lengths, self._planning.depth, now)
        if kept.tokens != self.sessions.kept:
            self.sessions.keep_at_most(kept.tokens)
            # A pause ends only with a probe, and the new length may be one at which drafting pays.
            for source in sources if self._planning.paused else ():
                source.estimates.begin_probe()

    def _follow_the_plan(self, now: float) -> None:
        """Closes and opens sessions."""
        sessions, requests, planning = self.sessions, self._requests, self._planning
        # One that has outgrown its room is opened again below, with a new cut.
        if sessions.count:
            sessions.close(np.flatnonzero((requests.length > sessions.longest) & (sessions.id > 0)))
        most = int(min(len(requests.hints), planning.plan.sessions))
        if sessions.count > most:
            sessions.close(sessions.rows()[most:])
        if sessions.count == most or not sessions.windows(planning.depth, now):
            return
        rows, opens = requests.in_use(), []
        to_read = np.minimum(requests.length[rows], sessions.kept)
        wanted = (sessions.id[rows] == 0) & self._worth_a_prefill(rows, to_read)
        wanted[wanted] = [requests.hints[row].is_text for row in rows[wanted].tolist()]
        rows = rows[wanted][: most - sessions.count]
        for row in rows.tolist():
            if not (windows := sessions.windows(planning.depth, now)):
                break
            opens.append(sessions.open(row, windows, planning.estimates.verification.mean))
        self._jobs.send_opens(rows[: len(opens)], opens, now)
