"""The engine's loop body: take messages, launch a step, collect one. It never blocks."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from spectre.engine.commands import Abort, Command, Output, Report, SetPolicy, Stats, Submit
from spectre.engine.device.interface import Device, Launched
from spectre.engine.lending.drafting import Drafting
from spectre.engine.schedule.intake import Intake
from spectre.engine.schedule.mixer import Mix, Mixer, size_of
from spectre.engine.schedule.pages import PagePool
from spectre.engine.schedule.scheduler import Scheduler, Work, hooks_for
from spectre.engine.sequence import describe_step
from spectre.link.sockets import Link
from spectre.models.checkpoint import Checkpoint
from spectre.settings import Settings
from spectre.speculation import journal
from spectre.speculation.drafter.lender import Lender
from spectre.speculation.drafter.turns import Turn
from spectre.speculation.target.borrower import Borrower

IDLE_SECONDS = 0.05
UNREPORTED_ROUNDS = 256
# While sessions are open, a prefill is cut to this, which takes about two decode steps.
LENDING_CHUNK = {"cuda": 256, "cpu": 64}


class Flight(NamedTuple):
    """A step under way."""

    ticket: Launched
    mix: Mix
    record: journal.Round


class Engine:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        runner: Device,
        borrower: Borrower | None = None,
        lender: Lender | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runner, self.borrower, self.lender = runner, borrower, lender
        self.links: list[Link] = []
        # Work on the same thread, told whether the engine is waiting; True if it has more.
        self.companion: Callable[[bool], bool] | None = None
        self.before_step: Callable[[float], None] | None = None
        self.stats = Stats()
        self._clock = clock
        capacity = runner.capacity
        self.pool = PagePool(capacity.pages, capacity.lanes, caching=settings.enable_prefix_caching)
        chunk = min(LENDING_CHUNK["cuda" if runner.overlaps else "cpu"], capacity.step_tokens)
        self.drafting = Drafting(lender, self.pool, runner.vocab_size, chunk) if lender else None
        evict = self.drafting.evict if self.drafting else lambda: False
        self.scheduler = Scheduler(
            self.pool, settings.max_num_seqs, checkpoint.eos, self.stats, borrower, evict
        )
        self._mixer = Mixer(
            self.scheduler,
            self.drafting,
            capacity.step_tokens,
            settings.fairness_interval,
            chains=runner.overlaps,
        )
        self._intake = Intake(checkpoint, self.scheduler, capacity.window)
        self._flights: deque[Flight] = deque()
        self._outputs: list[Output] = []
        self.rounds: deque[journal.Round] = deque(maxlen=UNREPORTED_ROUNDS)

    def handle(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._intake.submit(command)
        elif isinstance(command, Abort):
            self._intake.abort(command.id)
        elif isinstance(command, SetPolicy):
            if self.borrower:
                self.borrower.set_policy(command.policy, command.depth)
        elif self.lender:
            self.lender.set_terms(command.terms)

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (self._flights or scheduler.running or scheduler.waiting or self._intake.busy)

    def step(self) -> float:
        """Does what can be done now, and returns how long it may sleep if no message comes."""
        self.exchange()
        wake_at = self._launch()
        collected = bool(self._flights) and self._flights[0].ticket.done()
        if collected:
            self._collect(self._flights.popleft())
        self._send()
        if collected and self.runner.overlaps:
            wake_at = self._launch()  # the device should not wait for the report
        busy = self.companion(wake_at is not None) if self.companion else False
        if busy or collected or self._flights or wake_at is None:
            return 0.0
        longest = 0.002 if self._intake.busy else IDLE_SECONDS
        return min(max(wake_at - self._clock(), 0.0), longest)

    def exchange(self) -> None:
        """Takes in what the links have brought."""
        now = self._clock()
        for link in self.links:
            link.receive(now)
        if self._intake.busy:
            self._outputs += self._intake.take_compiled()
        if self.drafting:
            self.drafting.lender.tick(now)
            self.drafting.take_asks()

    def _send(self) -> None:
        for link in self.links:
            link.send(self._clock())

    def _launch(self) -> float | None:
        """Launches a step if one is due. Otherwise returns when to try again."""
        now, borrower = self._clock(), self.borrower
        later = now + IDLE_SECONDS
        # Drafts depend on the last verdict, and so does the step after them, even if drafting has
        # stopped meanwhile. Any other step can queue behind the one under way.
        speculating = borrower is not None and borrower.speculating
        speculating |= bool(self._flights and self._flights[-1].record.drafts)
        if len(self._flights) > (self.runner.overlaps and not speculating):
            return later
        deadline = None
        if borrower:
            borrower.tick(now)
            if not self._flights:
                deadline = borrower.wait(now)
            elif borrower.speculating:
                return later
        mix = self._mixer.mix(now, queued=len(self._flights), with_native=deadline is None)
        if mix.lent or mix.native:
            self._start(mix, now)
            return None
        held = self._mixer.turns.hold_until if mix.turn is Turn.HOLD else later
        return min(deadline or later, held)

    def _start(self, mix: Mix, now: float) -> None:
        rows, lent = mix.rows, size_of(mix.lent)
        tokens = lent + size_of(mix.native)
        hooks = hooks_for(mix.native, lent, sum(item.row.sampled for item in mix.lent))
        if self.before_step:
            self.before_step(now)
        # Drafters should start as the step does, and a CPU's launch returns only when it is over.
        record = None if self.runner.overlaps else self._tell_drafters(mix.native, tokens, now)
        ticket = self.runner.launch(rows, hooks, mix.steps)
        record = record or self._tell_drafters(mix.native, tokens, now)
        describe_step(rows, record).steps = mix.steps
        self._flights.append(Flight(ticket, mix, record))

    def _tell_drafters(self, native: list[Work], tokens: int, now: float) -> journal.Round:
        verifying, record = [item for item in native if item.row.sampled], journal.Round()
        if self.borrower:
            self.borrower.tick(now)  # opens sessions for the requests just admitted
        if verifying and self.borrower:
            keys = [item.request.submit.id for item in verifying]
            self.borrower.launched(keys, [item.row.drafts or [] for item in verifying], tokens, now)
            record = self.borrower.record
        self._send()
        if self.borrower:
            self.borrower.reflect()
        return record

    def _collect(self, flight: Flight) -> None:
        samples, seconds = self.runner.collect(flight.ticket)
        now, at, (turn, lent, native, steps), record = self._clock(), 0, flight.mix, flight.record
        if self.drafting:
            at = self.drafting.commit(lent, steps, samples, seconds / steps / record.tokens)
            self.stats.lent_seconds += seconds * size_of(lent) / record.tokens
            if turn is Turn.NATIVE:
                self._mixer.turns.timed(seconds, prefill=record.tokens > len(native))
        outputs = self.scheduler.commit(native, samples, at)
        if self.borrower and outputs:
            going_on = [output for output in outputs if not output.finish]
            self.borrower.commit(
                [output.id for output in going_on],
                [output.tokens for output in going_on],
                record.tokens,
                seconds,
                now,
            )
            if not self._flights:
                self.exchange()
                self.borrower.wait(now)  # repairs are on the critical path, so they leave first
        elif outputs:
            self.stats.rounds["plain"] = self.stats.rounds.get("plain", 0) + 1
        self._outputs += outputs
        record.ended, record.seconds, record.batch = now, seconds, len(outputs)
        record.committed = sum(len(output.tokens) for output in outputs)
        self.rounds.append(record)

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def report(self) -> Report:
        stats, scheduler = self.stats, self.scheduler
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.kv_usage = 1 - self.pool.free / self.pool.size
        if self.borrower:
            stats.follow(self.borrower)
        if self.lender:
            stats.lent_sessions = self.lender.session_count
        outputs, self._outputs = self._outputs, []
        rounds = [self.rounds.popleft() for _ in range(len(self.rounds))]
        return Report(outputs, stats, rounds)

    def audit(self) -> None:
        """Raises if a KV page has leaked."""
        lent = [draft.sequence for draft in self.drafting.drafts.values()] if self.drafting else []
        self.pool.audit(lent + [request.sequence for request in self.scheduler.running.values()])

    def close(self) -> None:
        for link in self.links:
            link.close()
