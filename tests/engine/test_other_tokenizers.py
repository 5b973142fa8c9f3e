"""Real engines whose tokenizers differ, a little or wholly."""

import itertools
import random

import pytest
import torch

from benchmarks.rigs.peer import Update, ask_of, opening
from spectre.engine.build import build_engine
from spectre.errors import SetupError
from spectre.settings import Settings
from spectre.speculation.drafter.branches import to_lists
from tests.support.families import TEXT, family, shuffled, with_added
from tests.support.models import checkpoint_of, random_model, random_prompt
from tests.support.network import Weather
from tests.support.rig import Rig

PROMPTS = [random_prompt(random.Random(length), length) for length in (5, 130)]
COUNT = 24


def plain(target, prompts=PROMPTS, **options):
    rig = Rig()
    rig.add("target", target)
    return rig.answers(prompts, COUNT, **options)


def saved(checkpoint, folder):
    checkpoint.tokenizer.save_pretrained(folder)
    return (str(folder),)


@pytest.fixture(scope="module")
def twins():
    """A target with no padded ids, the same model with its ids shuffled, and their answers."""
    model = random_model(vocab_size=257)
    other, tokenizer = shuffled(model)
    target = checkpoint_of(model)
    return target, checkpoint_of(other, "shuffled", tokenizer=tokenizer), plain(target)


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid"])
def test_one_drafter_lends_with_and_without_translation_at_once(twins, policy, tmp_path):
    (target, drafter, expected), rig = twins, Rig()
    rig.add("drafter", drafter, lend="memory", lend_tokenizer=saved(target, tmp_path))
    models = {"translated": target, "same": drafter}
    for name, checkpoint in models.items():
        rig.add(name, checkpoint, drafter=("drafter",), policy=policy)
    rig.step(5)
    requests = [rig.submit(prompt, COUNT, on=name) for name in models for prompt in PROMPTS]
    rig.finish()
    assert list(map(rig.tokens, requests[:2])) == expected
    for name in models:
        stats = rig.engines[name].stats
        assert stats.accepted_tokens > max(0.9 * stats.draft_tokens, COUNT / 2)
    rig.assert_nothing_leaked()


def test_a_private_drafter_needs_no_flag(twins):
    (target, drafter, expected), rig = twins, Rig()
    stats = rig.add("target", target, draft=drafter, policy="ordinary").stats
    assert rig.answers(PROMPTS, COUNT) == expected
    assert stats.accepted_tokens > max(0.9 * stats.draft_tokens, COUNT / 2)


@pytest.mark.parametrize("names", [("headers", "inst"), ("plain", "chatml")])
def test_another_family_changes_no_answer_on_a_bad_link_and_in_a_short_window(names, tmp_path):
    target, drafter = (
        checkpoint_of(random_model(vocab_size=420), name, tokenizer=family(name)) for name in names
    )
    prompts = [target.tokenizer.encode(text) for text in (TEXT, "😀")]
    rig = Rig(weather=Weather(drop=0.02, repeat=0.05, jitter=0.002), lagging=True)
    others = saved(target, tmp_path)
    rig.add("drafter", drafter, lend="memory", lend_tokenizer=others, max_model_len=128)
    stats = rig.add("target", target, drafter=("drafter",), policy="hybrid").stats
    rig.step(20)
    assert rig.answers(prompts, COUNT) == plain(target, prompts)
    assert stats.draft_tokens > 0
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("lagging", [False, True])
def test_the_kv_follows_a_tail_that_changes(lagging, tmp_path, seed=0):
    """Every branch is what transformers would draft after the session's tokens as they are now."""
    model, rng, rig = random_model(vocab_size=420), random.Random(seed), Rig(seed, lagging=lagging)
    drafter = checkpoint_of(model, tokenizer=family("headers"))
    target = checkpoint_of(model, tokenizer=family("inst"))
    engine = rig.add("drafter", drafter, lend="memory", lend_tokenizer=saved(target, tmp_path))
    answer, checked = engine.lender.answer, []

    def checking(job, drafted):
        table = engine.lender.table
        for row, branches in zip(drafted.sessions, to_lists(drafted), strict=True):
            for passed, (guess, *drafts), _ in branches if table.job[row] == job.serial else ():
                before = table.text(row)[: table.committed[row] + passed]
                logits = model(torch.tensor([[*before, guess, *drafts]])).logits[0]
                checked.append(drafts == logits[len(before) : -1].argmax(1).tolist())
        answer(job, drafted)

    engine.lender.answer = checking
    rig.network.post("target", "drafter", target.hello)
    tokens, rounds = target.tokenizer.encode(TEXT * 2), itertools.count(1)
    for session in range(2):  # the second finds the first one's pages in the prefix cache
        start = end = 150 * session + 1
        first = ask_of(next(rounds), opens=[opening(session, tokens[:end])])
        rig.network.post("target", "drafter", first)
        while end < len(tokens):
            update = Update(session, start, tokens[start:end], tokens[end : end + rng.randrange(4)])
            ask = ask_of(next(rounds), update, length=3, outcomes=rng.choice([1, 4]))
            rig.network.post("target", "drafter", ask)
            rig.step(rng.randrange(3))  # some jobs are replaced before they are done
            start, end = end, end + rng.randrange(1, 12)
    assert len(checked) > 30
    assert all(checked)
    rig.assert_nothing_leaked()


@pytest.mark.parametrize("private", [False, True])
def test_added_tokens_past_the_drafters_table_do_not_stop_it(private):
    added = [f"<added {index}>" for index in range(20)]
    target = checkpoint_of(random_model(vocab_size=276), tokenizer=with_added(*added))
    drafter, rig = checkpoint_of(random_model(vocab_size=257), "drafter"), Rig()
    if private:
        engine = rig.add("target", target, draft=drafter, policy="ordinary")
    else:
        engine = rig.pair(target, drafter, policy="ordinary")
    prompts, bias = [[5, 275, 256, 270]], {275: 3.0}
    assert rig.answers(prompts, COUNT, logit_bias=bias) == plain(target, prompts, logit_bias=bias)
    assert engine.stats.draft_tokens > COUNT / 2


def test_a_tokenizer_that_cannot_be_read_is_named_before_any_weights_load(target, tmp_path):
    settings = Settings("tiny", lend="tcp://127.0.0.1:1", lend_tokenizer=(str(tmp_path),))
    with pytest.raises(SetupError, match=f"Cannot read the tokenizer of {tmp_path}"):
        build_engine(settings, target)
