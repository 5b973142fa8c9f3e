"""The real vLLM, SGLang and llama.cpp lent through the bridge, with real weights."""

import itertools

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.rigs.gguf_file import write_gguf
from benchmarks.rigs.peer import Update, opening, peer_of
from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.models.checkpoint import open_checkpoint
from spectre.protocol.messages import UNKNOWN
from tests.support.engines.gpt2 import GPT2, write_gpt2
from tests.support.engines.servers import (
    ANSWER,
    PROMPTS,
    bridge,
    llama_server,
    stock,
    stream,
    text_of,
)
from tests.support.models import MEDIUM, SMALL, greedy_answer

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

FLOAT32 = "--dtype", "float32", "--max-model-len", 256, "--kv-cache-memory-bytes", 1 << 26
# Which drafts come in time is chance. The margin is three standard errors for so many of them.
ENOUGH_DRAFTS, SAMPLING_MARGIN = 50, 0.2
PRIORITIES = {
    "vllm": ["--scheduling-policy", "priority"],
    "sglang": ["--enable-priority-scheduling"],
}
LOGGED = {
    "vllm": ("the vLLM server", "priority -1"),
    "sglang": ("the SGLang server", "priority 1"),
    "llama": ("the llama.cpp server", "no priority"),
}


@pytest.fixture(scope="module")
def small():
    return open_checkpoint(SMALL)


@pytest.fixture(scope="module", params=list(LOGGED))
def server(request, small, tmp_path_factory):
    if (kind := request.param) == "llama":
        process = llama_server(write_gguf(small, tmp_path_factory.mktemp("gguf") / "small.gguf"))
    else:
        process = stock(kind, SMALL, engine_flags=PRIORITIES[kind])
    with process:
        process.kind = kind
        yield process.ready()


def test_the_bridge_knows_the_server_and_relays_its_greedy_tokens(server, small):
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    first, second = (small.tokenizer.encode(prompt) for prompt in PROMPTS[:2])
    truth = greedy_answer(model, first, 5)
    with bridge(server.url + "/v1", SMALL) as lent, peer_of(lent.link, small.hello) as peer:
        lent.ready()
        assert all(words in lent.log for words in LOGGED[server.kind])
        assert peer.greet().window > 100
        assert peer.open(opening(1, first), opening(2, second)) == [[], []]
        (one,), (two,) = peer.ask(Update(1, len(first)), Update(2, len(second)), length=2)
        assert (one.tokens, two.tokens) == (truth[:2], greedy_answer(model, second, 2))
        assert len(one.confidences) == 2
        [[ahead]] = peer.ask(Update(1, len(first), pending=truth[:2]), length=3)
        assert (ahead.passed, ahead.tokens) == (2, truth[2:])
        # A rollback, to an id that this model's table does not have.
        [[after]] = peer.ask(Update(1, len(first), [60_000]), length=1)
        assert after.tokens == greedy_answer(model, [*first, 0], 1)
        assert lent.metric("bridge_failed_calls_total") == 0


@pytest.fixture(scope="module")
def target_answers(small):
    """Prompts, each with the target's greedy answer."""
    model = AutoModelForCausalLM.from_pretrained(MEDIUM, dtype="float32")
    prompts = [small.tokenizer.encode(prompt) for prompt in PROMPTS]
    return [(prompt, greedy_answer(model, prompt, ANSWER)) for prompt in prompts]


def share_right(link, hello, target_answers):
    """How often a drafter's next draft is the target's token. No deadline can hide a reply."""
    right = 0
    with peer_of(link, hello) as peer:
        peer.greet()
        for session, (prompt, answer) in enumerate(target_answers):
            peer.open(opening(session, prompt))
            update = Update(session, len(prompt))
            for at, token in enumerate(answer):
                [branches] = peer.ask(update, length=1)
                right += [branch.tokens for branch in branches] == [[token]]
                update = Update(session, len(prompt) + at, [token])
            assert peer.ask(Update(session, 0)) == [UNKNOWN]  # which frees its place
    return right / (len(target_answers) * ANSWER)


@pytest.fixture(scope="module")
def share_with_lend(small, target_answers):
    link = f"tcp://127.0.0.1:{free_port()}"
    with Server(SMALL, "--lend", link, *FLOAT32) as drafter:
        drafter.ready()
        share = share_right(link, small.hello, target_answers)
    assert 0.5 < share < 1
    return share


def test_its_drafts_are_right_as_often_as_with_lend(server, small, target_answers, share_with_lend):
    with bridge(server.url, SMALL) as lent:
        share = share_right(lent.ready().link, small.hello, target_answers)
    assert share == pytest.approx(share_with_lend, abs=0.02)  # a near-tie may fall differently


def test_our_target_drafts_through_the_bridge(server, share_with_lend):
    # One draft a round, and patience: these servers are slow on a CPU.
    flags = "--policy", "ordinary", "--num-speculative-tokens", 1, "--breaker-misses", 1000
    with (
        bridge(server.url, SMALL) as lent,
        Server(MEDIUM, "--drafter", lent.link, *flags, *FLOAT32) as target,
    ):
        lent.kill()
        target.ready()
        cases = itertools.cycle([(each, text_of(stream(target, each))) for each in PROMPTS])
        lent.start()
        target.connected()

        def verified_enough():
            prompt, expected = next(cases)
            assert text_of(stream(target, prompt)) == expected
            return target.metric("spec_decode_num_draft_tokens_total") >= ENOUGH_DRAFTS

        wait_until(verified_enough, "enough drafts are verified", 600)
        wait_until(lambda: not target.metric("borrowed_sessions"), "the last round is counted")
        accepted = target.metric("spec_decode_num_accepted_tokens_total")
        verified = target.metric("spec_decode_num_draft_tokens_total")
        assert accepted / verified > share_with_lend - SAMPLING_MARGIN
        assert lent.metric("bridge_draft_tokens_total") >= verified
        assert text_of(stream(server, PROMPTS[0], 4))  # its own users are still served


def test_gpt2_drafts_for_a_target_of_another_family(small, target_answers, tmp_path):
    flags = "--policy", "ordinary", "--num-speculative-tokens", 1, "--breaker-misses", 1000
    with (
        llama_server(write_gpt2(tmp_path / "gpt2.gguf")) as server,
        bridge(server.url, GPT2, "--lend-tokenizer", MEDIUM) as lent,
        Server(MEDIUM, "--drafter", lent.link, *flags, *FLOAT32) as target,
    ):
        assert share_right(lent.ready().link, small.hello, target_answers) > 0.3
        target.connected()
        for prompt, (_, answer) in zip(PROMPTS, target_answers, strict=True):
            expected = small.tokenizer.decode(answer).partition(small.tokenizer.eos_token)[0]
            assert text_of(stream(target, prompt)) == expected
        assert target.metric("spec_decode_num_accepted_tokens_total") > 0
        assert lent.metric("bridge_failed_calls_total") == 0


def test_a_tokenizer_with_two_ids_swapped_is_refused(server, small, tmp_path):
    small.tokenizer.save_pretrained(tmp_path)
    file, ids = tmp_path / "tokenizer.json", small.tokenizer.convert_tokens_to_ids(["Ġcat", "Ġdog"])
    text = file.read_text()
    for word, old, new in zip(("Ġcat", "Ġdog"), ids, reversed(ids), strict=True):
        text = text.replace(f'"{word}": {old},', f'"{word}": {new},')
    file.write_text(text)
    with bridge(server.url, tmp_path) as lent:
        assert lent.process.wait(120) == 1
        assert f"its id {min(ids)} is not" in lent.log
