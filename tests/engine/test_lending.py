"""How a drafter's engine divides its steps and its memory."""

import math
import random

import pytest
import torch

from benchmarks.rigs.peer import Update, ask_of, opening, results_of
from spectre.engine.commands import SetTerms
from spectre.engine.engine import LENDING_CHUNK
from spectre.engine.lending.jobs import NOTHING_LENT
from spectre.protocol import messages as wire
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.drafter.lender import Terms
from tests.support.kinds import model_of
from tests.support.models import checkpoint_of, greedy_answer, random_prompt
from tests.support.rig import Rig

LONG = random_prompt(random.Random(0), 400)
CHUNK = LENDING_CHUNK["cpu"]


class Lent:
    """A drafter with scripted targets, that records (is native, size) for each step's rows."""

    def __init__(self, checkpoint, lagging=False, **options):
        self.rig, self.steps, self._id = Rig(lagging=lagging), [], 0
        self.repeats = []
        trust = {"one": "key", "twin": "key", "other": "other key"}
        self.engine = self.rig.add("drafter", checkpoint, lend="memory", trust=trust, **options)
        launch = self.engine.runner.launch

        def recording(step):
            sizes = [(True, 1)] * len(step.decodes.lanes)
            sizes += [(not row.sequence.lent, row.size) for row in step.rows]
            sizes += [(False, size) for spans in step.spans for size in spans.sizes.tolist()]
            self.steps.append(sizes)
            self.repeats.append(step.repeats)
            return launch(step)

        self.engine.runner.launch = recording
        for peer in trust:
            self.rig.network.post(peer, "drafter", checkpoint.hello)

    def ask(self, *updates, peer="one", **fields):
        self._id += 1
        self.rig.network.post(peer, "drafter", ask_of(self._id, *updates, **fields))
        return self._id

    def open(self, session, tokens, peer="one", salt=b""):
        self.ask(peer=peer, opens=[opening(session, tokens, salt)])

    def prefilled(self, *prompts, peer="one"):
        """Opens a session for each prompt, with ids from 1, and waits for the answers."""
        self.ask(peer=peer, opens=[opening(*each) for each in enumerate(prompts, 1)])
        self.run(40)
        assert self.results(peer) == {session + 1: [] for session in range(len(prompts))}

    def run(self, count):
        self.steps.clear()
        self.repeats.clear()
        for _ in range(count):
            self.engine.step()
        return list(self.steps)

    def replies(self, peer="one"):
        messages = [wire.decode_for_target(frame) for _, frame in self.rig.network.collect(peer)]
        return [message for message in messages if isinstance(message, wire.Reply)]

    def results(self, peer="one"):
        return {key: own for each in self.replies(peer) for key, own in results_of(each).items()}

    def causes(self):
        return [ended.cause for reply in self.replies() for ended in reply.ended]


def test_a_session_is_cut_back_to_the_first_token_that_differs(model, target):
    lent = Lent(target)
    lent.prefilled(LONG[:10])
    lent.ask(Update(1, 10), length=4)
    lent.run(8)
    [branch] = lent.results()[1]
    assert branch.tokens == greedy_answer(model, LONG[:10], 4)
    committed = [*branch.tokens[:2], branch.tokens[2] ^ 1]
    lent.ask(Update(1, 10, committed), length=2)
    assert lent.run(5) == [[(False, 1)], [(False, 1)]]
    assert lent.results()[1][0].tokens == greedy_answer(model, LONG[:10] + committed, 2)


def test_drafting_ahead_guesses_the_bonus_token_too(model, target):
    lent = Lent(target)
    lent.prefilled(LONG[:10])
    lent.ask(Update(1, 10, pending=[5, 6]), length=4)
    lent.run(8)
    [branch] = lent.results()[1]
    assert (branch.passed, branch.tokens) == (2, greedy_answer(model, [*LONG[:10], 5, 6], 4))


