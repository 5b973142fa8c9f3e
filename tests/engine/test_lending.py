"""How a drafter's engine divides its steps and its memory."""

import math
import random

import pytest

from spectre.engine.commands import SetTerms
from spectre.engine.engine import LENDING_CHUNK
from spectre.protocol import messages as wire
from spectre.speculation.drafter.lender import Terms
from tests.support.models import greedy_answer, random_prompt
from tests.support.rig import Rig

LONG = random_prompt(random.Random(0), 400)
CHUNK = LENDING_CHUNK["cpu"]


class Lent:
    """A drafter with scripted targets, that records (is native, size) for each step's rows."""

    def __init__(self, checkpoint, lagging=False, **options):
        self.rig, self.steps, self._round = Rig(lagging=lagging), [], 0
        trust = {"one": "key", "twin": "key", "other": "other key"}
        self.engine = self.rig.add("drafter", checkpoint, lend="memory", trust=trust, **options)
        launch = self.engine.runner.launch

        def recording(rows, hooks, steps, decodes):
            sizes = [(row.sequence.salt == b"native", row.size) for row in rows]
            self.steps.append([(True, 1)] * len(decodes.lanes) + sizes)
            return launch(rows, hooks, steps, decodes)

        self.engine.runner.launch = recording
        for peer in trust:
            self.rig.network.post(peer, "drafter", checkpoint.hello)

    def ask(self, session, tokens, depth=0, start=0, peer="one", **more):
        self._round += 1
        ask = wire.Ask(session, start, tokens, depth, open=wire.Open(0, wire.Sampling()), **more)
        self.rig.network.post(peer, "drafter", wire.Asks(self._round, [ask]))

    def run(self, count):
        self.steps.clear()
        for _ in range(count):
            self.engine.step()
        return list(self.steps)

    def heard(self, field, peer="one"):
        messages = [wire.decode_for_target(frame) for _, frame in self.rig.network.collect(peer)]
        return [item for message in messages for item in getattr(message, field, ())]


def test_a_session_is_cut_back_to_the_first_token_that_differs(model, target):
    lent = Lent(target)
    lent.ask(1, LONG[:10], depth=4)
    lent.run(4)
    [drafts] = [reply.branches[0].drafts for reply in lent.heard("replies")]
    assert drafts == greedy_answer(model, LONG[:10], 4)
    committed = [*drafts[:2], drafts[2] ^ 1]
    lent.ask(1, committed, depth=2, start=10)
    assert lent.run(5) == [[(False, 1)], [(False, 1)]]
    assert lent.heard("replies")[0].branches[0].drafts == greedy_answer(
        model, LONG[:10] + committed, 2
    )


def test_drafting_ahead_guesses_the_bonus_token_too(model, target):
    lent = Lent(target)
    lent.ask(1, LONG[:10], depth=3, pending=[5, 6], outcomes=1)
    lent.run(4)
    guess, *drafts = greedy_answer(model, [*LONG[:10], 5, 6], 4)
    [branch] = lent.heard("replies")[0].branches
    assert (branch.start, branch.assumed, branch.drafts) == (10, [5, 6, guess], drafts)


@pytest.mark.parametrize("lagging", [False, True])
@pytest.mark.parametrize(("outcomes", "depth"), [(2, 1), (5, 3), (16, 8), (16, 16)])
def test_each_branch_is_what_the_drafter_would_say_after_its_outcome(
    model, target, outcomes, depth, lagging
):
    lent, committed = Lent(target, lagging), LONG[:30]
    lent.ask(1, committed)
    new = []
    for wrong in (0, 1, 0):  # the later jobs start from the KV that branches have left
        pending = greedy_answer(model, committed + new, 3)
        pending[2] ^= wrong
        lent.ask(1, new, depth, len(committed), pending=pending, outcomes=outcomes)
        committed = committed + new
        lent.run(80)
        branches = lent.heard("replies")[-1].branches
        assert 1 < len(branches) <= outcomes
        assert len({tuple(branch.assumed) for branch in branches}) == len(branches)
        for branch in branches:
            *accepted, token = branch.assumed
            assert [*accepted, token] != pending[: len(branch.assumed)]
            assert accepted == pending[: len(accepted)]
            assert branch.drafts == greedy_answer(model, committed + branch.assumed, depth)
            assert len(branch.confidences) == depth
        new = branches[-1].assumed
    lent.rig.assert_nothing_leaked()


@pytest.mark.parametrize("lagging", [False, True])
def test_a_repair_stops_once_its_drafts_are_unlikely(model, target, lagging):
    lent, answer = Lent(target, lagging), greedy_answer(model, LONG[:10], 20)
    lent.ask(1, LONG[:10], depth=16, least=0.01)
    lent.run(80)
    [branch] = lent.heard("replies")[0].branches
    assert 1 < len(branch.drafts) < 16
    assert (branch.assumed, branch.drafts) == ([], answer[: len(branch.drafts)])
    assert math.prod(branch.confidences) < 0.01 <= math.prod(branch.confidences[: -1 - lagging])
    lent.ask(1, answer[:3], depth=16, start=10)
    lent.run(80)
    assert lent.heard("replies")[0].branches[0].drafts == answer[3:19]


