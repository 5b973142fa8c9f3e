"""Targets and one drafter, as real engines on emulated devices and a simulated clock."""

import heapq
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from spectre.engine.commands import Report, Submit
from spectre.link.sockets import Socket
from spectre.planner.draft_model import EmulatedDraftModel
from spectre.planner.emulated import emulated_engine
from spectre.planner.load import Load
from spectre.planner.profile import Profile, StepTimes
from spectre.planner.steady import Figures, SteadyLoad, figures
from spectre.planner.trace import Trace
from spectre.protocol.messages import encode
from spectre.settings import Settings
from spectre.speculation.journal import PolicyChoices, Round
from spectre.speculation.policy.estimates import LENGTH_MEMORY

DRAFTER = "drafter"
WARM_ROUNDS, MIN_ROUNDS = 40, 80
MIN_TOKENS = 12_000  # of all targets: enough to see most of a trace
NATIVE_REQUESTS = 24
STAGGER_SECONDS = 0.007
DEADLINE_CHECK_SECONDS = 0.002  # while its device waits for a drafter, a real engine spins instead
# Nothing is learned past this, and a queue that only grows would fill memory.
MAX_NATIVE_BACKLOG = 2048


class Effort(NamedTuple):
    """Bounds the work of a simulation."""

    events: float = math.inf  # after so many, its least number of rounds is enough
    deadline: float = math.inf  # on time.monotonic. Past it, TimeoutError is raised


UNBOUNDED = Effort()


class Prediction(NamedTuple):
    target: Figures  # the mean over the targets
    native_rate: float  # tokens a second
    native_token: float  # seconds between them
    native_first: float  # and to the first
    lent: float  # the share of the drafter's time
    rounds: list[Round]  # of the first target
    choices: PolicyChoices  # of its policy, at the end
    token_seconds: float  # the mean TPOT of the targets' requests


class Node:
    """An engine, its own clock, and its end of the link."""

    sockets: Sequence[Socket] = ()

    def __init__(
        self,
        settings: Settings,
        times: StepTimes,
        trace: Trace,
        fleet: dict[str, "Node"],
        delay: float,
        start: float = 0.0,
        **options: Any,
    ) -> None:
        self.now, self.due = 0.0, start
        self.name, self._fleet, self._delay = settings.model, fleet, delay
        self.engine, self._device = emulated_engine(
            settings, times, trace, lambda: self.now, self._pass,
            connect=lambda speculator, lender: [self], **options,
        )  # fmt: skip
        self._inbox: list[tuple[float, int, str, bytes]] = []
        self._order = itertools.count()
        fleet[self.name] = self
        if self.engine.speculator and "draft_model" not in options:
            self.engine.speculator.drafters.connect(DRAFTER)

    def _pass(self, until: float) -> None:
        self.now = until

    def deliver(self, at: float, source: str, frame: bytes) -> None:
        heapq.heappush(self._inbox, (at, next(self._order), source, frame))
        self.wake(at)

    def wake(self, at: float) -> None:
        self.due = min(self.due, at)

    def receive(self, now: float) -> None:
        while self._inbox and self._inbox[0][0] <= now:
            _, _, source, frame = heapq.heappop(self._inbox)
            if self.engine.speculator:
                self.engine.speculator.drafters.receive(source, frame, now)
            elif self.engine.lender:
                self.engine.lender.receive(source.encode(), "", frame, now)

    def send(self, now: float) -> None:
        if speculator := self.engine.speculator:
            for connection in speculator.drafters.connections.values():
                for message in connection.outgoing():
                    self._fleet[DRAFTER].deliver(now + self._delay, self.name, encode(message))
        elif lender := self.engine.lender:
            for address, reply in lender.take_messages(now):
                self._fleet[address.decode()].deliver(now + self._delay, DRAFTER, encode(reply))

    def close(self) -> None:
        self._inbox.clear()

    def act(self, on_report: Callable[[Report], None] = lambda report: None) -> None:
        self.now, events = max(self.now, self.due), self._device.events
        sleep = self.engine.step()
        if self.engine.rounds:
            on_report(self.engine.report())
        least = DEADLINE_CHECK_SECONDS if self._device.awaits_branches else 1e-6
        wakes = [self.now + max(sleep, least) if sleep or not self._device.ends else math.inf]
        wakes += self._device.ends[:1] + [entry[0] for entry in self._inbox[:1]]
        # A real engine spins while its device works, so it stops waiting for a reply in good time.
        if (speculator := self.engine.speculator) and speculator.launch_by > self.now:
            wakes.append(speculator.launch_by)
        self.due = self.now if self._device.events != events else max(min(wakes), self.now)


