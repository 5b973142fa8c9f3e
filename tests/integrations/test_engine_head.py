"""Another engine's head behind the adapter, on a simulated clock, with steps queued as in vLLM."""

import math
import random
from contextlib import ExitStack
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.rigs.common import first_difference
from spectre.integrations import adapter as adapter_module
from spectre.integrations.adapter import Adapter, Proposed
from spectre.integrations.head import ABSENT, HeadShape
from spectre.integrations.queued import without_weaker_branches
from spectre.integrations.vllm.branches import BranchTable
from spectre.settings import Settings
from spectre.speculation.arrays import MAX_DRAFTS, NO_BRANCH, Branches, Offer, Origin, Proposal
from spectre.speculation.policy.cost import UNMEASURED_SIZES, CostCurve
from spectre.speculation.policy.estimates import PROBE_JOBS, Stepping
from spectre.speculation.requests import Size
from spectre.speculation.speculator import Timing
from tests.support.models import byte_tokenizer

DEPTHS, RATE = (0, 1, 2, 3, 4, 5, 7), 0.75
PROMPT, WINDOW, VOCAB = 100, 20_000, 21_000


class Step(NamedTuple):
    proposed: Proposed
    slots: int
    head_depth: int  # after it


def step_seconds(tokens):
    """About an 8B model's on an H100: memory-bound at first, and then compute-bound."""
    return math.hypot(0.0066, 0.00003 * tokens)


def head_seconds(depth, batch, in_blocks):
    if in_blocks:
        return bool(depth) * step_seconds(batch * (1 + depth)) / 5
    return depth * step_seconds(batch) / 15


def fixed_rate(depth, batch, in_blocks):
    seconds = step_seconds(batch * (1 + depth)) + head_seconds(depth, batch, in_blocks)
    return batch * sum(RATE**n for n in range(1 + depth)) / seconds


def edited(rng):
    """A passage again and again, with a new token in one place of sixty."""
    text = np.resize(rng.sample(range(1, 1000), PROMPT), WINDOW)
    return np.where([rng.random() < 1 / 60 for _ in text], 1000 + np.arange(WINDOW), text).tolist()


