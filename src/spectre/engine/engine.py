"""The engine's loop body: take messages, launch a step, collect one. It never blocks.

On a GPU the next step is queued while one runs, and the host reads each verdict one step late.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from spectre.engine.commands import Abort, ChangeDrafters, Command, Report, SetPolicy, Stats, Submit
from spectre.engine.device.interface import Device, Ticket
from spectre.engine.device.states import RING_OVERHEAD
from spectre.engine.lending.drafting import Drafting
from spectre.engine.schedule.intake import Intake
from spectre.engine.schedule.mixer import Mix, Mixer
from spectre.engine.schedule.pages import PagePool
from spectre.engine.schedule.scheduler import Scheduler, Work
from spectre.engine.step import Decodes, Step, describe_step
from spectre.kernels.layout import TAIL
from spectre.link.address import parse
from spectre.link.sockets import Link
from spectre.link.target import TargetLink
from spectre.models.checkpoint import Checkpoint
from spectre.settings import Settings
from spectre.speculation import journal
from spectre.speculation.arrays import Awaited
from spectre.speculation.drafter.lender import Lender
from spectre.speculation.drafter.turns import Turn
from spectre.speculation.speculator import Speculator, Timing

# The longest sleep, in seconds, when idle and when a grammar is being compiled.
IDLE_SECONDS, COMPILING_SECONDS = 0.05, 0.002
UNREPORTED_ROUNDS = 256
# While sessions are open, a prefill is cut to this, which takes about two decode steps.
LENDING_CHUNK = {"cuda": 256, "cpu": 64}


class PrivateDrafter(Link, Protocol):
    """A drafter that shares the engine's thread, and so needs turns of its own."""

    def work(self) -> bool:
        """Returns whether it has more to do."""