@torch.no_grad()
def assert_branches_follow(model, committed, pending, branches, length):
    assert len({(branch.passed, branch.tokens[0]) for branch in branches}) == len(branches)
    for passed, (guess, *drafts), confidences in branches:
        assert 0 <= passed <= len(pending)
        assert [guess] != pending[passed : passed + 1]
        logits = model(torch.tensor([[*committed, *pending[:passed], guess, *drafts]])).logits[0]
        assert drafts == logits[-length:-1].argmax(1).tolist()
        assert len(confidences) == length


@pytest.mark.parametrize("lagging", [False, True])
@pytest.mark.parametrize(("outcomes", "length"), [(2, 2), (5, 4), (16, 9), (16, 17)])
def test_each_branch_is_what_the_drafter_would_say_after_its_outcome(
    model, target, outcomes, length, lagging
):
    lent, committed, new = Lent(target, lagging), LONG[:30], []
    lent.prefilled(committed)
    for wrong in (0, 1, 0):  # the later jobs start from the KV that branches have left
        pending = greedy_answer(model, committed + new, 3)
        pending[2] ^= wrong
        lent.ask(Update(1, len(committed), new, pending), length=length, outcomes=outcomes)
        committed = committed + new
        lent.run(80)
        branches = lent.results()[1]
        assert 1 < len(branches) <= outcomes
        assert_branches_follow(model, committed, pending, branches, length)
        new = pending[: branches[-1].passed] + branches[-1].tokens[:1]
    lent.rig.assert_nothing_leaked()


def test_a_lone_targets_job_is_two_launches_and_one_reply(model, target):
    lent, prompts = Lent(target, lagging=True), [LONG[:10], LONG[20:50], LONG[60:65]]
    lent.prefilled(*prompts)
    pending = [[], [5], [5, 6, 7]]
    updates = [Update(at + 1, len(prompts[at]), [9], pending[at]) for at in range(3)]
    lent.ask(*updates, length=5, outcomes=3)
    lent.engine.runner.stalled = True  # so the branches cannot have waited for the survey
    assert lent.run(4) == [[(False, 1), (False, 2), (False, 4)], [(False, 3)] * 3]
    assert lent.repeats == [1, 4]
    lent.engine.runner.stalled = False
    lent.run(40)
    [reply] = lent.replies()
    for prompt, drafts, branches in zip(prompts, pending, results_of(reply).values(), strict=True):
        assert len(branches) == 3
        assert_branches_follow(model, [*prompt, 9], drafts, branches, 5)