class Engine:
    """Unless it `copies`, every answer counts up from its prompt, so nothing in it is repeated."""

    def __init__(self, batch, in_blocks, monkeypatch, *, copies=False, launch=0.002, **stepping):
        self.now, self.rng, self.in_blocks = 0.0, random.Random(batch), in_blocks
        monkeypatch.setattr(adapter_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(adapter_module, "BACKGROUND_SECONDS", 3600)
        depths = {depth: 512 // (1 + depth) for depth in (*DEPTHS[1:], 16, MAX_DRAFTS)}
        self.graphs, self.launch_seconds = CostCurve(depths=depths), launch
        self.adapter = Adapter(
            *(Settings("m"), byte_tokenizer(), Size(batch, WINDOW, VOCAB), self.graphs),
            Stepping(has_mailbox=True, queues_copies=True)._replace(**stepping),
            head=HeadShape(DEPTHS, in_blocks),
        )
        self.names, self.copies = list(range(batch)), copies
        self.answers = [edited(self.rng) if copies else range(WINDOW) for _ in self.names]
        self.texts = [list(answer[:PROMPT]) for answer in self.answers]
        for name, text in enumerate(self.texts):
            self.adapter.add(name, text, PROMPT, WINDOW)
        self.drafts, self.rate = np.full((batch, DEPTHS[-1]), ABSENT), RATE
        self.held_steps, self.accepted, self.head_slowdown = 0, 0, 1
        self.under_way = self.launch(Proposed.nothing())

    def launch(self, proposed):
        deepest = proposed.proposal.most.max(initial=0)
        slots = next((d for d in self.graphs.even_depths(len(self.names)) if d >= deepest), deepest)
        tokens = len(self.names) * (1 + slots)
        self.adapter.launched(
            proposed, self.names, dict.fromkeys(self.names, [0] * slots), tokens, 0
        )
        return Step(proposed, slots, self.adapter.order_head_drafts())

    def verified_by(self, step):
        if step.proposed.selection:
            return step.proposed.selection.drafts.lists() or [[]] * len(self.names)
        table, heads = BranchTable.of(step.proposed, VOCAB), self.drafts.tolist()
        return [table.follow(n, self.texts[n], heads[n], step.slots) for n in self.names]

    def finish(self, step):
        new, batch, depth = [], len(self.names), step.head_depth
        verified, self.drafts[:] = self.verified_by(step), ABSENT
        for name, (text, answer) in enumerate(zip(self.texts, self.answers, strict=True)):
            truth = answer[len(text) : len(text) + 1 + len(verified[name])]
            new.append(list(truth[: 1 + first_difference(verified[name], truth)]))
            text += new[-1]
            self.accepted += len(new[-1]) - 1
            ahead = answer[len(text) : len(text) + depth]
            self.drafts[name, :depth] = [each * (self.rng.random() < self.rate) for each in ahead]
        drafting = self.head_slowdown * head_seconds(depth, batch, self.in_blocks)
        timing = Timing(step_seconds(batch * (1 + step.slots)), drafting, self.launch_seconds)
        self.now += timing.verifying + drafting
        self.adapter.head_drafted(self.names, self.drafts, drafting)
        self.adapter.commit(self.names, new, timing)

    def run(self, rounds):
        """Returns the tokens a second."""
        began, before, self.held_steps = self.now, sum(map(len, self.texts)), 0
        for _ in range(rounds):
            step = self.under_way
            if not (queued := self.adapter.propose(self.names)):
                assert self.copies, "with nothing to copy, no step is held back"
                self.finish(step)
                self.now, self.held_steps = self.now + self.launch_seconds, self.held_steps + 1
            self.under_way = self.launch(queued or self.adapter.propose(self.names))
            self.adapter.do_chores()
            if queued:
                self.finish(step)
        return (sum(map(len, self.texts)) - before) / (self.now - began)


@pytest.fixture
def start(monkeypatch):
    with ExitStack() as stack:

        def start(*args, **named):
            made = Engine(*args, monkeypatch, **named)
            stack.callback(made.adapter.shutdown)
            return made

        yield start


def best_fixed_rate(batch, in_blocks):
    return max(fixed_rate(depth, batch, in_blocks) for depth in DEPTHS)


@pytest.mark.parametrize("load", [(32, False), (64, False), (64, True), (256, True)], ids=str)
def test_auto_comes_near_the_best_fixed_depth_for_each_batch(start, load):
    (engine := start(*load)).run(200)
    assert engine.run(400) > 0.98 * best_fixed_rate(*load)
    assert not engine.held_steps


@pytest.mark.parametrize("load", [(32, False), (64, True)], ids=str)
def test_with_times_from_start_up_it_does_so_as_soon_as_the_head_is_measured(start, load):
    engine = start(*load)
    # These leave out a tenth of each step, as the logits are left out.
    measured = {size: 0.9 * step_seconds(size) for size in UNMEASURED_SIZES if size <= 2048}
    engine.adapter.set_cost(CostCurve(measured, depths=engine.graphs.depths))
    engine.run(2 * PROBE_JOBS)
    assert engine.run(60) > 0.98 * best_fixed_rate(*load)


def test_a_head_whose_first_passes_are_slow_is_not_paused(start):
    (engine := start(1, False)).head_slowdown = 30
    engine.run(PROBE_JOBS + 2)
    engine.head_slowdown = 1
    assert engine.run(150) > 1.5 * fixed_rate(0, 1, False)


def test_a_head_that_stops_paying_is_skipped(start):
    (engine := start(8, False)).run(100)
    assert engine.under_way.head_depth > 2 and engine.adapter.stats.accepted_by[Origin.HEAD] > 1000
    engine.rate = 0
    engine.run(700)  # it may first spend some of the time that it has saved
    assert engine.run(300) > 0.98 * fixed_rate(0, 8, False)


def test_a_queued_step_goes_on_with_a_copy_and_the_host_knows_what_it_verified(start):
    (engine := start(4, True, copies=True, may_wait=False)).run(20)
    assert engine.run(100) > 2.5 * best_fixed_rate(4, True)
    assert not engine.held_steps
    engine.adapter.do_chores()
    stats = engine.adapter.stats
    assert stats.accepted_tokens == engine.accepted
    assert stats.accepted_by[Origin.LOOKUP] > stats.accepted_by[Origin.HEAD] > 0


@pytest.mark.parametrize(("launch", "holding_wins"), [(0.0002, True), (0.012, False)])
def test_copies_hold_steps_back_only_where_that_is_faster(start, launch, holding_wins):
    held, queued, free = (
        start(4, True, copies=True, launch=launch, **stepping).run(150)
        for stepping in ({"queues_copies": False}, {"may_wait": False}, {})
    )
    assert (held > 1.15 * queued) if holding_wins else (queued > 1.15 * held)
    assert free > 0.95 * max(held, queued)


def test_only_a_branch_that_is_likelier_than_the_heads_drafts_may_replace_them():
    chances = np.array([[[1, 1, 0.9, 0.9], [1, 1, 0.4, 0.9]]] * 2)
    branches = Branches(np.full((2, 2), 7), np.zeros((2, 2, 4)), chances)
    remote = Offer(np.array([0, 2]), np.full(2, Origin.DRAFTER), branches, 2, np.ones((2, 2)))
    head = Offer(np.array([0, 1]), np.full(2, Origin.HEAD), print, 2, np.array([[0.7, 0.5]] * 2))
    proposal = Proposal([remote, head], np.full(3, 2), np.full(3, 99), np.zeros(7))
    starts = without_weaker_branches(proposal).offers[0].branches.starts
    assert starts.tolist() == [[7, NO_BRANCH], [7, 7]]  # the last request has no head's drafts


def test_a_copy_may_replace_a_drafters_branch_only_if_it_is_likelier():
    def offer(origin, chances):
        found = Branches(np.full((2, 1), 7), np.zeros((2, 1, 3)), np.array(chances)[:, None])
        return Offer(np.arange(2), np.full(2, origin), found, 1, found.chances[:, 0, 2:])

    copies = offer(Origin.LOOKUP, [[1, 1, 0.9], [1, 1, 0.3]])
    offers = [copies, offer(Origin.DRAFTER, [[1, 1, 0.6]] * 2)]
    proposal = without_weaker_branches(Proposal(offers, np.ones(2), np.full(2, 99), np.zeros(3)))
    assert [each.branches.starts.ravel().tolist() for each in proposal.offers] == [
        [7, NO_BRANCH],
        [7, 7],
    ]
