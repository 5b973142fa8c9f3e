"""Turns the lender's jobs into calls. The server's prefix cache stands in for a session's KV."""

import asyncio
import hmac
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spectre.errors import SetupError
from spectre.integrations.bridge.servers import Continuation, StockServer, UnavailableError
from spectre.integrations.bridge.vocabulary import Spellings
from spectre.protocol import messages as wire
from spectre.speculation.drafter.branches import Branch, to_arrays
from spectre.speculation.drafter.lender import Lender
from spectre.speculation.drafter.sessions import Job, Session

log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    """Sessions that are equal in these go to the server in one call."""

    serial: int  # of their job
    salt: bytes
    alone: int | None  # a prefill's row. It goes alone, so that no other waits for it


class Relay:
    def __init__(
        self,
        lender: Lender,
        server: StockServer,
        spellings: Spellings,
        max_prompts: int,
        totals: Counter[str],
        finished: Callable[[Exception | None], None],
    ) -> None:
        """`max_prompts` may be at the server at once. `finished` is told of each call."""
        self._lender, self._server, self._spellings = lender, server, spellings
        self._max_prompts, self._totals, self._finished = max_prompts, totals, finished
        self._secret = os.urandom(16)
        self._waiting: dict[int, Job] = {}  # by row
        self._busy: set[Session] = set()
        self._calls: set[asyncio.Task[None]] = set()
        self._warned_of_salts = False

    def start_jobs(self) -> None:
        table = self._lender.table
        for job in self._lender.take_jobs():
            self._waiting |= dict.fromkeys(job.rows.tolist(), job)
        batches: dict[_Batch, tuple[Job, dict[int, Session]]] = {}
        for row, job in self._take_ready():
            session = table.open[row]
            batch = _Batch(job.serial, session.cache_salt, None if job.length else row)
            batches.setdefault(batch, (job, {}))[1][row] = session
        for batch, (job, sessions) in batches.items():
            self._lender.served([job.peer], time.monotonic())
            prompts = [self._spellings.known(table.text(row)) for row in sessions]
            call = asyncio.create_task(self._call(job, sessions, prompts, batch.salt))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    def _take_ready(self) -> list[tuple[int, Job]]:
        """The rows that can go to the server now, the target that has waited longest first."""
        lender, ready = self._lender, []
        for row, job in sorted(self._waiting.items(), key=lambda item: item[1].peer.served_at):
            if lender.table.job[row] != job.serial:
                del self._waiting[row]
                continue
            session = lender.table.open[row]
            # A session's new job waits for its old call, which is short and warms the cache.
            has_room = session not in self._busy and len(self._busy) < self._max_prompts
            if session.salt and not self._server.has_salts:
                self._decline_salted(row)
            elif has_room and (job.length or lender.has_time(job.peer)):
                del self._waiting[row]
                self._busy.add(session)
                ready.append((row, job))
        return ready

    def _decline_salted(self, row: int) -> None:
        """Any prompt stays in such a server's cache, where another tenant could time its prefix."""
        if not self._warned_of_salts:
            kind = self._server.kind
            log.warning("Not drafting for requests with a cache salt: %s has no salts", kind)
            self._warned_of_salts = True
        self._lender.table.end(row, wire.FULL)

    async def _call(
        self, job: Job, sessions: dict[int, Session], prompts: list[list[int]], salt: bytes
    ) -> None:
        table, rows = self._lender.table, np.array(list(sessions))
        secret_salt = hmac.new(self._secret, salt, "sha256").hexdigest()
        began, failure, answers = time.monotonic(), None, []
        try:
            answers = await self._server.continuations(prompts, max(job.length, 1), secret_salt)
        except (UnavailableError, SetupError) as error:
            failure = error
        seconds = time.monotonic() - began
        self._lender.charge(job.peer, seconds)
        self._totals.update({"calls": 1, "failed_calls": bool(failure)})
        self._totals["microseconds"] += round(seconds * 1e6)
        self._busy.difference_update(sessions.values())
        awaiting = np.flatnonzero(table.awaiting(job, rows))
        if failure:
            for row in rows[awaiting].tolist():
                table.end(row, wire.FULL)
        else:
            pending = (table.trunk[rows] - table.committed[rows]).tolist()
            branches = [_branches(job, pending[at], answers[at]) for at in awaiting]
            self._totals["draft_tokens"] += sum(len(own[0].tokens) for own in branches if own)
            self._lender.answer(job, to_arrays(rows[awaiting], branches))
        self._finished(failure)

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()


def _branches(job: Job, pending: int, answer: Continuation) -> list[Branch]:
    """A stock server gives one branch, which assumes that all the pending drafts pass."""
    tokens, confidences = answer
    usable = job.length and tokens and 0 <= min(tokens) <= max(tokens) < 1 << 31
    return [Branch(pending, tokens, confidences)] if usable else []
