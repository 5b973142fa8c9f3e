"""Fills a step: from native requests alone, or in turns with lent sessions."""

from typing import NamedTuple

from spectre.engine.lending.drafting import Drafting, DraftWork
from spectre.engine.schedule.scheduler import Scheduler, Work
from spectre.engine.sequence import Row
from spectre.protocol import messages as wire
from spectre.speculation.drafter.turns import Turn, Turns


class Mix(NamedTuple):
    turn: Turn
    lent: list[DraftWork]
    native: list[Work]
    steps: int = 1  # how often its rows run, each time on the samples of the last

    @property
    def rows(self) -> list[Row]:
        return [item.row for item in self.lent] + [item.row for item in self.native]


def size_of(work: list[Work] | list[DraftWork]) -> int:
    return sum(item.row.size for item in work)


class Mixer:
    def __init__(
        self,
        scheduler: Scheduler,
        drafting: Drafting | None,
        budget: int,
        fairness_interval: int,
        *,
        chains: bool,
    ) -> None:
        """With `chains`, several draft steps may be launched at once."""
        self._chain = wire.MAX_DEPTH if chains else 1
        self._scheduler = scheduler
        self._drafting = drafting
        self._budget = budget
        self._sessions_first = False
        self.turns = Turns(fairness_interval)

    def mix(self, now: float, *, queued: int, with_native: bool) -> Mix:
        """`with_native` is false while the server's own round is waiting for its drafts."""
        if self._drafting and self._drafting.drafts:
            return self._take_turn(self._drafting, now, queued, with_native)
        if not with_native:
            return Mix(Turn.NATIVE, [], [])
        decodes = self._scheduler.decodes(self._budget)
        return Mix(
            Turn.NATIVE, [], decodes + self._scheduler.prefills(self._budget - size_of(decodes))
        )

    def _take_turn(self, drafting: Drafting, now: float, queued: int, with_native: bool) -> Mix:
        scheduler, lender = self._scheduler, drafting.lender
        native_prefill = with_native and scheduler.has_prefill
        prefill = native_prefill or drafting.has_prefill
        running = len(scheduler.running) if with_native else 0
        if not (prefill or running or drafting.has_drafts):
            return Mix(Turn.NATIVE, [], [])
        verdicts = (peer.verdict_at for peer in lender.peers.values())
        turn = self.turns.choose(
            now, drafts=drafting.has_drafts, prefill=prefill, queued=queued, verdicts=verdicts
        )
        if turn is Turn.HOLD:
            return Mix(turn, [], [])

        # Native work waits for each draft step, so branches get few tokens, and there is no chain.
        drafting.spare = drafting.chunk // 2 if running or native_prefill else self._budget
        alone = not (scheduler.running or scheduler.waiting)
        alone &= sum(bool(peer.sessions) for peer in lender.peers.values()) == 1
        lent: list[DraftWork] = []
        steps = 1
        if turn is Turn.DRAFT:
            lent, steps = drafting.draft_rows(
                self._budget, min(self._chain, self.turns.left) if alone else 1, now
            )
        budget = self._budget - size_of(lent)
        native = scheduler.decodes(budget) if with_native else []
        self.turns.launched(turn, left_waiting=prefill or running > budget, steps=steps)
        if turn is Turn.DRAFT:
            # Making room for native requests may have evicted a session that had a row.
            return Mix(turn, [item for item in lent if item.row.sequence.lane >= 0], native, steps)

        budget -= size_of(native)
        # Only a session with no one to hold up may take a whole step for its prefill.
        if running or native_prefill or lender.session_count > 1:
            budget = min(budget, drafting.chunk)
        self._sessions_first = not self._sessions_first
        if native_prefill and not (self._sessions_first and drafting.has_prefill):
            chunks = scheduler.prefills(budget)
            native, budget = native + chunks, budget - size_of(chunks)
        return Mix(turn, drafting.prefill_rows(budget, now), native)
