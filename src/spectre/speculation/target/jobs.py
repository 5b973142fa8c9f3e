"""What the sources have been asked, and what becomes of their replies."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Replies
from spectre.speculation.arrays import Bools, Ints, TokenRows
from spectre.speculation.policy.average import Average
from spectre.speculation.sources.source import Source
from spectre.speculation.target.sessions import Sessions
from spectre.speculation.target.slots import SlotTable
from spectre.speculation.target.states import Event, State, allows

# A session further behind than this many tokens needs a prefill, which no round waits for.
MAX_BACKLOG = 64
# A reply that is this many seconds past its deadline was probably lost, or its ask was.
LOST_AFTER = 1.0
_CAN_DRAFT, _OWES_REPLY = allows(Event.ASK_REPAIR), allows(Event.REPLY)
_HAS_JOB = allows(Event.DEADLINE)
_NOT_AWAITED = _OWES_REPLY & ~_HAS_JOB


@dataclass(slots=True, eq=False)
class Job:
    """The asks that went to one source under one round id."""

    source: Source
    slots: Ints
    depth: int  # 0 only brings the sessions up to date
    outcomes: int  # 0 for a repair
    asked_at: float
    in_burst: bool  # whether it takes turns with the prefills of many new sessions
    wait_began: float = math.inf  # for drafts made ahead, that is at the verdict
    late: bool = False  # whether a round has gone on without it


class Guesses(NamedTuple):
    """What became of some sessions' drafts made ahead, kept as a new job replaces them."""

    source: Source
    outcomes: Ints  # that each was asked for
    branch_keys: Ints
    verdict_keys: Ints
    overtaken: tuple[Ints, Ints, Ints] | None  # as `SlotTable.overtaken` gives them


