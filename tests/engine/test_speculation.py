"""Real engines with small random models: no drafter and no link may change a token."""

import dataclasses
import json
import random
from typing import get_args

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from spectre.engine.commands import Abort, SetPolicy
from spectre.protocol import messages as wire
from spectre.protocol.messages import Sampling
from spectre.protocol.packing import Updates, pack_ask
from spectre.settings import PolicyName
from spectre.speculation.arrays import TokenRows
from spectre.speculation.drafter.lender import Terms
from tests.support.models import (
    EOS,
    VOCAB,
    byte_tokenizer,
    checkpoint_of,
    greedy_answer,
    random_model,
    random_prompt,
)
from tests.support.network import Weather
from tests.support.rig import BASE, Rig, rewrite_drafts

POLICIES = [policy for policy in get_args(PolicyName) if policy != "off"]
PROMPT = random_prompt(random.Random(0), 20)
WARM = Sampling(0.8, 40, 0.95, 0.01, key=3)


def plain(target, prompts, count, **options):
    rig = Rig()
    rig.add("target", target)
    return rig.answers(prompts, count, **options)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("sampling", [Sampling(), WARM], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", ["perfect", "close", "wrong", "absent", "private"])
def test_any_drafter_or_none_gives_the_same_tokens(target, drafter, kind, sampling, policy):
    [expected], rig = plain(target, [PROMPT], 60, sampling=sampling), Rig()
    if kind == "absent":
        engine = rig.add("target", target, drafter=("nobody",), policy=policy)
    elif kind == "private":
        engine = rig.add("target", target, draft=target, policy=policy)
    else:
        engine = rig.pair(target, drafter if kind == "close" else target, policy=policy)
    if kind == "wrong":
        rewrite_drafts(rig, lambda branch: [(token + 1) % VOCAB for token in branch.drafts])
    assert rig.answers([PROMPT], 60, sampling=sampling) == [expected]
    stats = engine.stats
    if kind in ("perfect", "private"):  # with sampling too, because the noise is shared
        assert stats.accepted_tokens == stats.draft_tokens > 0
    assert (stats.accepted_tokens > 0) == (kind not in ("wrong", "absent"))
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("options", [{}, {"grammar": "start: /[a-z ]+/"}], ids=["free", "grammar"])
def test_a_round_is_queued_before_its_branches_have_come(target, options):
    prompts = [random_prompt(random.Random(length), length) for length in (3, 40, 70)]
    rig = Rig(weather=Weather(delay=0.002), lagging=True)
    rig.add("drafter", target, lend="memory")
    engine = rig.add("target", target, 14, drafter=("drafter",), policy="parallel")
    assert rig.answers(prompts, 80, **options) == plain(target, prompts, 80, **options)
    assert engine.runner.deliveries > 10 and engine.stats.preemptions > 0
    assert engine.stats.accepted_tokens > (0 if options else 100)
    rig.assert_nothing_leaked()


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    policy=st.sampled_from(POLICIES),
    weather=st.builds(Weather, *(st.floats(0, top) for top in (0.3, 0.3, 0.004, 0.02))),
    pages=st.tuples(st.sampled_from([7, 100]), st.sampled_from([12, 100])),
    lagging=st.booleans(),
)
def test_a_bad_link_and_little_memory_change_nothing(
    target, drafter, seed, policy, weather, pages, lagging
):
    rig = Rig(seed, weather, lagging, dataclasses.replace(BASE, max_num_batched_tokens=24))
    rng, shared = rig.rng, random_prompt(rig.rng, 40)
    rig.add("target", target, pages[0], drafter=("drafter",), policy=policy)
    rig.add("drafter", drafter, pages[1], lend="memory", lend_kv_share=1.0)
    expected = {}
    for name, checkpoint in [("target", target)] * 4 + [("drafter", drafter)] * 2:
        prompt = shared[: rng.randrange(40)] + random_prompt(rng, rng.randint(1, 20))
        count, sampling = rng.randint(1, 40), rng.choice([Sampling(), WARM])
        request = rig.submit(prompt, count, name, sampling=sampling)
        [expected[request]] = plain(checkpoint, [prompt], count, sampling=sampling)
        rig.step(rng.randrange(8))
        if rng.random() < 0.3:
            rig.engines["target"].handle(SetPolicy(rng.choice([policy, "off"]), None))
    aborted = rng.choice(list(expected))
    rig.engines[aborted[0]].handle(Abort(aborted[1]))
    rig.finish()
    expected[aborted] = expected[aborted][: len(rig.tokens(aborted))]
    assert {request: rig.tokens(request) for request in expected} == expected
    rig.assert_nothing_leaked()


