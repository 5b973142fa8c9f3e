"""Lookups and predictions in the real engine. They change no answer."""

import dataclasses
import random

import pytest

from spectre.engine.commands import Abort, Penalties, Submit
from spectre.planner.fleet import Node
from spectre.planner.profile import load_profile
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.arrays import MAX_DRAFTS, Origin
from tests.support.models import greedy_answer, random_prompt
from tests.support.rig import BASE, Rig

LOOKING = dataclasses.replace(BASE, lookup=True)
PROMPTS = [random_prompt(random.Random(length), length) for length in (1, 20, 45)]
COUNT = 70
OPTIONS = {
    "greedy": {},
    "seeded": {"sampling": Sampling(0.8, 40, 0.95, 0.01, key=3)},
    "penalties": {"penalties": Penalties(0.8, 0.7, -1.0), "logit_bias": {9: 3.0}},
    "grammar": {"grammar": "start: /([a-d]{3},)+/"},
    "a loop": {"logit_bias": {9: 100.0}},
}


def alone(target, base=LOOKING, lagging=False, **changes):
    rig = Rig(lagging=lagging, base=base)
    return rig, rig.add("target", target, **changes)


@pytest.mark.parametrize("name", OPTIONS)
def test_no_source_changes_an_answer(target, drafter, name):
    options, rng = OPTIONS[name], random.Random(0)
    expected = alone(target, BASE)[0].answers(PROMPTS, COUNT, **options)
    # Each has a wrong token, a gap and an insertion.
    predictions = [[*own[:9], 5, *own[10:30], *own[36:50], 1, 2, 3, *own[50:]] for own in expected]
    predictions[0] = random_prompt(rng, COUNT)
    for lagging, borrows in [(False, False), (True, False), (True, True)]:
        rig = Rig(lagging=lagging, base=dataclasses.replace(LOOKING, lookup_history_tokens=4096))
        # There are too few pages for all at once, so requests are preempted too.
        engine = rig.pair(target, drafter, pages=14) if borrows else rig.add("target", target, 14)
        for hints in (predictions, [[]] * len(PROMPTS)):
            requests = [
                rig.submit(prompt, COUNT, prediction=prediction, **options)
                for prompt, prediction in zip(PROMPTS, hints, strict=True)
            ]
            rig.finish()
            assert [rig.tokens(request) for request in requests] == expected
        accepted = engine.stats.accepted_by
        assert sum(accepted) == engine.stats.accepted_tokens
        if name == "a loop":
            assert accepted[Origin.LOOKUP] > COUNT
        else:
            assert min(accepted[Origin.PREDICTION], accepted[Origin.HISTORY]) > COUNT / 2
        rig.assert_nothing_leaked()


def test_a_right_prediction_is_verified_up_to_32_drafts_at_a_time(model, target):
    expected = greedy_answer(model, PROMPTS[1], 100)
    rig, _ = alone(target)
    request = rig.submit(PROMPTS[1], 100, prediction=expected)
    rig.finish()
    assert rig.tokens(request) == expected
    rounds = rig.outputs[request][1:]
    assert len(rounds) <= 4
    assert max(each.accepted for each in rounds) == MAX_DRAFTS


def test_an_answer_that_a_stop_string_ended_is_remembered_and_one_given_up_is_not(target):
    for answer_tokens in (20, None):
        rig, engine = alone(target, lookup_history_tokens=4096)
        _, key = rig.submit(PROMPTS[1], COUNT)
        rig.step(20)
        engine.handle(Abort(key, answer_tokens))
        rig.answers(PROMPTS[1:2], COUNT)
        assert (engine.stats.accepted_by[Origin.HISTORY] > 0) == bool(answer_tokens)


def simulated_seconds(batch, copied, *, lookup):
    """A 32B on an H200. A prompt may quote its answer, with every 20th token changed."""
    profile, count = load_profile("qwen3-32b-h200"), 300
    trace, settings = (
        profile.trace(),
        Settings("target", lookup=lookup, enable_prefix_caching=False),
    )
    node = Node(settings, profile.target, trace, {}, 0)
    if speculator := node.engine.speculator:
        speculator.drafters.disconnect("drafter")
        node.send = lambda now: None
    for index in range(batch):
        text = trace.prompt(index, 2 * count)
        quotation = [token if at % 20 else 0 for at, token in enumerate(text[count:])]
        prompt = (quotation if copied else text[: count - 8]) + text[count - 8 : count]
        node.engine.handle(Submit(index, prompt, count))
    while not node.engine.idle:
        node.act()
    return node.now


@pytest.mark.parametrize(("batch", "least_speedup"), [(1, 8), (32, 2)])
def test_a_gpus_steps_stay_queued_until_there_is_something_to_copy(batch, least_speedup):
    plain, unmatched, copying = (
        simulated_seconds(batch, copied, lookup=lookup)
        for copied, lookup in [(False, False), (False, True), (True, True)]
    )
    assert unmatched == pytest.approx(plain, rel=0.001)
    assert plain / copying > least_speedup
