"""Real engines in one process, joined by the network in memory."""

import copy
import dataclasses
import itertools
import random
import time

import numpy as np
import torch

from spectre.engine.build import assemble, warm_up_both
from spectre.engine.commands import Submit
from spectre.engine.device.loading import beside, load_runners
from spectre.engine.device.passes import Passes
from spectre.engine.device.runner import Runner
from spectre.kernels.layout import LENGTH
from spectre.protocol import messages as wire
from spectre.protocol.packing import ABSENT, TOP_SCORE, pack_reply, unpack_ask, unpack_reply
from spectre.settings import Settings
from spectre.speculation.drafter.lender import EXPIRY
from tests.support.network import Clock, DrafterEnd, Network, TargetEnd

TICK = 0.001
# Requests have stalled after so many ticks. But ticks go on while a GPU works, and other tests'
# processes take turns on it, so there the time must have passed too.
MOST_TICKS, GPU_PATIENCE_SECONDS = 20_000, 600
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
        seconds = self._seconds * ticket.step.repeats
        return self._runner.collect(ticket)._replace(seconds=seconds, proposing=seconds / 2)


class LaggingRunner:
    """Behaves as a GPU's runner does: a step is still under way when `launch` returns.

    As on a stream, all its work is done in the order of the calls, and seen only later.
    """

    overlaps = has_mailbox = True
    stalled = False  # no step ends while it is
    queued_drafts = 0  # steps that were launched with candidates before the last verdict
    late_samples = 0  # steps whose sampling waited for the verdict before them
    deliveries = 0

    def __init__(self, runner, rng):
        self._runner, self._rng, self._under_way = runner, rng, 0
        self._behind_the_mailbox = None  # the pages that are added while a step waits there

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, step):
        self.queued_drafts += bool(self._under_way and step.decodes.proposal.offers)
        self.late_samples += bool(self._under_way and step.hooked)
        self._under_way += 1
        lagging = _LaggingTicket(self, self._rng, step)
        if step.decodes.proposal.awaited:
            rows = [row._replace(sequence=_as_it_is_now(row.sequence)) for row in step.rows]
            lagging.step, self._behind_the_mailbox = step._replace(rows=rows), []
        else:
            self._run(lagging, step)
        return lagging

    def _run(self, lagging, step):
        lagging.ticket = self._runner.launch(step)
        if not step.hooked:
            self._runner.resume(lagging.ticket, None)

    def add_pages(self, sequences):
        if self._behind_the_mailbox is None:
            self._runner.add_pages(sequences)
        else:
            self._behind_the_mailbox += (_as_it_is_now(s) for s in sequences if s.uploaded)

    def deliver(self, lagging, branches):
        step, self.deliveries = lagging.step, self.deliveries + 1
        decodes = step.decodes._replace(proposal=step.decodes.proposal.completed_by(branches))
        self._run(lagging, step._replace(decodes=decodes))
        for sequence in self._behind_the_mailbox:
            self._runner.add_pages([sequence])
        self._behind_the_mailbox = None

    def resume(self, lagging, hooks):
        self._runner.resume(lagging.ticket, hooks)

    def collect(self, lagging):
        self._under_way -= 1
        return self._runner.collect(lagging.ticket)._replace(seconds=TICK, proposing=TICK / 2)


def _as_it_is_now(sequence):
    """A GPU's runner reads a sequence in the call, though the work on it comes later."""
    frozen, sequence.uploaded = copy.deepcopy(sequence), sequence.page_counts
    return frozen


class _LaggingTicket:
    def __init__(self, runner, rng, step):
        self._runner, self._rng, self.step, self.ticket = runner, rng, step, None

    @property
    def decode_tokens(self):
        return self.ticket.decode_tokens

    def selection(self):
        return self.ticket.selection() if self.ticket and self._rng.random() < 0.8 else None

    def done(self):
        return not self._runner.stalled and self._rng.random() < 0.5


