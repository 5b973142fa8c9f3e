"""Applies a target's asks to the session table, within the limits, and makes jobs of them."""

import itertools

import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Updates, unpack_ask
from spectre.speculation.arrays import Ints
from spectre.speculation.drafter.sessions import (
    NO_JOB,
    NO_ROW,
    SESSION_MARGIN,
    Job,
    Peer,
    SessionTable,
)
from spectre.speculation.drafter.translating import Translating


def checked_updates(ask: wire.Ask) -> tuple[Updates, list[int]]:
    """An ask's arrays and its sessions' ids. Raises if no honest target could have sent them."""
    updates = unpack_ask(ask)
    if not (ids := updates.sessions.tolist()):
        return updates, ids
    if min(ids) < 0 or len(set(ids)) < len(ids):
        raise wire.MalformedError("a session's id is negative, or comes twice")
    # Read as unsigned, a negative count is too large as well.
    committed, pending = updates.committed.view("<u4"), updates.pending.view("<u4")
    sizes = np.add(committed, pending, dtype=np.int64)
    if np.count_nonzero((pending > wire.MAX_DEPTH) | (sizes > updates.tokens.shape[1])):
        raise wire.MalformedError("a count of tokens is out of range")
    return updates, ids


class Asks:
    def __init__(self, table: SessionTable, translating: Translating) -> None:
        self._table, self._translating = table, translating
        self._serials = itertools.count(NO_JOB + 1)

    def take(self, peer: Peer, ask: wire.Ask, updates: Updates, ids: list[int]) -> list[Job]:
        """`updates` and `ids` are what `checked_updates` made of the ask."""
        for closed in ask.closed:
            if (row := peer.sessions.get(closed)) is not None:
                self._table.close(row)
        jobs = self._open(peer, ask) if ask.opens else []
        if ids:
            jobs += self._update(peer, ask, updates, self._table.rows_of(peer, ids))
        return jobs

    def _open(self, peer: Peer, ask: wire.Ask) -> list[Job]:
        table, opened = self._table, {}
        for opening in ask.opens:
            if opening.session in peer.sessions:
                continue  # a repeat
            if not table.lending:
                peer.ended.append(wire.Ended(opening.session, wire.PAUSED))
            elif len(opening.tokens) >= table.window:
                peer.ended.append(wire.Ended(opening.session, wire.TOO_LONG))
            elif not table.make_room(peer, len(opening.tokens) + SESSION_MARGIN, new=True):
                peer.ended.append(wire.Ended(opening.session, wire.FULL))
            else:
                opened[table.add(peer, opening)] = opening.tokens
        job = self._new_job(peer, ask.id, np.array(list(opened), np.int64))
        table.last_ask[job.rows] -= 1  # so that this ask's own arrays do not count as a repeat
        if peer.translator:
            return self._translating.begin(job, list(opened.values()), [[]] * len(opened))
        for row, tokens in opened.items():
            table.extend_one(row, tokens, [], [])
        return [job]

    def _update(self, peer: Peer, ask: wire.Ask, updates: Updates, rows: Ints) -> list[Job]:
        table = self._table
        received = table.received[rows]
        fresh, in_step = table.last_ask[rows] < ask.id, received == updates.starts
        ends = received + updates.committed
        fits = ends + updates.pending <= table.window - max(ask.length, 1)
        all_go_on = np.count_nonzero(fresh & in_step & fits) == len(rows)
        if not (all_go_on and table.count_all(peer, rows, updates.committed)):
            # Only when some session cannot go on are they looked at one by one.
            kept = [
                at
                for at in np.flatnonzero(fresh).tolist()
                if self._goes_on(peer, updates, at, in_step=in_step[at], fits=fits[at])
            ]
            updates, rows, ends = Updates(*(each[kept] for each in updates)), rows[kept], ends[kept]
        table.received[rows] = ends
        job = self._new_job(peer, ask.id, rows, ask.length, ask.outcomes, ask.least)
        _, _, committed, pending, tokens = updates
        if peer.translator:
            parts = list(zip(tokens.tolist(), committed.tolist(), pending.tolist(), strict=True))
            drafts = [own[new : new + count] for own, new, count in parts]
            return self._translating.begin(job, [own[:new] for own, new, _ in parts], drafts)
        table.extend(rows, np.maximum(tokens, 0), committed, 0, pending)
        return [job]

    def _goes_on(self, peer: Peer, updates: Updates, at: int, *, in_step: bool, fits: bool) -> bool:
        """Counts a session's new tokens, or else ends it."""
        session, tokens = int(updates.sessions[at]), int(updates.committed[at])
        if (row := peer.sessions.get(session, NO_ROW)) == NO_ROW:
            cause = wire.UNKNOWN if self._table.lending else wire.PAUSED
            peer.ended.append(wire.Ended(session, cause))
        elif not in_step:
            self._table.end(row, wire.UNKNOWN)  # a message was lost; the target opens a new session
        elif not fits:
            self._table.end(row, wire.TOO_LONG)
        elif not self._table.make_room(peer, tokens):
            self._table.end(row, wire.FULL)
        else:
            self._table.count(row, tokens)
        return session in peer.sessions

    def _new_job(
        self,
        peer: Peer,
        ask_id: int,
        rows: Ints,
        length: int = 0,
        outcomes: int = 1,
        least: float = 0.0,
    ) -> Job:
        """It takes the place of any job that these sessions still had."""
        table, serial = self._table, next(self._serials)
        table.job[rows], table.last_ask[rows], table.heard_at[rows] = serial, ask_id, peer.heard_at
        return Job(serial, peer, ask_id, peer.heard_at, rows, length, outcomes, least)
