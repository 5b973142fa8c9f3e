"""Fills a step: from native requests alone, or in turns with lent sessions."""

from typing import NamedTuple

from spectre.engine.device.interface import Capacity
from spectre.engine.lending.drafting import Drafting
from spectre.engine.lending.jobs import NOTHING_LENT, Lent
from spectre.engine.schedule.prefills import Chunk
from spectre.engine.schedule.scheduler import Scheduler
from spectre.engine.step import NO_DECODES, Decodes
from spectre.protocol import messages as wire
from spectre.speculation.drafter.turns import Turn, Turns


class Mix(NamedTuple):
    """A step. Its tokens are in this order: decodes, chunks of prompts, lent rows."""

    turn: Turn
    decodes: Decodes = NO_DECODES
    chunks: list[Chunk] = []
    lent: Lent = NOTHING_LENT

    @property
    def has_native(self) -> bool:
        return bool(len(self.decodes.lanes) or self.chunks)


class Mixer:
    def __init__(
        self,
        scheduler: Scheduler,
        drafting: Drafting | None,
        capacity: Capacity,
        fairness_interval: int,
        *,
        chains: bool,
    ) -> None:
        """With `chains`, several draft steps may be launched at once."""
        self._longest_chain = wire.MAX_DEPTH if chains else 1
        # A GPU takes only a third longer for two chunks, which is worth it if no user is waiting.
        self._chunks_if_alone = 2 if chains else 1
        self._scheduler = scheduler
        self._drafting = drafting
        self._most_tokens, self._most_sampled = capacity.step_tokens, capacity.step_samples
        self._sessions_first = False
        self.turns = Turns(fairness_interval)

    def mix(self, now: float, queued: int, decodes: Decodes | None) -> Mix:
        """There are no `decodes` while the server's own round is waiting for its drafts."""
        if self._drafting and self._drafting.lender.session_count:
            return self._take_turn(self._drafting, now, queued, decodes)
        if decodes is None:
            return Mix(Turn.NATIVE)
        decodes = self._fit(decodes, self._most_sampled)
        return Mix(Turn.NATIVE, decodes, self._scheduler.prefills(self._most_tokens - decodes.size))

    def _fit(self, decodes: Decodes, budget: int) -> Decodes:
        return decodes if decodes.size <= budget else self._scheduler.fit(decodes, budget)

    def _take_turn(self, drafting: Drafting, now: float, queued: int, ready: Decodes | None) -> Mix:
        scheduler, lender = self._scheduler, drafting.lender
        native_prefill = ready is not None and scheduler.prefill_tokens > 0
        prefill = native_prefill or drafting.has_prefill
        running = len(scheduler.running) if ready is not None else 0
        if not (prefill or running or drafting.has_drafts):
            return Mix(Turn.NATIVE)
        verdicts = (peer.verdict_at for peer in lender.peers.values())
        turn = self.turns.choose(
            now, drafts=drafting.has_drafts, prefill=prefill, queued=queued, verdicts=verdicts
        )
        if turn is Turn.HOLD:
            return Mix(turn)

        lent = self._drafts(drafting, now) if turn is Turn.DRAFT else NOTHING_LENT
        budget = self._most_sampled - lent.size
        decodes = NO_DECODES if ready is None else self._fit(ready, budget)
        self.turns.launched(turn, left_waiting=prefill or running > budget, steps=lent.repeats)
        if turn is Turn.DRAFT:
            return Mix(turn, decodes, [], lent)

        budget, chunks = self._most_tokens - decodes.size, []
        # Only a session with no one to hold up may take a whole step for its prefill.
        if running or native_prefill:
            budget = min(budget, drafting.chunk)
        elif lender.session_count > 1:
            budget = min(budget, drafting.chunk * self._chunks_if_alone)
        self._sessions_first = not self._sessions_first
        if native_prefill and not (self._sessions_first and drafting.has_prefill):
            chunks = scheduler.prefills(budget)
        budget -= sum(chunk.row.size for chunk in chunks)
        return Mix(turn, decodes, chunks, drafting.prefill_rows(budget, now))

    def _drafts(self, drafting: Drafting, now: float) -> Lent:
        has_users = bool(self._scheduler.running or self._scheduler.waiting)
        # A chain of steps would keep native requests and other targets waiting.
        targets = sum(bool(peer.sessions) for peer in drafting.lender.peers.values())
        alone = targets == 1 and not has_users
        most_repeats = min(self._longest_chain, self.turns.left) if alone else 1
        # Native requests wait for each draft step, so branches then get few of its tokens.
        room = drafting.chunk // 2 if has_users else self._most_sampled
        return drafting.draft_rows(self._most_sampled, room, most_repeats, now)