class Jobs:
    def __init__(self, table: SlotTable, sessions: Sessions, verification: Average) -> None:
        self._table, self._sessions, self._verification = table, sessions, verification
        self._round_ids = itertools.count(1)
        self._open: dict[int, Job] = {}
        self.sizes: dict[int, int] = {}  # how many sessions each open job has
        self.guesses: list[Guesses] = []
        self._synced_at = -math.inf  # when a source last said that it had read a session's tokens

    def syncing_since(self, since: float) -> bool:
        return self._synced_at > since or any(not job.depth for job in self._open.values())

    def can_draft(self, slots: Ints) -> Bools:
        """Whether each could be asked for drafts that a round then waits for."""
        table = self._table
        length = table.length[slots]
        caught_up = length - table.sent[slots] <= MAX_BACKLOG
        return np.asarray(
            _CAN_DRAFT[table.state[slots]] & caught_up & (length <= table.longest[slots])
        )

    def sync(self, slots: Ints, now: float, opening: list[wire.Ask] | None = None) -> None:
        """Tells sessions their tokens, and asks for no drafts."""
        table = self._table
        asks = opening or []
        for slot in () if opening else slots.tolist():
            sent, new = table.sent[slot], table.tokens[slot, table.sent[slot] : table.length[slot]]
            asks.append(
                wire.Ask(int(table.session[slot]), int(sent - table.dropped[slot]), new.tolist())
            )
        self._send(slots, asks, Event.ASK_SYNC, now)

    def repair(self, slots: Ints, depth: int, least: float, now: float) -> None:
        asks = [wire.Ask(*update, depth, least=least) for update in self._updates(slots)]
        self._send(slots, asks, Event.ASK_REPAIR, now)

    def ahead(
        self, slots: Ints, pending: TokenRows, depth: int, outcomes: int, now: float
    ) -> list[Job]:
        pairs = zip(self._updates(slots), pending.lists(), strict=True)
        asks = [wire.Ask(*update, depth, own, outcomes) for update, own in pairs]
        jobs = self._send(slots, asks, Event.ASK_AHEAD, now)
        if outcomes == 1:  # a single guess is always that every draft passes
            self._table.only_guess[slots] = self._table.length[slots] + pending.counts + 1
        return jobs

    def _updates(self, slots: Ints) -> "zip[tuple[int, int, list[int]]]":
        """Each one's session, how many tokens it holds, and those that follow."""
        table = self._table
        starts = table.sent[slots] - table.dropped[slots]
        return zip(table.session[slots].tolist(), starts.tolist(), table.unsent(slots), strict=True)

    def _send(self, slots: Ints, asks: list[wire.Ask], event: Event, now: float) -> list[Job]:
        table, jobs = self._table, []
        numbers, depth, outcomes = table.source[slots], asks[0].depth, asks[0].outcomes
        for number in dict.fromkeys(numbers.tolist()):
            source, theirs = self._sessions.sources[number], numbers == number
            own, round_id = slots[theirs], next(self._round_ids)
            job = Job(source, own, depth, outcomes, now, self._sessions.in_burst)
            jobs.append(job)
            source.ask(round_id, list(itertools.compress(asks, theirs.tolist())))
            self._open[round_id], table.round[own] = job, round_id
            self.sizes[round_id] = len(own)
            self._keep_guesses(source, own)
            if outcomes:
                table.deadline[own] = math.inf
            else:
                self._start_clock(job, now)
        table.move(slots, event)
        table.forget_job(slots)
        table.sent[slots], table.outcomes[slots] = table.length[slots], outcomes
        return jobs

    def _keep_guesses(self, source: Source, slots: Ints) -> None:
        table = self._table
        if np.count_nonzero(outcomes := table.outcomes[slots]):
            late = slots[table.late[slots] & (outcomes > 0)]
            keys = table.branch_keys[slots], table.verdict_key[slots]
            overtaken = table.overtaken(late) if len(late) else None
            self.guesses.append(Guesses(source, outcomes, *keys, overtaken))

    def _start_clock(self, job: Job, now: float) -> None:
        patience, ahead = job.source.patience, job.outcomes > 0
        job.wait_began = now
        allowance = patience.allowance(job.depth, self._verification.mean, ahead=ahead)
        self._table.deadline[job.slots] = now + allowance

    def verdict_came(self, asked_ahead: list[Job], now: float) -> None:
        for job in asked_ahead:
            self._start_clock(job, now)
            self._table.verdict_key[job.slots] = self._table.key[job.slots]

    def round_launched(self) -> None:
        for job in self._open.values():
            # In a pipeline, other requests' rounds are launched before a job's own verdict.
            job.late = job.wait_began < math.inf

    def awaited(self, slots: Ints, now: float, *, ahead: bool) -> Bools:
        """Which have a reply worth waiting for. Those past their deadline become overdue."""
        table = self._table
        states = table.state[slots]
        if not np.count_nonzero(owed := _HAS_JOB[states]):
            return np.asarray(owed)
        # A verdict shorter than a job's only guess has ruled it out, so it is not even late.
        owed &= table.only_guess[slots] <= table.length[slots]
        if np.count_nonzero(missed := owed & (table.deadline[slots] <= now)):
            table.move(slots[missed], Event.DEADLINE)
        return np.asarray(owed & ~missed & (ahead | (states == State.REPAIRING)))

    def take(self, number: int, replies: Replies, now: float) -> tuple[Job, Ints, Replies] | None:
        """The part of the replies that answers an open job, with the job and the slots."""
        table, job = self._table, self._open.get(replies.round)
        if job is None:
            return None
        rows, slots = self._sessions.find(number, replies.sessions)
        current = (table.round[slots] == replies.round) & _OWES_REPLY[table.state[slots]]
        if not len(rows := rows[current]):
            return None
        if not job.depth:
            self._synced_at = now
        if len(rows) < len(replies.sessions):
            replies = replies.take(rows)
        return job, slots[current], replies

    def suspect_loss(self, number: int) -> None:
        """That source has forgotten a session, so the replies that it owes will never come."""
        table = self._table
        table.deadline[(table.source == number) & (table.state == State.OVERDUE)] = -math.inf

    def tidy(self, now: float) -> None:
        """Brings up to date the sessions that have fallen behind, and drops jobs that are over."""
        table = self._table
        if not self._sessions.count:
            self._open, self.sizes = {}, {}
            return
        owing = _OWES_REPLY[table.state]
        waited_out = _NOT_AWAITED[table.state]
        lost = waited_out & (now > table.deadline + LOST_AFTER)
        behind = (table.state == State.IDLE) & (table.length - table.sent > MAX_BACKLOG)
        self._open = {each: self._open[each] for each in set(table.round[owing].tolist())}
        self.sizes = {each: len(job.slots) for each, job in self._open.items()}
        if len(slots := (lost | behind).nonzero()[0]):
            self.sync(slots, now)
