"""What the drafters have been asked, and how long a round will wait for each reply."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spectre.protocol import messages as wire
from spectre.protocol.packing import Updates, pack_ask
from spectre.speculation.arrays import Ints, TokenRows
from spectre.speculation.average import WAKE_UP_SECONDS, Average
from spectre.speculation.policy.job_time import long_contexts
from spectre.speculation.proposers.proposer import Round
from spectre.speculation.proposers.remote.connection import Connection
from spectre.speculation.proposers.remote.sessions import MAX_BACKLOG, Sessions
from spectre.speculation.requests import Requests

# No wait outlasts the larger of these, whatever a drafter has taught the target to expect.
MAX_WAIT_SECONDS, MAX_WAIT_STEPS = 0.5, 3
# A reply that is this many seconds past its deadline was probably lost, or its ask was.
LOST_AFTER = 1.0


def longest_wait(step_seconds: float) -> float:
    return max(MAX_WAIT_SECONDS, MAX_WAIT_STEPS * step_seconds)


@dataclass(slots=True, eq=False)
class Asked:
    """One ask, until all of its sessions have answered or closed."""

    connection: Connection
    rows: Ints
    at: float
    length: int = 0  # of its branches; 0 only brings the sessions up to date
    outcomes: int = 1
    beside: Round | None = None  # whose outcomes it drafts for, unless it is a repair
    # Each row has the last token that its session held, then the committed and the pending ones.
    tokens: NDArray[Any] | None = None
    committed: Ints | None = None
    context: float = 0.0  # as `JobTime` takes it
    latency: float | None = None  # that is expected of it, once that has been worked out
    overdue: bool = False  # then no round waits for it any more


class Jobs:
    def __init__(self, requests: Requests, sessions: Sessions, verification: Average) -> None:
        self._requests, self._sessions, self._verification = requests, sessions, verification
        self._ids = itertools.count(1)
        self.open: dict[int, Asked] = {}
        self.place = np.zeros(requests.size.rows, np.int64)  # of each row, in the ask that it owes

    def _by_holder(self, rows: Ints) -> Iterator[tuple[Connection, Any]]:
        """Each drafter, with an index for its share of the rows."""
        holders = self._sessions.holder[rows]
        numbers = set(holders.tolist())
        for number in numbers:
            share = np.s_[:] if len(numbers) == 1 else holders == number
            yield self._sessions.connections[number], share

    def _record(self, asked: Asked) -> int:
        self.open[ask_id := next(self._ids)] = asked
        self._sessions.owes[asked.rows], self.place[asked.rows] = ask_id, np.arange(len(asked.rows))
        return ask_id

    def send_opens(self, rows: Ints, opens: list[wire.Open], now: float) -> None:
        for connection, own in self._by_holder(rows):
            ask_id = self._record(Asked(connection, rows[own], now))
            part, tokens = list[wire.Open](), 0
            for index in np.arange(len(rows))[own].tolist():
                tokens += len(opens[index].tokens)
                if part and (tokens > wire.MAX_MESSAGE_TOKENS or len(part) == wire.MAX_SESSIONS):
                    connection.send(wire.Ask(ask_id, opens=part))
                    part, tokens = [], len(opens[index].tokens)
                part.append(opens[index])
            connection.send(wire.Ask(ask_id, opens=part))

    def ask(
        self,
        rows: Ints,
        now: float,
        length: int = 0,
        outcomes: int = 1,
        beside: Round | None = None,
        pending: TokenRows | None = None,
        least: float = 0.0,
    ) -> None:
        """Tells these sessions their new tokens, and asks for branches of that `length`."""
        requests, sessions, sent = self._requests, self._sessions, self._sessions.sent[rows]
        committed = np.minimum(requests.length[rows] - sent, wire.MAX_ASK_TOKENS)
        sessions.sent[rows] = sent + committed
        if pending:
            requests.write_past_end(rows, pending.tokens)
        counts = pending.counts if pending else 0 * rows
        tokens = requests.read(rows, sent - 1, 1 + int((committed + counts).max()))
        held = sent - sessions.dropped[rows]
        columns = sessions.id[rows], held, committed, counts, tokens[:, 1:]
        verdict_in = min(max(beside.due - now, 0), wire.MAX_SECONDS) if beside else 0.0
        wanted = {"length": length, "outcomes": outcomes, "least": least, "verdict_in": verdict_in}
        for connection, own in self._by_holder(rows):
            asked = Asked(
                connection, rows[own], now, length, outcomes, beside, tokens[own], committed[own]
            )
            asked.context = float(long_contexts(held[own], sent[own]).mean())
            updates = Updates(*(column[own] for column in columns))
            connection.send(pack_ask(self._record(asked), updates, **wanted))

    def deadline(self, asked: Asked, verdict_due: float = math.inf) -> float:
        """A step past the time that the reply should take, or twice that time if it is longer.

        That allows for a hiccup, but a drafter that freezes costs little more than one step.
        Drafts made ahead cost nothing until the verdict, so their deadline is never before it.
        """
        step, own = self._verification.mean, asked.connection.estimates
        needed = min(asked.beside.ended, verdict_due) if asked.beside else asked.at
        if not (asked.length and own.timed):
            return needed + longest_wait(step)
        if asked.latency is None:
            work = own.job_time(asked.length, len(asked.rows), asked.outcomes)
            asked.latency = own.round_trip.mean + float(work)
        margin = max(step, asked.latency, WAKE_UP_SECONDS)
        return min(max(asked.at + asked.latency, needed) + margin, needed + longest_wait(step))

    def check_deadlines(self, now: float) -> None:
        for asked in self.open.values():
            asked.overdue |= bool(asked.length) and now >= self.deadline(asked)

    def tidy(self, now: float) -> None:
        """Drops the asks that are over, and brings up to date the sessions that are behind."""
        sessions = self._sessions
        owed = set(sessions.owes.tolist())
        self.open = {ask_id: asked for ask_id, asked in self.open.items() if ask_id in owed}
        if not sessions.count:
            return
        behind = self._requests.length - sessions.sent > MAX_BACKLOG
        stale = behind & (sessions.id > 0) & (sessions.owes == 0)
        for ask_id, asked in self.open.items():
            if now > self.deadline(asked) + LOST_AFTER:
                stale |= sessions.owes == ask_id
        if stale.any():
            self.ask(np.flatnonzero(stale), now)
