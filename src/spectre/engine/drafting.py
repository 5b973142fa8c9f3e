"""The lent sessions' side of a step: cut back, catch up, then draft."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spectre.core import messages as wire
from spectre.core.lender import Lender, Peer, Session
from spectre.core.sessions import first_difference
from spectre.engine.pages import PagePool
from spectre.engine.sequence import Row, Samples, Sequence

SESSION_SALT = b"session:"


@dataclass(slots=True, eq=False)
class Draft:
    """The engine's half of a session."""

    session: Session
    sequence: Sequence
    committed: int = 0
    goal: int = 0  # the sequence's length when its job is done
    confidences: list[float] = field(default_factory=list)


class DraftWork(NamedTuple):
    draft: Draft
    row: Row
    epoch: int


class Drafting:
    def __init__(self, lender: Lender, pool: PagePool, vocab_size: int, chunk: int) -> None:
        self.lender = lender
        self._pool = pool
        self._vocab_size = vocab_size
        self.chunk = chunk
        self.drafts: dict[Session, Draft] = {}
        self._drafting: dict[Session, Draft] = {}
        self._prefilling: dict[Session, Draft] = {}

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafting)

    @property
    def has_prefill(self) -> bool:
        return any(self.lender.has_time(session.peer) for session in self._prefilling)

    def evict(self) -> bool:
        evicted = self.lender.evict()
        self._free_released()
        return evicted

    def _free_released(self) -> None:
        while self.lender.released:
            session = self.lender.released.pop()
            self._drafting.pop(session, None)
            self._prefilling.pop(session, None)
            if draft := self.drafts.pop(session, None):
                self._pool.release(draft.sequence)

    def take_asks(self) -> None:
        self._free_released()
        asked, self.lender.asked = self.lender.asked, {}
        for session in asked:
            if not self._start_job(session):
                self.lender.end(session, wire.FULL)
                self._free_released()

    def _known(self, tokens: list[int]) -> list[int]:
        # A target's embedding table may be padded further than this one.
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _start_job(self, session: Session) -> bool:
        """Brings the sequence in line with the session, and reserves all that its job needs."""
        if (draft := self.drafts.get(session)) is None:
            opening, salt = session.opening, SESSION_SALT + session.peer.trust.encode()
            sequence = Sequence(
                self._known(session.tokens), opening.sampling, opening.answer_start, salt
            )
            draft = self.drafts[session] = Draft(session, sequence, len(session.tokens))
            if not self._pool.admit(sequence):
                return False
        sequence, job, old = draft.sequence, session.job, draft.committed
        wanted = self._known(session.tokens[old:] + (job.pending if job and job.outcomes else []))
        same = old + first_difference(sequence.tokens[old:], wanted)
        sequence.tokens[old:] = wanted
        draft.committed, draft.confidences = len(session.tokens), []
        sequence.rewind(min(same, len(sequence.tokens) - 1))
        self._drafting.pop(session, None)
        if job and job.depth and sequence.behind > self.chunk + wire.MAX_DEPTH:
            self.lender.answer(session, [])  # too far behind to be worth the target's wait
            job = None
        if job and job.depth:
            draft.goal = len(sequence.tokens) + job.depth + bool(job.outcomes)
            self._prefilling.pop(session, None)
            self._drafting[session] = draft
        else:
            draft.goal = len(sequence.tokens)
            # A few tokens are better caught up by the next job than by a step of their own.
            if job or sequence.behind > self.chunk:
                self._prefilling[session] = draft
        return self._pool.reserve(sequence, draft.goal)

    def draft_rows(self, budget: int, now: float) -> list[DraftWork]:
        """The next step of each job. It needs no result of the last one on the host."""
        work = []
        for session in self.lender.in_turn(self._drafting):
            if budget <= 0:
                break
            draft = self._drafting[session]
            sequence = draft.sequence
            size = min(sequence.behind, budget)
            row = Row(sequence, sequence.computed, size, int(size == sequence.behind))
            sequence.computed += size
            sequence.unseen += row.sampled
            if len(sequence.tokens) + sequence.unseen == draft.goal:
                del self._drafting[session]
            work.append(DraftWork(draft, row, sequence.epoch))
            budget -= size
        self.lender.served((item.draft.session for item in work), now)
        return work

    def prefill_rows(self, budget: int, now: float) -> list[DraftWork]:
        work = []
        for session in self.lender.in_turn(self._prefilling):
            if budget <= 0:
                break
            if not self.lender.has_time(session.peer):
                continue
            draft = self._prefilling[session]
            sequence = draft.sequence
            size = min(sequence.behind, budget)
            work.append(DraftWork(draft, Row(sequence, sequence.computed, size, 0), sequence.epoch))
            sequence.computed += size
            if not sequence.behind:
                del self._prefilling[session]
            budget -= size
        self.lender.served((item.draft.session for item in work), now)
        return work

    def commit(self, work: list[DraftWork], samples: Samples, seconds_per_token: float) -> int:
        """Applies a step's first samples, answers finished jobs, and says how many it took."""
        at = 0
        used: dict[Peer, int] = {}
        for draft, row, epoch in work:
            session, sequence = draft.session, draft.sequence
            used[session.peer] = used.get(session.peer, 0) + row.size
            at += row.sampled
            if epoch != sequence.epoch:
                continue  # a later ask has replaced this job
            if row.sampled:
                sequence.tokens.append(samples.tokens[at - 1])
                sequence.uploaded_tokens = len(sequence.tokens)
                sequence.unseen -= 1
                draft.confidences.append(min(samples.confidences[at - 1], 1.0))
            self._pool.publish(sequence, draft.committed)
            if session.job and row.start + row.size + row.sampled == draft.goal:
                self.lender.answer(session, _branches(draft, session.job))
        self.lender.charge(used, seconds_per_token)
        return at


def _branches(draft: Draft, job: wire.Ask) -> list[wire.Branch]:
    if not job.depth:
        return []
    tokens, depth = draft.sequence.tokens, job.depth
    assumed = tokens[draft.committed : -depth]
    return [wire.Branch(draft.committed, assumed, tokens[-depth:], draft.confidences[-depth:])]