def test_an_answer_that_a_stop_string_ended_counts_once_and_one_given_up_does_not(target, drafter):
    rig = Rig()
    engine = rig.pair(target, drafter, policy="auto")
    stopped, given_up = rig.submit(PROMPT, 200), rig.submit(PROMPT, 200)
    while len(rig.tokens(stopped)) < 20:
        rig.step()
    engine.handle(Abort(given_up[1]))
    for _ in range(2):  # the second finds it gone, as when the engine ends an answer first
        engine.handle(Abort(stopped[1], answer_tokens=17))
    answers = engine.speculator.estimates.answer_tokens
    assert (answers.samples, answers.mean) == (1, pytest.approx(17))
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mishap", ["paused", "switched off", "breaker"])
def test_drafting_that_stops_during_a_verification_changes_nothing(model, target, policy, mishap):
    rig = Rig(lagging=True)
    engine = rig.pair(target, target, policy=policy)
    request = rig.submit(PROMPT, 60)
    while not (engine._flights and engine._flights[0].step.decodes.proposal.drafts):
        assert not engine.idle
        rig.step()
    engine.runner.stalled = True
    if mishap == "paused":
        rig.engines["drafter"].lender.set_terms(Terms(enabled=False))
    elif mishap == "switched off":
        engine.handle(SetPolicy("off", None))
    else:
        for _ in range(BASE.breaker_misses):
            engine.speculator.drafters.connections["drafter"].breaker.miss()
    rig.step(3)
    engine.runner.stalled = False
    rig.finish()
    assert rig.tokens(request) == greedy_answer(model, PROMPT, 60)


def test_a_tiny_pool_and_delayed_replies_give_the_same_answers(model, target):
    rig = Rig(weather=Weather(delay=0.002, jitter=0.03))
    engine = rig.pair(target, target, pages=6, policy="hybrid")
    prompts = [random_prompt(rig.rng, 20) for _ in range(4)]
    assert rig.answers(prompts, 60) == [greedy_answer(model, prompt, 60) for prompt in prompts]
    assert engine.stats.preemptions > 0
    assert engine.stats.accepted_tokens > 0
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("length", range(27, 33))
def test_a_rollback_across_a_page_then_a_cache_hit_is_exact(model, target, length):
    rig, prompt = Rig(), random_prompt(random.Random(length), length)
    engine = rig.pair(target, target, policy="ordinary", num_speculative_tokens=6)
    rewrite_drafts(rig, lambda branch: branch.drafts[:1] + [7] * 5)
    [answer] = rig.answers([prompt], 24)
    assert engine.stats.draft_tokens > 2 * engine.stats.accepted_tokens > 0
    longer = [*prompt, *answer, 5]
    assert rig.answers([longer], 20) == [greedy_answer(model, longer, 20)]
    assert engine.stats.cached_tokens == 48


def test_accepted_drafts_end_at_end_of_text(model, target):
    answer = greedy_answer(model, PROMPT, 30)
    ended_in_drafts = 0
    for token in dict.fromkeys(answer[4:12]):
        rig, end = Rig(), answer.index(token) + 1
        engine = rig.pair(checkpoint_of(model, eos=[token]), target, policy="ordinary")
        request = rig.submit(PROMPT, 30, ignore_eos=False)
        rig.finish()
        outputs, stats = rig.outputs[request], engine.stats
        assert (rig.tokens(request), outputs[-1].finish) == (answer[:end], "stop")
        assert stats.generated_tokens == end
        assert stats.draft_tokens == stats.accepted_tokens == sum(o.accepted for o in outputs)
        ended_in_drafts += outputs[-1].accepted == len(outputs[-1].tokens) == 2
    assert ended_in_drafts