@pytest.mark.parametrize("lagging", [False, True])
def test_a_job_that_is_too_large_for_a_step_is_split(model, target, lagging):
    lent = Lent(target, lagging, lend_max_sessions=32)
    most = lent.engine.runner.capacity.step_samples
    prompts = [LONG[at : at + 5] for at in range(most // 60 + 2)]
    lent.prefilled(*prompts)
    updates = [Update(at + 1, 5, LONG[:58], [5, 6]) for at in range(len(prompts))]
    lent.ask(*updates, length=3, outcomes=2)
    assert all(sum(size for _, size in step) <= most for step in lent.run(60))
    for prompt, branches in zip(prompts, map(lent.results().get, range(1, 99)), strict=False):
        assert len(branches) == 2
        assert_branches_follow(model, prompt + LONG[:58], [5, 6], branches, 3)
    lent.rig.assert_nothing_leaked()


@pytest.mark.parametrize("lagging", [False, True])
def test_a_later_ask_or_a_close_takes_only_its_own_sessions_from_a_job(model, target, lagging):
    lent, prompts = (
        Lent(target, lagging, fairness_interval=2),
        [LONG[:10], LONG[20:30], LONG[40:50]],
    )
    lent.prefilled(*prompts)
    lent.ask(*(Update(session, 10, [], [5]) for session in (1, 2, 3)), length=12, outcomes=2)
    lent.run(2)
    lent.ask(Update(2, 10, [7]), length=3, closed=[3], opens=[opening(4, LONG[100:140])])
    lent.run(80)
    results = lent.results()
    assert (sorted(results), results[4]) == ([1, 2, 4], [])
    assert_branches_follow(model, prompts[0], [5], results[1], 12)
    assert [each.tokens for each in results[2]] == [greedy_answer(model, [*prompts[1], 7], 3)]
    lent.rig.assert_nothing_leaked()


@pytest.mark.parametrize("lagging", [False, True])
def test_a_repair_stops_once_its_drafts_are_unlikely(model, target, lagging):
    lent, answer = Lent(target, lagging), greedy_answer(model, LONG[:10], 20)
    lent.prefilled(LONG[:10])
    lent.ask(Update(1, 10), length=16, least=0.01)
    lent.run(80)
    [branch] = lent.results()[1]
    assert 1 < len(branch.tokens) < 16
    assert (branch.passed, branch.tokens) == (0, answer[: len(branch.tokens)])
    # A score is within half a step of its confidence.
    least, most = ([each + off / TOP_SCORE for each in branch.confidences] for off in (-0.5, 0.5))
    assert math.prod(least) < 0.01 <= math.prod(most[: -1 - lagging])
    lent.ask(Update(1, 10, answer[:3]), length=16)
    lent.run(80)
    assert lent.results()[1][0].tokens == answer[3:19]


def test_a_session_that_is_too_far_behind_gets_no_branches_and_catches_up(model, target):
    lent = Lent(target)
    lent.prefilled(LONG[:10], LONG[:10])
    lent.ask(Update(1, 10, LONG[10:210]), Update(2, 10), length=2)
    lent.run(1)
    assert lent.results() == {1: []}
    lent.run(10)
    assert len(lent.results()[2]) == 1
    lent.ask(Update(1, 210), length=2)
    assert lent.run(4) == [[(False, 1)]] * 2
    assert lent.results()[1][0].tokens == greedy_answer(model, LONG[:210], 2)


def test_asking_again_for_an_open_does_not_restart_its_prefill(target):
    lent = Lent(target)
    lent.rig.submit(LONG[:5], 100, "drafter")
    lent.open(1, LONG)
    steps = lent.run(4)
    lent.ask(Update(1, len(LONG)))
    steps += lent.run(20)
    assert sum(size for step in steps for native, size in step if not native) == len(LONG)
    assert [(reply.id, results_of(reply)) for reply in lent.replies()] == [(2, {1: []})]


def test_ids_out_of_range_are_read_as_zero_and_disturb_no_user(model, target):
    lent = Lent(target)
    request = lent.rig.submit(LONG[:5], 60, "drafter")
    lent.prefilled([7, 2**31 - 1])
    lent.ask(Update(1, 2, [-1, 2**31 - 1], [-(2**31), 70_000]), length=3)
    lent.rig.finish()
    assert lent.results()[1][0].tokens == greedy_answer(model, [7, 0, 0, 0, 0, 0], 3)
    assert lent.rig.tokens(request) == greedy_answer(model, LONG[:5], 60)


def test_branches_keep_within_the_kv_share(target):
    lent = Lent(target, pages=40, lend_kv_share=0.25)
    lent.prefilled(LONG[:70])
    lent.ask(Update(1, 70, [], LONG[70:76]), length=17, outcomes=16)
    lent.run(40)
    assert 1 < len(lent.results()[1]) < 16
    assert lent.engine.report().stats.kv_usage <= 0.25


@pytest.mark.parametrize("native", [False, True])
def test_branches_are_few_while_there_is_native_work(target, native):
    lent = Lent(target, fairness_interval=100)
    lent.prefilled(*(LONG[at : at + 10] for at in range(8)))
    lent.ask(*(Update(at + 1, 10, [], [5, 6]) for at in range(8)), length=3, outcomes=16)
    if native:
        lent.rig.submit(LONG, 1, "drafter")
    lent.run(4)
    counts = list(map(len, lent.results().values()))
    assert len(counts) == 8
    assert min(counts) >= 1
    assert (sum(counts) <= CHUNK // 2) == native


def test_drafts_go_first_decodes_ride_and_prefill_gets_its_turn(target):
    lent = Lent(target, fairness_interval=4)
    lent.prefilled([1])
    lent.rig.submit(LONG[:5], 100, "drafter")
    lent.run(2)
    lent.rig.submit(LONG, 1, "drafter")
    lent.ask(Update(1, 1), length=16)
    draft, native = [(True, 1), (False, 1)], [(True, 1), (True, CHUNK)]
    assert lent.run(10) == ([draft] * 4 + [native]) * 2


def test_long_prefills_of_both_kinds_are_chunked_and_take_turns(target):
    lent = Lent(target)
    lent.prefilled([1])
    lent.rig.submit(LONG, 1, "drafter")
    lent.open(2, LONG)
    assert sorted(lent.run(4)) == [[(False, CHUNK)]] * 2 + [[(True, CHUNK)]] * 2
    lent.ask(Update(1, 1), length=2)
    assert lent.run(2) == [[(False, 1)]] * 2


def test_a_long_drafter_prefill_delays_no_round_of_the_target(target):
    rig = Rig()
    engine = rig.pair(target, target, policy="ordinary")
    short = rig.submit(LONG[:8], 400)
    rig.step(10)
    drafting = rig.engines["drafter"].drafting
    drafting.prefill_rows = lambda budget, now: NOTHING_LENT  # the prefill never ends
    before, request = len(rig.outputs[short]), rig.submit(LONG, 50)
    rig.step(20)
    assert len(rig.outputs[request]) == len(rig.outputs[short]) - before == 20
    assert all(output.accepted == 3 for output in rig.outputs[short][before:])
    assert engine.stats.borrowed_sessions == 2


def test_sessions_are_evicted_before_native_requests_are_preempted(model, target):
    lent = Lent(target, pages=20, lend_kv_share=1.0)
    requests = [lent.rig.submit(LONG[at : at + 30], 110, "drafter") for at in (0, 50)]
    lent.run(1)
    lent.open(1, LONG[:150])
    lent.run(10)
    assert lent.engine.lender.session_count == 1
    lent.rig.finish()
    assert lent.causes() == [wire.FULL]
    assert lent.engine.stats.preemptions == 0
    assert lent.rig.tokens(requests[0]) == greedy_answer(model, LONG[:30], 110)


def test_a_drafter_full_of_native_requests_declines_a_session(target):
    lent = Lent(target, pages=20, lend_kv_share=1.0)
    lent.rig.submit(LONG[:280], 20, "drafter")
    lent.run(1)
    lent.open(1, LONG[:100])
    lent.run(1)
    assert lent.causes() == [wire.FULL]
    lent.rig.finish()
    lent.rig.assert_nothing_leaked()


def test_the_owner_can_shrink_the_kv_share_and_stop_lending(target):
    lent = Lent(target, pages=100, lend_kv_share=0.5)
    for session in range(6):
        lent.open(session, LONG[session : session + 110])
    lent.run(20)
    assert lent.engine.lender.session_count == 5
    lent.engine.handle(SetTerms(Terms(kv_share=0.2)))
    lent.run(1)
    assert 0 < lent.engine.report().stats.kv_usage <= 0.2
    lent.engine.handle(SetTerms(Terms(enabled=False)))
    lent.run(1)
    assert lent.engine.report().stats.kv_usage == 0
    assert lent.causes() == [wire.FULL] * 4 + [wire.PAUSED] * 2


@pytest.mark.parametrize(
    ("second", "salt", "computed"),
    [("twin", b"a", 2), ("twin", b"b", 50), ("twin", b"", 50), ("other", b"a", 50), ("", b"a", 50)],
)
def test_a_prefix_is_shared_only_under_the_same_key_and_salt(target, second, salt, computed):
    lent = Lent(target)
    lent.open(1, LONG[:50], salt=b"a")
    lent.run(2)
    if second:
        lent.open(1, LONG[:50], second, salt)
    else:
        lent.rig.submit(LONG[:50], 1, "drafter", tenant=salt)
    assert lent.run(2) == [[(not second, computed)]]


def test_generated_text_is_in_the_prefix_cache_once_its_session_has_closed(model, target):
    lent = Lent(target)
    lent.prefilled(LONG[:10])
    for start in range(10, 50, 5):
        lent.ask(Update(1, start, LONG[start : start + 5], [5, 6]), length=3, outcomes=3)
        lent.run(6)
    lent.ask(closed=[1], opens=[opening(2, LONG[:50])])
    assert lent.run(2) == [[(False, 2)]]
    lent.ask(Update(2, 50), length=4)
    lent.run(8)
    assert lent.results()[2][0].tokens == greedy_answer(model, LONG[:50], 4)


def test_targets_take_turns_in_a_full_step(target):
    lent = Lent(target, lend_max_sessions=64, fairness_interval=100)
    counts = {"one": lent.engine.runner.capacity.step_samples // 16, "other": 1}
    for peer, count in counts.items():
        lent.prefilled(*[LONG[:5]] * count, peer=peer)
    for peer, count in counts.items():
        updates = [Update(at + 1, 5, LONG[:60]) for at in range(count)]
        lent.ask(*updates, peer=peer, length=1)
    lent.rig.clock.now += 1
    lent.run(2)
    assert len(lent.results("other")) == 1
    assert 0 < len(lent.results("one")) < counts["one"]


def test_past_its_time_share_a_target_is_answered_with_no_step(target):
    lent = Lent(target, lend_time_share=0.01)
    lent.open(1, LONG[:10])
    lent.run(1)
    lent.rig.clock.now += 1
    for _ in range(10):
        lent.ask(Update(1, 10), length=8)
        steps = lent.run(10)
    assert (steps, lent.results()) == ([], {1: []})
    lent.rig.clock.now += 1
    lent.run(1)
    lent.ask(Update(1, 10), length=8)
    assert len(lent.run(10)) == 8


@pytest.mark.parametrize("lagging", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_branch_is_right_under_a_random_schedule(model, recurrent, lagging, seed=0):
    """Asks replace each other at any step, while sessions come and go and a user is served."""
    model, rng = model_of("qwen3.5") if recurrent else model, random.Random(seed)
    lent = Lent(checkpoint_of(model), lagging, fairness_interval=3)
    request, texts, asked, checked = lent.rig.submit(LONG[:20], 100, "drafter"), {}, {}, 0
    for turn in range(60):
        if len(texts) < 4:
            texts[turn] = LONG[: rng.choice([1, 40, 90])]
            lent.open(turn, texts[turn])
        updates, length = [], rng.choice([0, 1, 3, 6])
        for session in rng.sample(sorted(texts), rng.randint(1, len(texts))):
            # Its own drafts come back, as they do from a target that accepts them.
            new = greedy_answer(model, texts[session], 4)[: rng.randrange(5)]
            new += random_prompt(rng, rng.choice([0, 1, 1, 1, 30]))
            pending = random_prompt(rng, rng.randrange(3))
            updates.append(Update(session, len(texts[session]), new, pending))
            texts[session] = texts[session] + new
        ask_id = lent.ask(*updates, length=length, outcomes=rng.choice([1, 3]))
        asked[ask_id] = {each.session: (texts[each.session], each.pending) for each in updates}
        lent.run(rng.randrange(12))
        for reply in lent.replies():
            assert not reply.ended
            for session, branches in results_of(reply).items() if reply.length else ():
                text, pending = asked[reply.id][session]
                assert_branches_follow(model, text, pending, branches, reply.length)
                checked += len(branches)
        if closed := [session for session, text in texts.items() if len(text) > 130]:
            lent.ask(closed=closed)
            texts = {session: text for session, text in texts.items() if session not in closed}
    lent.rig.finish()
    assert checked > 40
    assert lent.rig.tokens(request) == greedy_answer(model, LONG[:20], 100)
    lent.rig.assert_nothing_leaked()
