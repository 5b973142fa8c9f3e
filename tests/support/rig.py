"""Real engines in one process, joined by the network in memory."""

import dataclasses
import itertools
import random

from spectre.engine.build import assemble
from spectre.engine.commands import Submit
from spectre.engine.device.interface import Unsampled
from spectre.engine.device.loading import load_runners
from spectre.engine.device.runner import Runner
from spectre.engine.device.warmup import warm_up
from spectre.settings import Settings
from spectre.speculation.drafter.lender import EXPIRY
from tests.support.network import Clock, DrafterEnd, Network, TargetEnd, spelled_out

TICK = 0.001
DRAFTER_STEPS = 6  # in a tick, where a target takes one
# Tiny models soon repeat themselves, so lookups would take the place of the drafter under test.
BASE = Settings(
    "tiny", device="cpu", dtype="float32", max_num_seqs=8, lend_max_sessions=16, lookup=False
)


class SteadyRunner:
    """Reports a fixed time for each step, or a policy's choices would follow the machine's load."""

    def __init__(self, runner, seconds):
        self._runner, self._seconds = runner, seconds

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def collect(self, ticket):
        return self._runner.collect(ticket)[0], self._seconds * len(ticket.results)


class LaggingRunner:
    """Behaves as a GPU's runner does: a step is still under way when `launch` returns."""

    overlaps = True
    stalled = False  # no step ends while it is
    late_samples = 0  # steps whose sampling waited for the verdict before them

    def __init__(self, runner, rng):
        self._runner, self._rng = runner, rng
        self.capacity, self.vocab_size = runner.capacity, runner.vocab_size

    def launch(self, *step):
        return self._lagging(self._runner.launch(*step))

    def _lagging(self, ticket):
        if isinstance(ticket, Unsampled):
            self.late_samples += 1
            return Unsampled(lambda: self._lagging(ticket.sample()))
        return _LaggingTicket(ticket, lambda: not self.stalled and self._rng.random() < 0.4)

    def rehearse(self, decodes):
        self._runner.rehearse(decodes)

    def collect(self, lagging):
        return self._runner.collect(lagging.ticket)[0], TICK


@dataclasses.dataclass
class _LaggingTicket:
    ticket: object
    done: object


class Rig:
    def __init__(self, seed=0, weather=None, lagging=False, base=BASE):
        self.clock, self.rng = Clock(), random.Random(seed)
        self.network = Network(self.clock, self.rng, weather)
        self.engines, self.outputs = {}, {}
        self._ids, self._lagging, self._base = itertools.count(), lagging, base

    def add(self, name, checkpoint, pages=None, draft=None, trust=None, runner=None, **changes):
        """`pages` sets the size of the KV pool, and `runner` reuses loaded weights."""
        settings = dataclasses.replace(self._base, **changes)
        if draft:
            settings = dataclasses.replace(settings, draft_model=draft.name)
        runner, private = (runner, None) if runner else load_runners(settings, checkpoint, draft)
        if pages:
            window = min(runner.capacity.window, pages * 16)
            runner = Runner(runner.model, runner.capacity._replace(pages=pages + 1, window=window))
        if settings.device != "cpu":
            for each in filter(None, (runner, private)):
                warm_up(each, graphs=not settings.enforce_eager)
        if self._lagging:
            runner = LaggingRunner(runner, self.rng)
        else:
            runner = SteadyRunner(runner, TICK / DRAFTER_STEPS if settings.lend else TICK)
        pair = (draft, SteadyRunner(private, TICK / DRAFTER_STEPS)) if draft else None

        def connect(speculator, lender):
            links = [DrafterEnd(self.network, name, lender, trust)] if lender else []
            if speculator and settings.drafter:
                links.append(TargetEnd(self.network, name, speculator, settings.drafter))
            return links

        engine = assemble(
            settings, checkpoint, runner, None, pair, connect=connect, clock=self.clock
        )
        self.engines[name] = engine
        return engine

    def pair(self, target, drafter, **changes):
        self.add("drafter", drafter, lend="memory")
        engine = self.add("target", target, drafter=("drafter",), **changes)
        self.step(5)
        return engine

    def step(self, count=1):
        for _ in range(count):
            self.clock.now += TICK
            for name, engine in self.engines.items():
                for _ in range(DRAFTER_STEPS if engine.lender else 1):
                    engine.step()
                for output in engine.report().outputs:
                    self.outputs[name, output.id].append(output)

    def submit(self, prompt, count, on="target", key=None, **options):
        key = next(self._ids) if key is None else key
        self.outputs[on, key] = []
        self.engines[on].handle(Submit(key, prompt, count, **{"ignore_eos": True} | options))
        return on, key

    def tokens(self, request):
        return [token for output in self.outputs[request] for token in output.tokens]

    def finish(self, limit=20_000):
        for _ in range(limit):
            self.step()
            if all(engine.idle for engine in self.engines.values()):
                return
        raise AssertionError("requests stalled")

    def answers(self, prompts, count, **options):
        requests = [self.submit(prompt, count, **options) for prompt in prompts]
        self.finish()
        return [self.tokens(request) for request in requests]

    def assert_nothing_leaked(self):
        for _ in range(2):
            self.step(100)
            self.clock.now += EXPIRY + 1
        self.step(20)
        for engine in self.engines.values():
            engine.audit()
            stats = engine.report().stats
            assert (stats.kv_usage, stats.lent_sessions, stats.borrowed_sessions) == (0, 0, 0)


def rewrite_drafts(rig, change):
    def tamper(source, message):
        message = spelled_out(message)
        for reply in getattr(message, "replies", ()):
            for branch in reply.branches:
                branch.drafts = change(branch)
        return message

    rig.network.tamper = tamper