@pytest.mark.parametrize("policy", POLICIES)
def test_drafts_never_run_past_the_window(model, target, policy):
    rig = Rig()
    options = {"max_model_len": 64, "num_speculative_tokens": 4, "max_num_batched_tokens": 512}
    engine = rig.pair(target, target, pages=9, policy=policy, **options)
    prompts = [random_prompt(rig.rng, length) for length in (20, 20, 40, 59, 60, 61, 62, 63)]
    requests = [rig.submit(prompt, 100) for prompt in prompts]
    rig.finish()
    assert engine.stats.preemptions > 0
    for prompt, request in zip(prompts, requests, strict=True):
        assert rig.tokens(request) == greedy_answer(model, prompt, 64 - len(prompt))
        assert rig.outputs[request][-1].finish == "length"


@pytest.mark.parametrize("sizes", [(152_064, 151_936), (151_936, 152_064)])
def test_tables_padded_to_different_sizes_pair(sizes):
    target, drafter = (checkpoint_of(random_model(vocab_size=size)) for size in sizes)
    rig, padding = Rig(), 152_000
    engine = rig.pair(target, drafter, policy="ordinary")
    bias = {padding: 100.0} if sizes[0] > padding else {}
    rewrite_drafts(rig, lambda branch: [branch.drafts[0], padding])
    assert rig.answers([PROMPT], 8, logit_bias=bias) == plain(target, [PROMPT], 8, logit_bias=bias)
    assert (padding in rig.tokens(("target", 0))) == bool(bias)
    assert engine.stats.drafts >= 4
    rig.assert_nothing_leaked()


def test_a_tokenizer_with_two_ids_swapped_is_refused(model, target, caplog):
    rig, swapped = Rig(), checkpoint_of(model, tokenizer=byte_tokenizer(swap=(70, 71)))
    engine = rig.pair(target, swapped)
    assert rig.answers([PROMPT], 10) == [greedy_answer(model, PROMPT, 10)]
    assert engine.stats.drafts == 0
    assert caplog.text.count("the tokenizers differ") == 2
    assert caplog.text.count("--lend-tokenizer") == 2


def test_a_token_banned_by_bias_is_never_emitted_though_it_is_drafted(model, target):
    banned, rig = greedy_answer(model, PROMPT, 8)[6], Rig()
    engine = rig.pair(target, target, policy="ordinary")
    [answer] = rig.answers([PROMPT], 40, logit_bias={banned: -100.0})
    assert banned not in answer
    assert [answer] == plain(target, [PROMPT], 40, logit_bias={banned: -100.0})
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens


