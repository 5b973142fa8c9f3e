"""Which source holds each request: opening sessions, moving them, and closing them."""

import itertools

import numpy as np

from spectre.protocol import messages as wire
from spectre.speculation.arrays import Ints
from spectre.speculation.policy.average import Average
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.plan import Plan, SourceShare
from spectre.speculation.sources.source import Source
from spectre.speculation.target.compression import choose_cut
from spectre.speculation.target.slots import SlotTable
from spectre.speculation.target.states import Event, State

# The low bits of a session's id are its slot, so a reply finds its rows with no look-up.
SLOT_BITS = 20
# A window that holds fewer tokens than this, beside the drafts, is not worth a session.
LEAST_WINDOW = 8
# These two only spread sessions over sources: about this many double the time of a draft step,
# and a source that has not been timed is taken to answer in this many seconds.
SESSIONS_TO_DOUBLE = 32
LEAST_LATENCY = 0.001
# So many sessions that open together are a burst, if they outnumber those that were open. Until
# their prompts are read, jobs are far slower than they will be afterwards.
LEAST_BURST = 4


class Sessions:
    def __init__(self, table: SlotTable, context_keep: float | None) -> None:
        self._table, self._context_keep = table, context_keep
        self._serials = itertools.count(1)
        self.sources: dict[int, Source] = {}  # by the number that the table knows them by
        self.held: dict[int, int] = {}  # how many sessions each of those has
        self.count = 0
        # The slots of the last burst's sessions that are still syncing.
        self._burst: Ints = np.zeros(0, np.int64)

    @property
    def in_burst(self) -> bool:
        return len(self._burst) > 0

    def add_source(self, source: Source) -> int:
        number = next(free for free in itertools.count() if free not in self.sources)
        self.sources[number], self.held[number] = source, 0
        return number

    def remove_source(self, number: int) -> None:
        self.vacate(number)
        del self.sources[number], self.held[number]

    def slots(self) -> Ints:
        """Those that have a session, the oldest session first."""
        slots = np.flatnonzero(self._table.state != State.NO_SESSION)
        return np.asarray(slots[self._table.session[slots].argsort()])

    def find(self, number: int, sessions: Ints) -> tuple[Ints, Ints]:
        """Which of these ids are open sessions of that source, and their slots."""
        table = self._table
        if not len(table.session):
            return sessions[:0], sessions[:0]
        slots = np.minimum(sessions & (1 << SLOT_BITS) - 1, len(table.session) - 1)
        known = (table.session[slots] == sessions) & (table.source[slots] == number)
        rows = np.flatnonzero(known & (sessions > 0))
        return rows, slots[rows]

    def close(self, slots: Ints) -> None:
        table = self._table
        table.move(slots, Event.CLOSE)
        pairs = zip(table.source[slots].tolist(), table.session[slots].tolist(), strict=True)
        for number, session in pairs:
            self.sources[number].close(session)
            self.held[number] -= 1
        self.count -= len(slots)
        table.session[slots] = 0
        table.forget_job(slots)

    def vacate(self, number: int) -> None:
        slots = self.slots()
        self.close(slots[self._table.source[slots] == number])

    def follow(
        self, plan: Plan, depth: int, estimates: Estimates, now: float
    ) -> tuple[Ints, list[wire.Ask]]:
        """Closes and opens sessions as the plan says. Returns those opened, and their asks."""
        table = self._table
        if self.in_burst:
            self._burst = self._burst[table.state[self._burst] == State.SYNCING]
        # One that has outgrown its source's window is opened again below, cut to fit.
        if self.count and np.count_nonzero(
            outgrown := (table.length > table.longest) & (table.session > 0)
        ):
            self.close(outgrown.nonzero()[0])
        most = int(min(len(table.sampling), plan.most_sessions))
        if self.count > most:
            self.close(self.slots()[most:])
        if self.count == most or not self._windows(depth, now):
            return np.zeros(0, np.int64), []
        slots = table.in_use()
        to_come = room = table.room(slots)
        length = table.length[slots]
        if (answers := estimates.answer_tokens).samples:
            # An answer that is already longer than most is expected to go on as long again.
            to_come = np.minimum(room, np.maximum(answers.mean, length - table.prompt[slots]))
        wanted = (table.session[slots] == 0) & (room > 1) & (to_come >= plan.least_to_come * length)
        before = self.count
        opened, asks = self._open(
            slots[wanted][: most - before], depth, estimates.verification, now
        )
        if len(opened) >= max(LEAST_BURST, before):
            self._burst = opened
        return opened, asks

    def _windows(self, depth: int, now: float) -> dict[int, int]:
        """The sources that take a session now, with the most committed tokens that each holds."""
        spare = 2 * depth + 2  # drafting needs these positions past the committed tokens
        windows = {
            n: source.window(now, self.held[n]) - spare for n, source in self.sources.items()
        }
        return {number: window for number, window in windows.items() if window >= LEAST_WINDOW}

    def _open(
        self, slots: Ints, depth: int, verification: Average, now: float
    ) -> tuple[Ints, list[wire.Ask]]:
        """Gives each the source that should serve it best, for as long as any has room."""
        table, asks = self._table, []
        for slot in slots.tolist():
            if not (windows := self._windows(depth, now)):
                break
            length, prompt = int(table.length[slot]), int(table.prompt[slot])
            _, _, number = min(
                (window < length, self._seconds_per_token(each, depth, verification.mean), each)
                for each, window in windows.items()
            )
            slow = self.sources[number].patience.repair_wait.mean > verification.mean > 0
            head, dropped = choose_cut(
                prompt, length, windows[number], self._context_keep, slow=slow
            )
            session = next(self._serials) << SLOT_BITS | slot
            table.session[slot], table.source[slot] = session, number
            table.dropped[slot], table.longest[slot] = dropped, windows[number] + dropped
            self.held[number] += 1
            self.count += 1
            tokens = table.tokens[slot, :head].tolist()
            tokens += table.tokens[slot, head + dropped : length].tolist()
            sampling = table.sampling[slot]
            if not self.sources[number].has_noise(sampling.noise):
                sampling = wire.Sampling()  # greedy drafts agree more often than other noise's
            opening = wire.Open(prompt - dropped, sampling)
            asks.append(wire.Ask(session, 0, tokens, open=opening))
        return slots[: len(asks)], asks

    def _seconds_per_token(self, number: int, depth: int, verification: float) -> float:
        """What one more session could expect. A source that is untried is assumed to be good."""
        source = self.sources[number]
        latency = source.patience.repair_wait.mean or source.patience.ahead_wait.mean
        crowding = 1 + self.held[number] / SESSIONS_TO_DOUBLE + source.load
        length = source.estimates.accepted_length.mean or depth + 1
        return (verification + (latency + LEAST_LATENCY) * crowding) / length

    def shares(self, depth: int, verification: float) -> list[SourceShare]:
        """How the sessions are spread. With none, the best source that has been timed has all."""
        held = {number: count for number, count in self.held.items() if count}
        if not held and self.sources:
            _, _, _, best = min(
                (
                    not source.estimates.timed,
                    not source.usable,
                    self._seconds_per_token(number, depth, verification),
                    number,
                )
                for number, source in self.sources.items()
            )
            held = {best: 1}
        total = sum(held.values())
        return [
            SourceShare(
                source.estimates,
                held[number] / total,
                source.patience.repair_wait.mean,
                source.idle,
            )
            for number, source in self.sources.items()
            if number in held
        ]