def test_branches_keep_within_the_kv_share(target):
    lent = Lent(target, pages=40, lend_kv_share=0.25)
    lent.ask(1, LONG[:70], depth=16, pending=LONG[70:76], outcomes=16)
    lent.run(40)
    assert 1 < len(lent.heard("replies")[0].branches) < 16
    assert lent.engine.report().stats.kv_usage <= 0.25


@pytest.mark.parametrize("native", [False, True])
def test_branches_are_few_while_there_is_native_work(target, native):
    lent = Lent(target, fairness_interval=100)
    for session in range(8):
        lent.ask(session, LONG[session : session + 10], depth=2, pending=[5, 6], outcomes=16)
    if native:
        lent.rig.submit(LONG, 1, "drafter")
    lent.run(3)
    counts = [len(reply.branches) for reply in lent.heard("replies")]
    assert len(counts) == 8
    assert min(counts) >= 1
    assert (sum(counts) <= CHUNK // 2) == native


def test_drafts_go_first_decodes_ride_and_prefill_gets_its_turn(target):
    lent = Lent(target, fairness_interval=4)
    lent.rig.submit(LONG[:5], 100, "drafter")
    lent.run(2)
    lent.rig.submit(LONG, 1, "drafter")
    lent.ask(1, [1], depth=16)
    draft, native = [(True, 1), (False, 1)], [(True, 1), (True, CHUNK)]
    assert lent.run(10) == ([draft] * 4 + [native]) * 2


def test_long_prefills_of_both_kinds_are_chunked_and_take_turns(target):
    lent = Lent(target)
    lent.rig.submit(LONG, 1, "drafter")
    lent.ask(1, LONG)
    assert sorted(lent.run(4)) == [[(False, CHUNK)]] * 2 + [[(True, CHUNK)]] * 2
    lent.ask(2, [1], depth=2)
    assert lent.run(2) == [[(False, 1)]] * 2


def test_a_long_drafter_prefill_delays_no_round_of_the_target(target):
    rig = Rig()
    engine = rig.pair(target, target, policy="ordinary")
    short = rig.submit(LONG[:8], 400)
    rig.step(10)
    drafting = rig.engines["drafter"].drafting
    drafting.prefill_rows = lambda budget, now: []  # the prefill never ends
    before, request = len(rig.outputs[short]), rig.submit(LONG, 50)
    rig.step(20)
    assert len(rig.outputs[request]) == len(rig.outputs[short]) - before == 20
    assert all(output.accepted == 3 for output in rig.outputs[short][before:])
    assert engine.stats.borrowed_sessions == 2


def test_sessions_are_evicted_before_native_requests_are_preempted(model, target):
    lent = Lent(target, pages=20, lend_kv_share=1.0)
    requests = [lent.rig.submit(LONG[at : at + 30], 110, "drafter") for at in (0, 50)]
    lent.run(1)
    lent.ask(1, LONG[:150], depth=1)
    lent.run(10)
    assert lent.engine.lender.session_count == 1
    lent.rig.finish()
    assert [ended.cause for ended in lent.heard("ended")] == [wire.FULL]
    assert lent.engine.stats.preemptions == 0
    assert lent.rig.tokens(requests[0]) == greedy_answer(model, LONG[:30], 110)


def test_a_drafter_full_of_native_requests_declines_a_session(target):
    lent = Lent(target, pages=20, lend_kv_share=1.0)
    lent.rig.submit(LONG[:280], 20, "drafter")
    lent.run(1)
    lent.ask(1, LONG[:100])
    lent.run(1)
    assert [ended.cause for ended in lent.heard("ended")] == [wire.FULL]
    lent.rig.finish()
    lent.rig.assert_nothing_leaked()


def test_the_owner_can_shrink_the_kv_share_and_stop_lending(target):
    lent = Lent(target, pages=100, lend_kv_share=0.5)
    for session in range(6):
        lent.ask(session, LONG[session : session + 110])
    lent.run(20)
    assert lent.engine.lender.session_count == 5
    lent.engine.handle(SetTerms(Terms(kv_share=0.2)))
    lent.run(1)
    assert 0 < lent.engine.report().stats.kv_usage <= 0.2
    lent.engine.handle(SetTerms(Terms(enabled=False)))
    lent.run(1)
    assert lent.engine.report().stats.kv_usage == 0
    assert [ended.cause for ended in lent.heard("ended")] == [wire.FULL] * 4 + [wire.PAUSED] * 2


@pytest.mark.parametrize(("second", "computed"), [("twin", 2), ("other", 50), ("native", 50)])
def test_a_sessions_prefix_is_shared_only_under_the_same_key(target, second, computed):
    lent = Lent(target)
    lent.ask(1, LONG[:50])
    lent.run(2)
    if second == "native":
        lent.rig.submit(LONG[:50], 1, "drafter")
    else:
        lent.ask(1, LONG[:50], peer=second)
    assert lent.run(2) == [[(second == "native", computed)]]
