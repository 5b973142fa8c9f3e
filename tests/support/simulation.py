"""The real core of both roles on a simulated clock, with arithmetic in place of models."""

import math
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from benchmarks.rigs.common import first_difference
from spectre.protocol import messages as wire
from spectre.settings import Settings
from spectre.speculation.arrays import MAX_DRAFTS, Awaited, Proposal, TokenRows
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.requests import Hints, Size
from spectre.speculation.selection import select
from spectre.speculation.speculator import Speculator, Timing
from tests.support.network import Clock, Network, TargetEnd

VOCAB = 1000
HELLO = wire.Hello(wire.PROTOCOL_VERSION, "target", "same")
POLL, DEADLINE_CHECK = 0.05, 0.002
# How each kind of engine steps.
GPU, CPU = Stepping(has_mailbox=True), Stepping(overlaps=False, shares_cores=True)
PLUGIN, LOCKSTEP = Stepping(selects=False), Stepping(selects=False, may_wait=False)


def true_next(tokens, index):
    """Depends on the last token and on its place in the answer, so a slip in either shows."""
    return (tokens[-1] * 31 + index * 7 + 5) % VOCAB


def true_answer(prompt, count):
    tokens = list(prompt)
    for index in range(count):
        tokens.append(true_next(tokens, index))
    return tokens[len(prompt) :]


@dataclass
class Request:
    prompt: list
    count: int
    answer: list = field(default_factory=list)


@dataclass
class _Round:
    requests: dict  # by row
    proposal: Proposal
    tokens: int
    awaited: Awaited | None
    drafts: list | None = None  # once it has started
    seconds: float = 0.0
    end: float = math.inf


