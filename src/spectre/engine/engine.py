"""The engine's loop body: take messages, launch a step, collect one. It never blocks."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from spectre.engine.commands import Abort, Command, Report, SetPolicy, Stats, Submit
from spectre.engine.device.interface import Device, Launched, Unsampled
from spectre.engine.device.states import RING_OVERHEAD
from spectre.engine.lending.drafting import Drafting
from spectre.engine.schedule.intake import Intake
from spectre.engine.schedule.mixer import Decodable, Mix, Mixer, size_of
from spectre.engine.schedule.pages import PagePool
from spectre.engine.schedule.scheduler import Scheduler, Work
from spectre.engine.sequence import Samples, describe_step
from spectre.kernels.layout import TAIL
from spectre.link.sockets import Link
from spectre.models.checkpoint import Checkpoint
from spectre.settings import Settings
from spectre.speculation import journal
from spectre.speculation.arrays import StepTime, TokenRows
from spectre.speculation.drafter.lender import Lender
from spectre.speculation.drafter.turns import Turn
from spectre.speculation.target.speculator import Speculator

# The longest sleep, in seconds, when idle and when a grammar is being compiled.
IDLE_SECONDS, COMPILING_SECONDS = 0.05, 0.002
UNREPORTED_ROUNDS = 256
# Seconds between rehearsals. Caches stay warm this long, and few verdicts arrive during one.
REHEARSAL_GAP = 0.0005
# While sessions are open, a prefill is cut to this, which takes about two decode steps.
LENDING_CHUNK = {"cuda": 256, "cpu": 64}


class PrivateDrafter(Link, Protocol):
    """A drafter that shares the engine's thread, and so needs turns of its own."""

    def work(self, *, waiting: bool) -> bool:
        """Told whether the engine is waiting. Returns whether it has more to do."""


class Flight(NamedTuple):
    """A step under way."""

    ticket: Launched
    mix: Mix
    work: Work | None
    record: journal.Round