class NativeLoad:
    """Poisson arrivals at the drafter."""

    def __init__(self, node: Node, trace: Trace, load: Load) -> None:
        self._node, self._trace, self._load = node, trace, load
        self._rng, self._ids = random.Random(0), itertools.count()
        self.due = 0.0 if load.native_rate else math.inf
        self._heard: dict[int, float] = {}
        self._unstarted: set[int] = set()
        self.restart_count()

    def restart_count(self) -> None:
        self.gaps, self.tokens, self._waits = 0.0, 0, list[float]()

    def act(self) -> None:
        if len(self._heard) < MAX_NATIVE_BACKLOG:
            key, load = next(self._ids), self._load
            prompt = self._trace.prompt(key, load.prompt)
            self._node.engine.handle(Submit(key, prompt, load.answer, ignore_eos=True))
            self._heard[key] = self.due
            self._node.wake(self.due)
            self._unstarted.add(key)
        self.due += self._rng.expovariate(self._load.native_rate)

    def take(self, report: Report) -> None:
        for output in report.outputs:
            gap, self._heard[output.id] = self._node.now - self._heard[output.id], self._node.now
            if output.id in self._unstarted:
                self._unstarted.remove(output.id)
                self._waits.append(gap)
            else:
                self.gaps, self.tokens = self.gaps + gap, self.tokens + len(output.tokens)
            if output.finish:
                del self._heard[output.id]

    @property
    def first_token(self) -> float:
        """A request that is still in the queue counts with its wait so far."""
        queued = [self._node.now - self._heard[key] for key in self._unstarted]
        return statistics.fmean(self._waits + queued or [0.0])


def _events(nodes: dict[Node, Callable[[Report], None]], native: NativeLoad) -> Iterator[float]:
    """Runs whichever is due next. Each node comes with what takes its reports."""
    while True:
        node = min(nodes, key=lambda each: each.due)
        yield min(node.due, native.due)
        if native.due < node.due:
            native.act()
        else:
            node.act(nodes[node])


def _token_seconds(loads: Sequence[SteadyLoad]) -> float:
    """Each request of a round has waited since the round before, whatever filled that time."""
    pairs = [pair for each in loads for pair in itertools.pairwise(each.rounds)]
    waited = sum((later.ended - earlier.ended) * later.batch for earlier, later in pairs)
    return waited / sum(later.committed for _, later in pairs)


def simulate(
    profile: Profile,
    load: Load,
    targets: int,
    effort: Effort = UNBOUNDED,
    *,
    private: bool = False,
    keep: str = "auto",
    **options: Any,
) -> Prediction:
    """With the policy `off`, the drafter serves only its own users. If it is `private`, each target
    runs the draft model on its own device instead. `keep` is their `--draft-context-keep`.

    `options` go to each target's `emulated_engine`.
    """
    trace, fleet, delay = profile.trace(), dict[str, Node](), load.round_trip / 2
    base = Settings(
        DRAFTER,
        enable_prefix_caching=False,
        max_model_len=load.prompt + load.answer + 64,
        lookup=False,  # a trace repeats itself, as real answers would not
    )
    drafter = Node(replace(base, lend="simulated"), profile.drafter, trace, fleet, delay)
    native, loads = NativeLoad(drafter, trace, load), []
    nodes: dict[Node, Callable[[Report], None]] = {drafter: native.take}
    base = replace(base, drafter=(DRAFTER,), policy=load.policy, num_speculative_tokens=load.depth)
    base = replace(base, draft_context_keep=keep)
    if private:
        options["draft_model"] = partial(EmulatedDraftModel, profile.drafter)
    for index in range(targets):
        own = replace(base, model=f"target {index}", max_num_seqs=load.concurrency)
        # Each starts a little later than the last, or they would march in step.
        node = Node(own, profile.target, trace, fleet, delay, STAGGER_SECONDS * index, **options)
        if speculator := node.engine.speculator:
            # The first answers are cut short, and a server that had been running would know better.
            for _ in range(LENGTH_MEMORY):
                speculator.estimates.answer_tokens.add(load.answer)
        steady = SteadyLoad(
            node.engine, trace, load.concurrency, load.prompt, load.answer, index << 16
        )
        nodes[node] = steady.take
        loads.append(steady)

    events = _events(nodes, native)

    def run(
        enough: Callable[[SteadyLoad], bool], until: float = 0, most: float = math.inf
    ) -> float:
        for count, now in enumerate(events):
            if time.monotonic() > effort.deadline:
                raise TimeoutError
            if count >= most or (now >= until and all(map(enough, loads))):
                break
        return now

    run(lambda each: each.started)
    warm = len(loads[0].rounds) + WARM_ROUNDS
    began = run(lambda each: len(each.rounds) >= warm)
    lent, least = drafter.engine.stats.lent_seconds, MIN_TOKENS // targets
    native.restart_count()
    for each in loads:
        each.restart_count()
    until = began + min(NATIVE_REQUESTS / load.native_rate, 30) if load.native_rate else 0
    run(lambda each: each.committed >= least, until, effort.events)
    ended = run(lambda each: len(each.rounds) > MIN_ROUNDS)
    mean = Figures(
        *map(statistics.fmean, zip(*(figures(each.rounds) for each in loads), strict=True))
    )
    lent = (drafter.engine.stats.lent_seconds - lent) / (ended - began)
    # Whether it keeps up is all that a short run can tell: its arrivals are a matter of luck.
    served, offered = native.tokens / (ended - began), load.native_rate * load.answer
    rate = served if native.first_token > (ended - began) / 10 else offered
    token = native.gaps / max(native.tokens, 1)
    rounds, choices = loads[0].rounds, fleet["target 0"].engine.stats.choices
    natives = min(rate, offered), token, native.first_token
    return Prediction(mean, *natives, lent, rounds, choices, _token_seconds(loads))