class Target:
    """Queues a round behind the last, if its `stepping` overlaps and the speculator lets it."""

    def __init__(
        self, world, name, drafters, verify=lambda tokens: 0.02, batch=4, stepping=GPU,
        measured=True, launch=0.0, most=None, window=1 << 14, on_device=None, **changes,
    ):  # fmt: skip
        """With `measured` false it starts as a plugin does, knowing nothing of its steps."""
        self.world, self.name, self.verify, self.batch = world, name, verify, batch
        self.slowness, self._stepping, self._launch = 1, stepping, launch
        # Answers repeat after 1,000 tokens, so lookups would hide how a drafter is doing.
        settings = Settings("target", drafter=tuple(drafters), **{"lookup": False} | changes)
        cost = CostCurve(
            {1 << power: verify(1 << power) for power in range(13)} if measured else {},
            depths=None if stepping.selects else dict.fromkeys((1, 2, 3, 5, 7), 64),
        )
        size = Size(most or batch, window, VOCAB)
        self.speculator = Speculator(settings, HELLO, size, cost, stepping, on_device)
        self.link = TargetEnd(world.network, name, self.speculator, drafters)
        self.queue, self.running, self.done = [], {}, []
        self.due, self.under_way = world.clock.now, deque()
        self.committed = self.accepted = self.queued_steps = self.delivered_steps = 0
        self.longest_wait, self._free_since = 0.0, None

    def act(self, now):
        self.link.receive(now)
        if self.under_way and self.under_way[0].end <= now:
            self._commit(self.under_way.popleft(), now)
        if self.under_way:
            self._deliver(self.under_way[-1], now)
            if (step := self.under_way[0]).drafts is None and not step.awaited:
                self.longest_wait = max(self.longest_wait, now - self._free_since)
                self._start(step, now)
        self.speculator.tick(now)
        self.due = now + POLL
        while self._may_launch() and self._try_to_launch(now):
            self.speculator.tick(now)
        if self.under_way:
            end = now + DEADLINE_CHECK if self.under_way[0].awaited else self.under_way[0].end
            self.due = min(self.due, end) if self._stepping.overlaps else end
        self.link.send(now)

    def _deliver(self, step, now):
        if step.awaited and (branches := step.awaited.take(now)):
            step.proposal, step.awaited = step.proposal.completed_by(branches), None
            self.delivered_steps += 1

    def _may_launch(self):
        all_started = all(step.drafts is not None for step in self.under_way)
        return all_started and len(self.under_way) <= self._stepping.overlaps

    def _try_to_launch(self, now):
        speculator = self.speculator
        while self.queue and len(self.running) < self.batch:
            request = self.queue.pop(0)
            tokens, prompt = request.prompt + request.answer, len(request.prompt)
            row = next(row for row in range(self.batch) if row not in self.running)
            speculator.add(row, tokens, prompt, prompt + request.count, Hints())
            self.running[row] = request
        if not self.running:
            self._free_since = None
            return False
        rows = np.array(list(self.running), np.int64)
        proposal = speculator.propose(rows, np.full(len(rows), MAX_DRAFTS), now)
        if isinstance(proposal, float):
            self.due = min(self.due, proposal)
            return False
        speculator.launched(rows, tokens := len(rows) + proposal.drafts, 0)
        self.under_way.append(_Round(dict(self.running), proposal, tokens, proposal.awaited))
        if len(self.under_way) == 1:
            self.longest_wait = max(self.longest_wait, now - (self._free_since or now))
            self._start(self.under_way[0], now + self._launch)
        else:
            self.queued_steps += 1
        return True

    def _start(self, step, now):
        requests, rows = self.speculator.requests, np.array(list(step.requests), np.int64)
        proposal = step.proposal.drafted(lengths := requests.length[rows])
        selection = select(proposal, requests.tokens, rows, lengths, VOCAB)
        self.speculator.started(selection, self.world.clock.now)
        step.drafts, step.seconds = (
            selection.drafts.lists(),
            self.slowness * self.verify(step.tokens),
        )
        step.end = now + step.seconds

    def _commit(self, step, now):
        verdicts, self._free_since = {}, now
        for (row, request), own in zip(step.requests.items(), step.drafts, strict=True):
            if request:
                assert all(0 <= token < VOCAB for token in own)
                # As an engine does, it samples after each draft, right or wrong.
                before = (request.answer or request.prompt)[-1:] + own
                samples = [true_next([t], len(request.answer) + i) for i, t in enumerate(before)]
                verdicts[row] = samples[: first_difference(own, samples) + 1]
                request.answer += verdicts[row]
                self.committed += len(verdicts[row])
                self.accepted += len(verdicts[row]) - 1
        rows, timing = np.array(list(verdicts), np.int64), Timing(step.seconds, 0, self._launch)
        self.speculator.commit(rows, TokenRows.of(list(verdicts.values())), timing, now)
        for row in verdicts:
            if len(self.running[row].answer) >= self.running[row].count:
                self.done.append(self.stop(row, finished=True))

    def stop(self, row, finished=False):
        self.speculator.remove(row, len(self.running[row].answer) if finished else None)
        for step in self.under_way:
            if row in step.requests:
                step.requests[row] = None
        return self.running.pop(row)

    @property
    def deaf(self):
        return bool(self.under_way) and not self._stepping.overlaps

    @property
    def sessions(self):
        return {name: each.sessions for name, each in self.speculator.drafters.connections.items()}

    @property
    def choices(self):
        return self.speculator.planning.plan.choices


class World:
    def __init__(self, seed=0, weather=None):
        self.clock, self.rng = Clock(), random.Random(seed)
        self.network = Network(self.clock, self.rng, weather)
        self.actors = []

    def add(self, kind, *args, **options):
        self.actors.append(kind(self, *args, **options))
        return self.actors[-1]

    def load(self, target, requests, count=40, prompt=12):
        for _ in range(requests):
            tokens = [self.rng.randrange(VOCAB) for _ in range(prompt)]
            target.queue.append(Request(tokens, count))

    def _wakes_at(self, actor):
        if actor.deaf:
            return actor.due
        return min(actor.due, self.network.next_arrival(actor.name))

    def run(self, seconds):
        end = self.clock.now + seconds
        while (at := self._wakes_at(actor := min(self.actors, key=self._wakes_at))) <= end:
            self.clock.now = max(self.clock.now, at)
            actor.act(self.clock.now)
        self.clock.now = end

    def speed(self, target, seconds):
        before = target.committed
        self.run(seconds)
        return (target.committed - before) / seconds