@dataclass(slots=True)
class Flight:
    """A step under way."""

    step: Step
    ticket: Ticket
    mix: Mix
    work: Work | None  # of the server's own requests
    record: journal.Round
    launch_seconds: float
    awaited: Awaited | None  # the branches that it has yet to be given
    started: bool = False  # whether the host has seen its selection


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
        capacity = runner.capacity
        chunk = min(LENDING_CHUNK["cuda" if runner.overlaps else "cpu"], capacity.step_tokens)
        unsettled = capacity.recent - RING_OVERHEAD if capacity.recent else capacity.window + TAIL
        self.drafting = Drafting(lender, pool, runner, chunk, unsettled) if lender else None
        evict = self.drafting.evict if self.drafting else lambda: False
        self.scheduler = Scheduler(
            pool, settings.max_num_seqs, runner, checkpoint.eos, self.stats, speculator, evict
        )
        self._mixer = Mixer(
            self.scheduler,
            self.drafting,
            capacity,
            settings.fairness_interval,
            chains=runner.overlaps,
        )
        self._intake = Intake(checkpoint, self.scheduler, capacity.window)
        self._flights: deque[Flight] = deque()
        self._has_chores = False  # that a launch or a verdict has left
        self.rounds: deque[journal.Round] = deque(maxlen=UNREPORTED_ROUNDS)

    def handle(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._intake.submit(command)
        elif isinstance(command, Abort):
            self._intake.abort(command)
        elif isinstance(command, SetPolicy):
            if self.speculator:
                self.speculator.set_policy(command.policy, command.depth)
        elif isinstance(command, ChangeDrafters):
            for link in self.links:
                if isinstance(link, TargetLink):
                    link.resolver.change(map(parse, command.add), map(parse, command.remove))
        elif self.lender:
            self.lender.set_terms(command.terms)

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (self._flights or scheduler.running or scheduler.waiting or self._intake.busy)

    def step(self) -> float:
        """Does what can be done now, and returns how long it may sleep if no message comes."""
        self.receive()
        self._deliver()
        wake_at = self._launch()
        self._start()
        if collected := self._collect():
            if self.runner.overlaps and not self._flights:
                wake_at = self._launch()
            elif self._borrows and not self._flights:
                # A CPU's launch would hold back the report, so only the repairs are set going.
                self.receive()
                self._decodes(self._clock())
            self._start()
        self._send()
        busy = self.private is not None and self.private.work()
        # A drafter is idle until it hears of the next selection, which is moments away.
        if not (self._borrows and self._flights and not self._flights[0].started):
            self._do_chores()
        elif self._flights[0].awaited:  # the wait may be long, and no token should share it
            self.scheduler.settle()
        if busy or collected or self._flights or wake_at is None:
            return 0.0
        longest = COMPILING_SECONDS if self._intake.busy else IDLE_SECONDS
        return min(max(wake_at - self._clock(), 0.0), longest)

    @property
    def _borrows(self) -> bool:
        return bool(self.speculator and self.speculator.drafters.sessions.count)

    def _do_chores(self) -> None:
        """The device has its next step by now, or waits for drafts, so all this costs nothing."""
        if self._has_chores:
            self._has_chores = False
            self.scheduler.prepare_next_step()
            if self.drafting:
                self.drafting.prepare()
        if self.speculator:
            self.speculator.tick(self._clock())
            self._send()

    def receive(self) -> None:
        """Takes in what the links have brought."""
        now = self._clock()
        for link in self.links:
            link.receive(now)
        if self._intake.busy:
            self.scheduler.outputs += self._intake.take_compiled()
        if self.lender and self.drafting:
            if self.scheduler.running:
                self.lender.serving_users(now)
            self.lender.tick(now)
            self.drafting.take_asks()

    def _send(self) -> None:
        for link in self.links:
            link.send(self._clock())

    def _decodes(self, now: float) -> Decodes | float:
        """The server's own requests with their candidates, or a time to wait for those until."""
        decodes, room = self.scheduler.ready()
        if self.speculator is None or not len(decodes.lanes):
            return decodes
        # Grammars, penalties and logprobs follow a request's drafts in order, so they need a chain.
        lanes, prefill = decodes.lanes, self.scheduler.prefill_tokens
        trees = not self.scheduler.lanes.constrained[lanes].any()
        proposal = self.speculator.propose(lanes, room, now, prefill, trees=trees)
        return proposal if isinstance(proposal, float) else decodes._replace(proposal=proposal)

    def _launch(self) -> float | None:
        """Launches a step if one is due. Otherwise returns when to try again."""
        now, flights = self._clock(), self._flights
        later = now + IDLE_SECONDS
        if flights and (len(flights) > 1 or not (self.runner.overlaps and flights[0].started)):
            return later
        decodes = self._decodes(now)
        if isinstance(decodes, float):
            mix, later = self._mixer.mix(now, len(flights), None), decodes
        else:
            mix = self._mixer.mix(now, len(flights), decodes)
        if not (mix.has_native or mix.lent):
            return min(later, self._mixer.turns.hold_until) if mix.turn is Turn.HOLD else later
        decodes, work, record = mix.decodes, None, journal.Round()
        if mix.has_native:
            work = self.scheduler.work(decodes, mix.chunks)
        if work and self.speculator:
            others = sum(chunk.row.size for chunk in mix.chunks) + mix.lent.size
            record = self.speculator.launched(work.lanes, decodes.size + others, others)
        rows = [chunk.row for chunk in mix.chunks] + mix.lent.rows
        step = Step(decodes, rows, mix.lent.spans, mix.lent.repeats, bool(work and work.hooked))
        ticket = self.runner.launch(step)
        seconds = (self._clock() - now) * self.runner.overlaps
        flights.append(Flight(step, ticket, mix, work, record, seconds, decodes.proposal.awaited))
        self._has_chores = True
        return None

    def _deliver(self) -> None:
        """Puts the branches that the last step is waiting for in its mailbox, once they are due."""
        flight = self._flights[-1] if self._flights else None
        if flight and flight.awaited and (branches := flight.awaited.take(self._clock())):
            flight.awaited = None
            self.runner.deliver(flight.ticket, branches)

    def _start(self) -> None:
        """Once the oldest step's drafts are known, the drafters and its hooks can follow them."""
        if not self._flights or (flight := self._flights[0]).started:
            return
        work, ticket = flight.work, flight.ticket
        if work:
            if (selection := ticket.selection()) is None:
                return
            selection = self.scheduler.start(work, selection)
            if self.speculator:
                self.speculator.started(selection, self._clock())
                if not self.runner.overlaps:  # the forward pass will take this thread
                    self.speculator.tick(self._clock())
                self._send()
        flight.started, flight.awaited = True, None
        self.runner.resume(
            ticket, self.scheduler.hooks(work, ticket.decode_tokens) if work else None
        )
        describe_step(flight.step, flight.record, ticket.decode_tokens)

    def _collect(self) -> bool:
        if not (self._flights and self._flights[0].started and self._flights[0].ticket.done()):
            return False
        flight = self._flights.popleft()
        mix, record, result = flight.mix, flight.record, self.runner.collect(flight.ticket)
        record.ended, record.seconds = self._clock(), result.seconds
        if self.drafting:
            token_seconds = result.seconds / record.tokens
            self.drafting.commit(mix.lent, result.sampled, token_seconds / record.steps)
            self.stats.lent_seconds += token_seconds * mix.lent.size
            if mix.turn is Turn.NATIVE:
                self._mixer.turns.timed(result.seconds, prefill=bool(mix.lent or mix.chunks))
        if flight.work:
            timing = Timing(result.seconds, result.proposing, flight.launch_seconds)
            self.scheduler.commit(flight.work, result, timing, record)
        self.rounds.append(record)
        self._has_chores = True
        return True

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
            stats.follow_lender(self.lender)
        outputs, scheduler.outputs = scheduler.outputs, []
        # A round's record is whole only once the chores after it have been done.
        rounds = [self.rounds.popleft() for _ in range(len(self.rounds) * (not self._has_chores))]
        return Report(outputs, stats, rounds)

    def audit(self) -> None:
        """Raises if a KV page or a lane has leaked."""
        lent = list(self.drafting.sequences()) if self.drafting else []
        self.pool.audit(lent + [request.sequence for request in self.scheduler.running.values()])

    def close(self) -> None:
        for link in self.links:
            link.close()
