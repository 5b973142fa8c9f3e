"""Turns the lender's jobs into calls. The server's prefix cache stands in for a session's KV."""

import asyncio
import hmac
import os
import time
from collections import Counter
from collections.abc import Callable

from spectre.errors import SetupError
from spectre.integrations.bridge.servers import Continuation, Server, UnavailableError
from spectre.integrations.bridge.vocabulary import Vocabulary
from spectre.protocol import messages as wire
from spectre.speculation.drafter.lender import Lender, Peer, Session

Jobs = list[tuple[Session, wire.Ask]]


class Relay:
    def __init__(
        self,
        lender: Lender,
        server: Server,
        vocabulary: Vocabulary,
        most: int,
        totals: Counter[str],
        finished: Callable[[Exception | None], None],
    ) -> None:
        """At most `most` prompts are at the server at once. `finished` is told of each call."""
        self._lender, self._server, self._vocabulary = lender, server, vocabulary
        self._most, self._totals, self._finished = most, totals, finished
        self._secret = os.urandom(16)
        self._busy: set[Session] = set()
        self._calls: set[asyncio.Task[None]] = set()

    def start_jobs(self) -> None:
        lender = self._lender
        lender.released.clear()
        waves: dict[tuple[Peer, int, int], Jobs] = {}
        for session in lender.in_turn(lender.asked):
            if (job := session.job) is None:
                del lender.asked[session]
            # A call that has been overtaken is left to end: it is short, and it warms the cache.
            elif session not in self._busy and len(self._busy) < self._most:
                if not (job.depth or lender.has_time(session.peer)):
                    continue
                del lender.asked[session]
                self._busy.add(session)
                count = job.depth + bool(job.outcomes) if job.depth else 1
                # A prefill goes alone, so that nothing waits for it.
                key = session.peer, count, -1 if job.depth else session.id
                waves.setdefault(key, []).append((session, job))
        for (peer, count, _), jobs in waves.items():
            lender.served((session for session, _ in jobs), time.monotonic())
            prompts = [self._vocabulary.known(s.tokens + _pending(job)) for s, job in jobs]
            call = asyncio.create_task(self._call(peer, jobs, prompts, count))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    async def _call(self, peer: Peer, jobs: Jobs, prompts: list[list[int]], count: int) -> None:
        salt = hmac.new(self._secret, peer.trust.encode(), "sha256").hexdigest()
        began, failure, answers = time.monotonic(), None, []
        try:
            answers = await self._server.continuations(prompts, count, salt)
        except (UnavailableError, SetupError) as error:
            failure = error
        seconds = time.monotonic() - began
        self._lender.charge({peer: 1}, seconds)
        self._totals.update({"calls": 1, "failed_calls": bool(failure)})
        self._totals["microseconds"] += round(seconds * 1e6)
        for at, (session, job) in enumerate(jobs):
            self._busy.discard(session)
            if session.job is not job:
                continue
            if failure:
                self._lender.end(session, wire.FULL)
            else:
                branches = self._branches(session, job, answers[at])
                self._totals["draft_tokens"] += sum(len(branch.drafts) for branch in branches)
                self._lender.answer(session, branches)
        self._finished(failure)

    def _branches(self, session: Session, job: wire.Ask, answer: Continuation) -> list[wire.Branch]:
        guessed = bool(job.outcomes)
        tokens, confidences = answer
        if not (job.depth and tokens[guessed:] and 0 <= min(tokens) <= max(tokens) < 1 << 31):
            return []
        assumed = _pending(job) + tokens[:guessed]
        return [wire.Branch(len(session.tokens), assumed, tokens[guessed:], confidences[guessed:])]

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()


def _pending(job: wire.Ask) -> list[int]:
    return job.pending if job.outcomes else []