@pytest.mark.parametrize("lagging", [False, True])
@pytest.mark.parametrize("sampling", [Sampling(), WARM], ids=["greedy", "sampled"])
def test_drafts_that_break_a_schema_leave_valid_json(target, sampling, lagging):
    fields = {"name": {"type": "string", "pattern": "^[a-z]{9}$"}, "good": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    schema["additionalProperties"] = False
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    options = {"grammar": grammar, "ignore_eos": False, "sampling": sampling}
    [expected], rig = plain(target, [PROMPT], 60, **options), Rig(lagging=lagging)
    engine = rig.pair(target, target, policy="ordinary")
    # One right draft, one that the schema may allow, and one that it cannot.
    letter, brace = target.tokenizer.encode("q{")
    rewrite_drafts(rig, lambda b: [*expected[b.start - len(PROMPT) :][:1], letter, brace])
    assert rig.answers([PROMPT], 60, **options) == [expected]
    assert expected[-1] == EOS
    jsonschema.validate(json.loads(target.tokenizer.decode(expected[:-1])), schema)
    assert engine.stats.accepted_tokens > 5


def test_two_targets_with_the_same_ids_are_kept_apart(model, target):
    rig, prompts = Rig(), {"one": PROMPT, "two": PROMPT[::-1]}
    rig.add("drafter", target, lend="memory")
    engines = [rig.add(name, target, drafter=("drafter",), policy="hybrid") for name in prompts]
    rig.step(5)
    requests = {name: rig.submit(prompt, 40, name, key=7) for name, prompt in prompts.items()}
    rig.finish()
    for (name, prompt), engine in zip(prompts.items(), engines, strict=True):
        assert rig.tokens(requests[name]) == greedy_answer(model, prompt, 40)
        assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 20


@pytest.mark.parametrize("length", [20, 300], ids=["the answer", "the prompt"])
def test_what_outgrows_the_drafters_window_keeps_getting_drafts(length):
    # With a short sliding window, a drafter that sees the last tokens is perfect.
    model, rig = random_model("mistral", sliding_window=4), Rig()
    checkpoint, prompt = checkpoint_of(model), random_prompt(rig.rng, length)
    rig.add("drafter", checkpoint, lend="memory", max_model_len=64)
    engine = rig.add("target", checkpoint, drafter=("drafter",), policy="hybrid")
    request = rig.submit(prompt, 200, sampling=WARM)
    rig.finish()
    assert [rig.tokens(request)] == plain(checkpoint, [prompt], 200, sampling=WARM)
    assert sum(output.accepted for output in rig.outputs[request][-15:]) > 20
    assert engine.stats.accepted_tokens > 0.95 * engine.stats.draft_tokens


def test_the_drafter_sees_the_two_ends_of_a_long_prompt(target):
    rig, prompt = Rig(), random_prompt(random.Random(0), 400)
    rig.pair(target, target, policy="hybrid", draft_context_keep="0.1")
    rig.submit(prompt, 50)
    rig.step(3)
    [session] = rig.engines["drafter"].drafting.sequences()
    assert session.tokens[:40] == prompt[:20] + prompt[-20:]
    assert session.answer_start == 40


def test_a_draft_model_that_fails_costs_no_answer(model, target, monkeypatch, caplog):
    rig = Rig()
    engine = rig.add("target", target, draft=target, policy="ordinary")
    request = rig.submit(PROMPT, 40)
    rig.step(8)
    assert engine.stats.accepted_tokens > 0

    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.speculator._proposers[-1]._passes, "forward", fail)
    rig.finish()
    assert rig.tokens(request) == greedy_answer(model, PROMPT, 40)
    assert caplog.text.count("The draft model failed") == 1


tokens = st.lists(st.integers(0, 300), max_size=20)
sampling = st.builds(
    Sampling,
    st.sampled_from([0, 1e-9, 1, 1e6]),
    st.sampled_from([0, 1, 2**31 - 1]),
    st.sampled_from([1e-300, 1]),
    st.sampled_from([0, 1e-300, 1]),
    st.sampled_from([0, 2**63 - 1]),
)
opening = st.builds(
    wire.Open, st.integers(0, 2), tokens.filter(len), st.sampled_from([1 - 2**30, 0, 2**30 - 1]),
    sampling,
)  # fmt: skip
update = st.tuples(tokens, st.lists(st.integers(-1, 300), max_size=16))
ask = st.tuples(
    st.lists(opening, max_size=2),
    st.dictionaries(st.integers(0, 2), update),
    st.fixed_dictionaries({"length": st.integers(0, 17), "outcomes": st.integers(1, 16)}),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(ask, st.integers(0, 2)), max_size=12), st.booleans())
def test_no_asks_disturb_a_drafters_own_users(model, target, script, lagging):
    rig = Rig(lagging=lagging)
    engine = rig.add("drafter", target, 16, lend="memory", lend_kv_share=1.0, max_model_len=80)
    welcome = engine.lender._welcome
    rig.network.post("peer", "drafter", wire.Hello(welcome.version, "", welcome.fingerprint))
    request, sent = rig.submit(PROMPT, 50, "drafter"), {}
    for number, ((opens, updates, wanted), steps) in enumerate(script, 1):
        for each in opens:
            sent.setdefault(each.session, len(each.tokens))
        sizes = [(n, sent.get(n, 0), len(new), len(more)) for n, (new, more) in updates.items()]
        texts = TokenRows.of([new + pending for new, pending in updates.values()]).tokens
        arrays = Updates(*np.array(sizes, np.int64).reshape(-1, 4).T, texts)
        sent |= {n: start + new for n, start, new, _ in sizes if n in sent}
        rig.network.post("peer", "drafter", pack_ask(number, arrays, opens=opens, **wanted))
        rig.step(steps)
    rig.finish()
    assert rig.tokens(request) == greedy_answer(model, PROMPT, 50)
    rig.assert_nothing_leaked()
    for _, frame in rig.network.collect("peer"):
        wire.decode_for_target(frame)