class Engine:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        runner: Device,
        pool: PagePool,
        speculator: Speculator | None = None,
        lender: Lender | None = None,
        links: Sequence[Link] = (),
        private: PrivateDrafter | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runner, self.pool, self.speculator, self.lender = runner, pool, speculator, lender
        self.private = private
        self.links = (*links, private) if private else tuple(links)
        self.stats = Stats()
        self._clock = clock
        self._rehearse_at = 0.0
        self._waited = False  # for drafts, since the last launch
        capacity = runner.capacity
        chunk = min(LENDING_CHUNK["cuda" if runner.overlaps else "cpu"], capacity.step_tokens)
        unsettled = capacity.recent - RING_OVERHEAD if capacity.recent else capacity.window + TAIL
        self.drafting = None
        if lender:
            self.drafting = Drafting(lender, pool, runner.vocab_size, chunk, unsettled)
        evict = self.drafting.evict if self.drafting else lambda: False
        self.scheduler = Scheduler(
            pool, settings.max_num_seqs, capacity, runner.vocab_size, checkpoint.eos, self.stats,
            speculator, evict,
        )  # fmt: skip
        self._mixer = Mixer(
            self.scheduler,
            self.drafting,
            capacity,
            settings.fairness_interval,
            chains=runner.overlaps,
        )
        self._intake = Intake(checkpoint, self.scheduler, capacity.window)
        self._flights: deque[Flight] = deque()
        self.rounds: deque[journal.Round] = deque(maxlen=UNREPORTED_ROUNDS)

    def handle(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._intake.submit(command)
        elif isinstance(command, Abort):
            self._abort(command)
        elif isinstance(command, SetPolicy):
            if self.speculator:
                self.speculator.set_policy(command.policy, command.depth)
        elif self.lender:
            self.lender.set_terms(command.terms)

    def _abort(self, command: Abort) -> None:
        # An answer that has meanwhile ended in the engine too has been counted already.
        if self.speculator and command.answer_tokens and command.id in self.scheduler.running:
            self.speculator.estimates.answer_tokens.add(command.answer_tokens)
            self.scheduler.remember(self.scheduler.running[command.id])
        self._intake.abort(command.id)

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (self._flights or scheduler.running or scheduler.waiting or self._intake.busy)

    def step(self) -> float:
        """Does what can be done now, and returns how long it may sleep if no message comes."""
        self.receive()
        wake_at = self._launch()
        if collected := bool(self._flights) and self._flights[0].ticket.done():
            self._collect(self._flights.popleft())
            if self._flights and isinstance(ticket := self._flights[0].ticket, Unsampled):
                self._flights[0] = self._flights[0]._replace(ticket=ticket.sample())
            if self.runner.overlaps:
                wake_at = self._launch()
            else:
                # A CPU's launch would hold back the report, so only the repairs are set going.
                self.receive()
                self._ready(self._clock())
        self._send()
        busy = self.private is not None and self.private.work(waiting=wake_at is not None)
        # The device has its next step by now, or is waiting for drafts, so the rest costs nothing.
        if collected or wake_at is None:
            self.scheduler.prepare_next_step()
        if self.speculator and self.speculator.tick(self._clock()):
            self._send()
        if self._flights and not busy:
            self._keep_warm()
        if busy or collected or self._flights or wake_at is None:
            return 0.0
        longest = COMPILING_SECONDS if self._intake.busy else IDLE_SECONDS
        return min(max(wake_at - self._clock(), 0.0), longest)

    def _keep_warm(self) -> None:
        """Runs the code that will follow the verdict, for no result, while there is time to spare.

        During one step of a large model, that code drops out of the processor's caches. It then
        takes up to five times as long, with the device waiting for it.
        """
        _, mix, work, record = self._flights[0]
        if self._clock() < self._rehearse_at or not (work and self.speculator):
            return
        if self.speculator.drafting:
            self.scheduler.lanes.judge(
                work.sampled, Samples(np.zeros((2, record.tokens), np.int32))
            )
            self.speculator.rehearse()
            self.runner.rehearse(mix.decodes)
        self._rehearse_at = self._clock() + REHEARSAL_GAP

    def receive(self) -> None:
        """Takes in what the links have brought."""
        now = self._clock()
        for link in self.links:
            link.receive(now)
        if self._intake.busy:
            self.scheduler.outputs += self._intake.take_compiled()
        if self.drafting:
            if self.scheduler.running:
                self.drafting.lender.serving_users(now)
            self.drafting.lender.tick(now)
            self.drafting.take_asks()

    def _send(self) -> None:
        for link in self.links:
            link.send(self._clock())

    def _launch(self) -> float | None:
        """Launches a step if one is due. Otherwise returns when to try again."""
        now = self._clock()
        later = now + IDLE_SECONDS
        if self._flights and not self._may_queue():
            return later
        ready = self._ready(now)
        if isinstance(ready, Decodable):
            mix = self._mixer.mix(now, len(self._flights), ready)
        else:
            mix, later = self._mixer.mix(now, len(self._flights), None), ready
            self._waited = True
        if mix.has_native or mix.lent:
            self._start(mix, now)
            return None
        return min(later, self._mixer.turns.hold_until) if mix.turn is Turn.HOLD else later

    def _may_queue(self) -> bool:
        """Whether a step can be launched before the verdict of the one under way.

        Drafts depend on the last verdict. So does the step after them, even if drafting has
        stopped meanwhile, because that verdict decides where its tokens go.
        """
        if len(self._flights) > 1 or not self.runner.overlaps or self._flights[0].record.drafts:
            return False
        return not (self.speculator and self.speculator.drafting)

    def _ready(self, now: float) -> Decodable | float:
        """The native requests that can decode, or the time until which they wait for drafts."""
        table, speculator = self.scheduler.lanes, self.speculator
        lanes = table.ready(queued=bool(self._flights))
        if speculator is None or self._flights:
            return Decodable(lanes, TokenRows.empty(len(lanes)))
        proposal = speculator.propose(table.slot[lanes], now, self.scheduler.prefill_tokens)
        return Decodable(lanes, proposal) if isinstance(proposal, TokenRows) else proposal

    def _start(self, mix: Mix, now: float) -> None:
        rows, overlaps = mix.rows, self.runner.overlaps
        hooks = None
        if mix.has_native:
            hooks = self.scheduler.hooks(mix.decodes, mix.chunks, queued=bool(self._flights))
        # Drafters should start as the step does, and a CPU's launch returns only when it is over.
        # A drafter that kept this step waiting is the slower side, so it too is told first, unless
        # it needs this thread to start.
        first = not overlaps or (self._waited and self.links != (self.private,))
        told = self._tell_drafters(mix, now) if first else None
        self._waited = False
        ticket = self.runner.launch(rows, hooks, mix.steps, mix.decodes)
        work, record = told or self._tell_drafters(mix, self._clock())
        describe_step(rows, record, mix.decodes).steps = mix.steps
        self._flights.append(Flight(ticket, mix, work, record))

    def _tell_drafters(self, mix: Mix, now: float) -> tuple[Work | None, journal.Round]:
        if not mix.has_native:
            return None, journal.Round()
        work = self.scheduler.work(mix.decodes, mix.chunks)
        if self.speculator is None:
            return work, journal.Round()
        slots = self.scheduler.lanes.slot[mix.decodes.lanes]
        tokens = mix.decodes.size + size_of(mix.chunks) + size_of(mix.lent)
        record = self.speculator.launched(slots, mix.decodes.drafts, tokens, now)
        if not self.runner.overlaps:
            self.speculator.tick(now)  # opens sessions for the requests just admitted
        self._send()
        return work, record

    def _collect(self, flight: Flight) -> None:
        ticket, mix, work, record = flight
        samples, seconds = self.runner.collect(ticket)
        now = self._clock()
        if self.drafting:
            native = mix.decodes.size + sum(chunk.row.sampled for chunk in mix.chunks)
            # Native requests wait for each draft step, so branches then get few of its tokens.
            has_users = bool(self.scheduler.running or self.scheduler.waiting)
            room = self.drafting.chunk // 2 if has_users else self.runner.capacity.step_samples
            token_seconds = seconds / mix.steps / record.tokens
            self.drafting.commit(mix.lent, mix.steps, samples, native, token_seconds, room)
            self.stats.lent_seconds += seconds * size_of(mix.lent) / record.tokens
            if mix.turn is Turn.NATIVE:
                self._mixer.turns.timed(seconds, prefill=bool(mix.lent or mix.chunks))
        if work:
            verdict = self.scheduler.commit(work, samples)
            record.batch, record.committed = verdict.requests, verdict.tokens
            if self.speculator:
                step = StepTime(record.tokens, record.tokens - mix.decodes.size, seconds)
                self.speculator.commit(verdict.slots, verdict.committed, step, now)
            elif verdict.requests:
                self.stats.rounds["plain"] = self.stats.rounds.get("plain", 0) + 1
        record.ended, record.seconds = now, seconds
        self.rounds.append(record)

    @property
    def has_outputs(self) -> bool:
        return bool(self.scheduler.outputs)

    def report(self) -> Report:
        stats, scheduler = self.stats, self.scheduler
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.kv_usage = 1 - self.pool.free / self.pool.size
        if self.speculator:
            stats.follow(self.speculator)
        if self.lender:
            stats.lent_sessions = self.lender.session_count
        outputs, scheduler.outputs = scheduler.outputs, []
        rounds = [self.rounds.popleft() for _ in range(len(self.rounds))]
        return Report(outputs, stats, rounds)

    def audit(self) -> None:
        """Raises if a KV page or a lane has leaked."""
        lent = [draft.sequence for draft in self.drafting.drafts.values()] if self.drafting else []
        self.pool.audit(lent + [request.sequence for request in self.scheduler.running.values()])

    def close(self) -> None:
        for link in self.links:
            link.close()
