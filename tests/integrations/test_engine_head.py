"""Another engine's head behind the adapter, on a simulated clock, with steps queued as in vLLM."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from spectre.integrations import adapter as adapter_module
from spectre.integrations.adapter import Adapter, Proposed
from spectre.integrations.head import ABSENT, HeadShape, without_weaker_branches
from spectre.settings import Settings
from spectre.speculation.arrays import NO_BRANCH, Branches, Offer, Origin, Proposal
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.requests import Size
from spectre.speculation.speculator import Timing
from tests.support.models import byte_tokenizer

DEPTHS, RATE = (0, 1, 2, 3, 4, 5, 7), 0.75
WINDOW = 20_000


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


class Engine:
    """Every answer counts up from its prompt, so nothing in it can be copied."""

    def __init__(self, batch, in_blocks, monkeypatch):
        self.now, self.rng, self.in_blocks = 0.0, random.Random(batch), in_blocks
        monkeypatch.setattr(adapter_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(adapter_module, "BACKGROUND_SECONDS", 3600)
        self.graphs = CostCurve(depths={depth: 512 // (1 + depth) for depth in DEPTHS[1:]})
        self.adapter = Adapter(
            *(Settings("m"), byte_tokenizer(), Size(batch, WINDOW, WINDOW), self.graphs),
            Stepping(has_mailbox=True),
            head=HeadShape(DEPTHS, in_blocks),
        )
        self.names, self.lengths = list(range(batch)), np.full(batch, 10)
        for name in self.names:
            self.adapter.add(name, range(10), 10, WINDOW)
        self.drafts, self.rate = np.full((batch, DEPTHS[-1]), ABSENT), RATE
        self.under_way = self.launch(Proposed.nothing())

    def launch(self, proposed):
        deepest = proposed.proposal.most.max(initial=0)
        slots = next((d for d in self.graphs.even_depths(len(self.names)) if d >= deepest), deepest)
        tokens = len(self.names) * (1 + slots)
        self.adapter.launched(
            proposed, self.names, dict.fromkeys(self.names, [0] * slots), tokens, 0
        )
        return slots, self.adapter.order_head_drafts()

    def run(self, rounds):
        """Returns the tokens a second."""
        began, before, batch = self.now, self.lengths.sum(), len(self.names)
        for _ in range(rounds):
            queued = self.adapter.propose(self.names)
            assert queued, "no step is held back"
            (slots, depth), self.under_way = self.under_way, self.launch(queued)
            self.adapter.do_chores()
            truth = self.lengths[:, None] + np.arange(1 + slots)
            counts = 1 + (self.drafts[:, :slots] == truth[:, :-1]).cumprod(axis=1).sum(axis=1)
            new = [row[:count] for row, count in zip(truth.tolist(), counts, strict=True)]
            self.lengths += counts
            self.drafts[:] = ABSENT
            right = [[self.rng.random() < self.rate for _ in range(depth)] for _ in self.names]
            self.drafts[:, :depth] = (self.lengths[:, None] + np.arange(depth)) * np.array(right)
            drafting = head_seconds(depth, batch, self.in_blocks)
            timing = Timing(step_seconds(batch * (1 + slots)), drafting, 0.002)
            self.now += timing.verifying + drafting
            self.adapter.head_drafted(self.names, self.drafts, drafting)
            self.adapter.commit(self.names, new, timing)
        return (self.lengths.sum() - before) / (self.now - began)


@pytest.fixture
def engine(request, monkeypatch):
    made = Engine(*request.param, monkeypatch)
    yield made
    made.adapter.shutdown()


@pytest.mark.parametrize(
    "engine", [(32, False), (64, False), (64, True), (256, True)], indirect=True
)
def test_auto_comes_near_the_best_fixed_depth_for_each_batch(engine):
    batch = len(engine.names)
    engine.run(200)
    rates = [fixed_rate(depth, batch, engine.in_blocks) for depth in DEPTHS]
    assert engine.run(400) > 0.98 * max(rates)


@pytest.mark.parametrize("engine", [(8, False)], indirect=True)
def test_a_head_that_stops_paying_is_skipped(engine):
    engine.run(100)
    assert engine.under_way[1] > 2 and engine.adapter.stats.accepted_by[Origin.HEAD] > 1000
    engine.rate = 0
    engine.run(700)  # it may first spend some of the time that it has saved
    assert engine.run(300) > 0.98 * fixed_rate(0, 8, False)


def test_only_a_branch_that_is_likelier_than_the_heads_drafts_may_replace_them():
    chances = np.array([[[1, 1, 0.9, 0.9], [1, 1, 0.4, 0.9]]] * 2)
    branches = Branches(np.full((2, 2), 7), np.zeros((2, 2, 4)), chances)
    remote = Offer(np.array([0, 2]), np.full(2, Origin.DRAFTER), branches, 2, np.ones((2, 2)))
    head = Offer(np.array([0, 1]), np.full(2, Origin.HEAD), print, 2, np.array([[0.7, 0.5]] * 2))
    proposal = Proposal([remote, head], np.full(3, 2), np.full(3, 99), np.zeros(7))
    starts = without_weaker_branches(proposal).offers[0].branches.starts
    assert starts.tolist() == [[7, NO_BRANCH], [7, 7]]  # the last request has no head's drafts
