"""Fills a step: from native requests alone, or in turns with lent sessions."""

from typing import NamedTuple

from spectre.engine.device.interface import Capacity
from spectre.engine.lending.drafting import Drafting, DraftWork
from spectre.engine.schedule.scheduler import Chunk, Scheduler
from spectre.engine.sequence import NO_DECODES, Decodes, Row
from spectre.protocol import messages as wire
from spectre.speculation.arrays import Ints, TokenRows
from spectre.speculation.drafter.turns import Turn, Turns


class Decodable(NamedTuple):
    """The native requests that could decode now, and their drafts."""

    lanes: Ints
    drafts: TokenRows


class Mix(NamedTuple):
    """A step. Its tokens are in this order: decodes, chunks of prompts, lent rows."""

    turn: Turn
    decodes: Decodes = NO_DECODES
    chunks: list[Chunk] = []
    lent: list[DraftWork] = []
    steps: int = 1  # how often its rows run, each time on the samples of the last

    @property
    def rows(self) -> list[Row]:
        return [item.row for item in self.chunks] + [item.row for item in self.lent]

    @property
    def has_native(self) -> bool:
        return bool(len(self.decodes.lanes) or self.chunks)


def size_of(work: list[Chunk] | list[DraftWork]) -> int:
    return sum(item.row.size for item in work)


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

    def mix(self, now: float, queued: int, ready: Decodable | None) -> Mix:
        """Nothing is `ready` while the server's own round is waiting for its drafts."""
        if self._drafting and self._drafting.drafts:
            return self._take_turn(self._drafting, now, queued, ready)
        if ready is None:
            return Mix(Turn.NATIVE)
        decodes = self._scheduler.decodes(*ready, self._most_sampled)
        return Mix(Turn.NATIVE, decodes, self._scheduler.prefills(self._most_tokens - decodes.size))

    def _take_turn(
        self, drafting: Drafting, now: float, queued: int, ready: Decodable | None
    ) -> Mix:
        scheduler, lender = self._scheduler, drafting.lender
        native_prefill = ready is not None and scheduler.prefill_tokens > 0
        prefill = native_prefill or drafting.has_prefill
        running = len(scheduler.running) if ready else 0
        if not (prefill or running or drafting.has_drafts):
            return Mix(Turn.NATIVE)
        verdicts = (peer.verdict_at for peer in lender.peers.values())
        turn = self.turns.choose(
            now, drafts=drafting.has_drafts, prefill=prefill, queued=queued, verdicts=verdicts
        )
        if turn is Turn.HOLD:
            return Mix(turn)

        lent: list[DraftWork] = []
        steps = 1
        if turn is Turn.DRAFT:
            # A chain of steps would keep native requests and other targets waiting.
            targets = sum(bool(peer.sessions) for peer in lender.peers.values())
            alone = targets == 1 and not (scheduler.running or scheduler.waiting)
            most_steps = min(self._longest_chain, self.turns.left) if alone else 1
            lent, steps = drafting.draft_rows(self._most_sampled, most_steps, now)
        budget = self._most_sampled - size_of(lent)
        decodes = scheduler.decodes(*ready, budget) if ready and running else NO_DECODES
        self.turns.launched(turn, left_waiting=prefill or running > budget, steps=steps)
        if turn is Turn.DRAFT:
            # Making room for native requests may have evicted a session that had a row.
            return Mix(
                turn, decodes, [], [each for each in lent if each.row.sequence.lane >= 0], steps
            )

        budget, chunks = self._most_tokens - decodes.size, []
        # Only a session with no one to hold up may take a whole step for its prefill.
        if running or native_prefill:
            budget = min(budget, drafting.chunk)
        elif lender.session_count > 1:
            budget = min(budget, drafting.chunk * self._chunks_if_alone)
        self._sessions_first = not self._sessions_first
        if native_prefill and not (self._sessions_first and drafting.has_prefill):
            chunks = scheduler.prefills(budget)
        return Mix(turn, decodes, chunks, drafting.prefill_rows(budget - size_of(chunks), now))