class Rig:
    def __init__(self, seed=0, weather=None, lagging=False, base=BASE):
        self.clock, self.rng = Clock(), random.Random(seed)
        self.network = Network(self.clock, self.rng, weather)
        self.engines, self.outputs = {}, {}
        self._ids, self._lagging, self._base = itertools.count(), lagging, base

    def add(self, name, checkpoint, pages=None, draft=None, trust=None, runner=None, **changes):
        """`pages` is the pool's size for each cache group, and `runner` reuses loaded weights."""
        settings = dataclasses.replace(self._base, **changes)
        if draft:
            settings = dataclasses.replace(settings, draft_model=draft.name)
        runner, private = (runner, None) if runner else load_runners(settings, checkpoint, draft)
        if pages:
            window = min(runner.capacity.window, pages * 16)
            pages = 1 + pages * runner.capacity.groups
            runner = Runner(runner.model, runner.capacity._replace(pages=pages, window=window))
            if isinstance(private, Passes):
                states = private.memory.states
                private = beside(runner, private.model, states.recent if states else 0)
        if settings.device != "cpu":
            warm_up_both(runner, private, graphs=not settings.enforce_eager)
        if self._lagging:
            runner = LaggingRunner(runner, self.rng)
        else:
            runner = SteadyRunner(runner, TICK / DRAFTER_STEPS if settings.lend else TICK)
        if isinstance(private, Runner):
            private = SteadyRunner(private, TICK / DRAFTER_STEPS)
        pair = (draft, private) if draft else None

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

    def finish(self):
        deadline = time.monotonic() + GPU_PATIENCE_SECONDS * torch.cuda.is_available()
        for ticks in itertools.count():
            self.step()
            if all(engine.idle for engine in self.engines.values()):
                return
            assert ticks < MOST_TICKS or time.monotonic() < deadline, "requests stalled"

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


def tokens_and_scores(rig, asked, count):
    """For each prompt and its options, all asked at once."""
    requests = [rig.submit(prompt, count, **options) for prompt, options in asked]
    rig.finish()
    return [
        (rig.tokens(each), [score for output in rig.outputs[each] for score in output.scores or ()])
        for each in requests
    ]


@dataclasses.dataclass
class Branch:
    start: int  # the position of its first token
    drafts: list


def rewrite_drafts(rig, change):
    """`change` gives the tokens that each branch is to have instead."""
    lengths = {}

    def tamper(source, message):
        if isinstance(message, wire.Ask):
            asked = unpack_ask(message)
            lengths.update(zip(asked.sessions, asked.starts + asked.committed, strict=True))
        if not (isinstance(message, wire.Reply) and message.length):
            return message
        drafted = unpack_reply(message)
        tokens = np.full((*drafted.passed.shape, 1 + wire.MAX_DEPTH), ABSENT)
        for row, index in np.ndindex(drafted.passed.shape):
            start = lengths[drafted.sessions[row]] + drafted.passed[row, index]
            new = change(Branch(start, drafted.tokens[row, index].tolist()))
            tokens[row, index, : len(new)] = new
        drafted = drafted._replace(tokens=tokens, scores=np.full(tokens.shape, TOP_SCORE // 2))
        return pack_reply(message.id, drafted, message.seconds)

    rig.network.tamper = tamper


def drafts_by_length(engine):
    """Is filled with the drafts that a lone request verifies, by its length at the time."""
    found, speculator, started = {}, engine.speculator, engine.speculator.started

    def noted(selection, now):
        started(selection, now)
        if selection.drafts.counts.any():
            [found[int(speculator._under_way[0].lengths[0])]] = selection.drafts.lists()

    speculator.started = noted
    return found


def follow_plan(engine, plan):
    """Whatever its drafts cost, it takes them all."""
    engine.speculator.planning.set_policy(lambda *_: plan, Settings("target"))


def next_drafts(engine, *, beams):
    """A lone request's length, and its head's candidates for it as [pass, path, candidate]."""
    runner, lanes = engine.runner, np.array(list(engine.scheduler.lanes.requests))
    with runner.on_stream():
        length = int(runner.memory.tables.all[lanes[0], LENGTH])
        drafted = runner.head_passes.draft(lanes, 0 * lanes + length, 3, beams=beams)
        return length, drafted.samples[0, ..., 1:5].tolist()
