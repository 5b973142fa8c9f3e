"""A lender between two tokenizers. The tests play both the target and the drafter's engine."""

import itertools
import math
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.rigs.peer import Update, ask_of, opening, results_of
from spectre.errors import SetupError
from spectre.models.checkpoint import hello_of
from spectre.models.codecs import codec_of, lent_tokenizers
from spectre.protocol import messages as wire
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.drafter.branches import Branch, to_arrays
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.drafter.sessions import SESSION_MARGIN
from spectre.speculation.drafter.translating import BYTES_PER_TICK, NARROWED_SECONDS
from tests.support.families import FAMILIES, TEXT, family, with_added

VERSION = wire.PROTOCOL_VERSION
PAIRS = list(itertools.permutations(FAMILIES, 2))
CHAT = [
    {"role": "system", "content": "Count the steps."},
    {"role": "user", "content": "The keeper counted 37"},
    {"role": "assistant", "content": "Le café 😀"},
    {"role": "user", "content": "and the other steps"},
]


@cache
def lent(target, drafter):
    own = family(drafter)
    return lent_tokenizers(hello_of(drafter, own), own, {target: family(target)})


def welcome_of(hello, window=1000):
    return wire.Welcome(
        VERSION, "", hello.fingerprint, window, base_fingerprint=hello.base_fingerprint
    )


class Pair:
    """One session of a target that tells only its own fingerprint."""

    def __init__(self, target, drafter, window=1 << 20, kv_tokens=1 << 22):
        [other] = others = lent(target, drafter)
        self.target, self.drafter = other.translator.target, other.translator.drafter
        self.lender = Lender(
            wire.Welcome(VERSION, "", "own", window), Terms(), 4, kv_tokens, others
        )
        self.hello = wire.Hello(VERSION, target, other.hello.fingerprint)
        self.now, self._sent, self._ids = 0.0, 0, itertools.count(1)
        assert self.greet().fingerprint == self.hello.fingerprint

    def send(self, message):
        self.lender.receive(b"peer", "", wire.encode(message), self.now)

    def heard(self):
        messages = self.lender.take_messages(self.now)
        return [wire.decode_for_target(wire.encode(message)) for _, message in messages]

    def greet(self):
        self.send(self.hello)
        return self.heard()[-1]

    def ask(self, tokens, length=0, pending=(), outcomes=1):
        """The first call opens the session. Many tokens take several asks."""
        if not self._sent:
            sampling = wire.Sampling(1.0, key=5)
            self.send(wire.Ask(next(self._ids), opens=[wire.Open(1, tokens, 0, sampling)]))
            self._sent, tokens = len(tokens), []
        most = wire.MAX_ASK_TOKENS - len(pending)
        for at in range(0, max(len(tokens), bool(length)), most):
            update = Update(1, self._sent, tokens[at : at + most], pending)
            self.send(ask_of(next(self._ids), update, length=length, outcomes=outcomes))
            self._sent += len(update.committed)
        self.ticks = 0
        while not (jobs := self.lender.take_jobs()) and not self.lender.has_messages:
            self.now, self.ticks = self.now + 0.05, self.ticks + 1
            self.lender.tick(self.now)
        [self.job] = jobs or [None]

    @property
    def context(self):
        return self.lender.table.text(self.job.rows[0])

    @property
    def pending(self):
        """How many of the drafter's tokens the pending drafts come to."""
        table = self.lender.table
        return int((table.trunk - table.committed)[self.job.rows[0]])

    def reply(self, *branches):
        self.lender.answer(self.job, to_arrays(self.job.rows, [branches]))
        return results_of(self.heard()[-1])[1]

    def answer(self, tokens, confidences=()):
        return self.reply(Branch(self.pending, tokens, list(confidences)))


@pytest.mark.parametrize("at_once", [1, 1000])
@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_the_drafter_reads_the_tokens_that_its_own_tokenizer_gives(target, drafter, at_once):
    pair, tokens = Pair(target, drafter), family(target).encode(TEXT * 3)
    pair.ask(tokens[:3])
    for at in range(3, len(tokens), at_once):
        pair.ask(tokens[at : at + at_once])
    assert pair.context == family(drafter).encode(TEXT * 3)
    assert pair.lender.table.open[0].sampling == wire.Sampling()


@pytest.mark.parametrize("at_once", [1, 1000])
@pytest.mark.parametrize(("target", "drafter"), list(itertools.permutations(FAMILIES[:3], 2)))
def test_chat_markers_become_the_drafters_own(target, drafter, at_once):
    chat = CHAT[1:] if "inst" in (target, drafter) else CHAT
    chat = [*chat, {"role": "assistant", "content": "The other"}]

    def unfinished(name, chat):
        own = family(name)
        text = own.apply_chat_template(chat, continue_final_message=True, tokenize=False)
        return own.encode(text, add_special_tokens=False)

    pair, tokens, first = Pair(target, drafter), unfinished(target, chat), 16
    pair.ask(tokens[:first])
    for at in range(first, len(tokens), at_once):
        pair.ask(tokens[at : at + at_once])
    assert pair.context == unfinished(drafter, chat)


@pytest.mark.parametrize(
    ("drafter", "expected"),
    [
        ("plain", "<s> Count the steps.\n\nUser: The keeper counted 37\n\nAssistant: No"),
        ("inst", "<s>[INST] Count the steps.\n\nThe keeper counted 37 [/INST] No"),
    ],
)
def test_a_role_that_the_drafter_lacks_is_written_plainly(drafter, expected):
    pair, target = Pair("chatml", drafter), family("chatml")
    prompt = target.apply_chat_template(CHAT[:2], add_generation_prompt=True, tokenize=False)
    pair.ask(target.encode(prompt + "No"))
    assert pair.drafter.spell(pair.context).decode() == expected


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_a_drafter_that_knows_the_text_drafts_the_targets_tokens(target, drafter, ahead):
    """From every place, also those within a character or within one of the drafter's tokens."""
    pair, truth = Pair(target, drafter), family(target).encode(TEXT * 2)
    whole = pair.drafter.spell(family(drafter).encode(TEXT * 2))
    pair.ask(truth[:3])
    for at in range(4, len(truth) // 2):
        pending = truth[at : at + 2] if ahead else []
        pair.ask(truth[at - 1 : at], 2 + ahead, pending)
        read = pair.drafter.spell(pair.context)
        assert whole.startswith(read)
        [branch] = pair.answer(pair.drafter.encode(whole[len(read) :][:60]))
        assert branch.passed == len(pending)
        assert pending + branch.tokens == truth[at : at + 3 * ahead + 2]


def test_white_space_that_the_drafter_would_join_to_what_follows_is_held_back():
    pair = Pair("inst", "headers")
    assert family("headers").tokenize("):\n    for")[1] == "ĊĠĠĠ"
    for text, drafts in ((b"\n    for", b"    for"), (b" pass", None)):
        pair.ask(family("inst").encode("def count(steps):\n") if drafts else [], 8)
        assert pair.drafter.spell(pair.context).endswith(b"):")
        branches = pair.answer(pair.drafter.encode(text))
        assert [pair.target.spell(each.tokens) for each in branches] == [drafts] * bool(drafts)


def test_the_end_of_a_turn_is_the_targets_and_nothing_follows_it():
    pair = Pair("chatml", "headers")
    pair.ask(family("chatml").encode("The keeper"), 8)
    [branch] = pair.answer(pair.drafter.encode(b".<|eot|><|head|>user"))
    assert branch.tokens == family("chatml").encode(".<|im_end|>")


@pytest.mark.parametrize(("target", "drafter"), [("chatml", "headers"), ("headers", "chatml")])
def test_the_confidences_of_a_text_have_the_same_product_in_both_tokenizers(target, drafter):
    pair = Pair(target, drafter)
    pair.ask(family(target).encode("The keeper of the"), 16)
    tokens = pair.drafter.encode(b" lighthouse counted")
    confidence = 229 / TOP_SCORE
    [branch] = pair.answer(tokens, [confidence] * len(tokens))
    assert len(branch.confidences) == len(branch.tokens) != len(tokens)
    rounding = len(branch.tokens) / TOP_SCORE  # each confidence is sent as one byte
    assert math.prod(branch.confidences) == pytest.approx(confidence ** len(tokens), rel=rounding)


def test_a_drafter_with_shorter_tokens_learns_to_take_more_steps():
    pair, steps = Pair("headers", "chatml"), []
    for _ in range(4):
        pair.ask(family("headers").encode("The keeper of the"), 3)
        steps.append(pair.job.length)
        pair.answer(pair.drafter.encode(b" lighthouse counted"))
    assert steps[0] == 3 < steps[-1]


def test_outcomes_are_found_again_in_the_targets_tokens():
    pair, encode = Pair("chatml", "inst"), family("chatml").encode
    pending = encode(" steps,")
    pair.ask(encode("The other"), 16, pending, outcomes=4)
    own = pair.pending
    texts = [
        (own, b" and then"),
        (own - 1, b".\n\ndef count"),
        (own - 1, b". The"),
        (0, b" of the"),
    ]
    branches = pair.reply(*(Branch(kept, pair.drafter.encode(text), []) for kept, text in texts))
    assert [pending[: branch.passed] + branch.tokens for branch in branches] == [
        encode(text) for text in (" steps, and then", " steps.\n\ndef count", " of the")
    ]
    assert [branch.passed for branch in branches] == [len(pending), len(pending) - 1, 0]


def test_the_sessions_of_an_ask_share_one_job_and_one_reply():
    pair, encode = Pair("chatml", "inst"), family("chatml").encode
    prompts = {1: encode("The keeper"), 2: encode("The other")}
    pair.send(wire.Ask(1, opens=[opening(*each) for each in prompts.items()]))
    pair.send(ask_of(2, *(Update(key, len(own)) for key, own in prompts.items()), length=8))
    [job], texts = pair.lender.take_jobs(), [" of the", " steps"]
    branches = [[Branch(0, pair.drafter.encode(text.encode()), [])] for text in texts]
    pair.lender.answer(job, to_arrays(job.rows, branches))
    [reply] = pair.heard()
    assert [own[0].tokens for own in results_of(reply).values()] == list(map(encode, texts))


@pytest.mark.parametrize("text", [TEXT, " ", "😀"], ids=["text", "spaces", "bytes"])
def test_a_long_prompt_takes_many_ticks_and_then_a_round_encodes_only_a_tail(text, monkeypatch):
    pair, sizes = Pair("chatml", "inst"), []
    encode = pair.drafter.encode
    monkeypatch.setitem(vars(pair.drafter), "encode", lambda x: sizes.append(len(x)) or encode(x))
    prompt = text * (4 * BYTES_PER_TICK // len(text.encode()))
    pair.ask(family("chatml").encode(prompt + "."))
    assert pair.ticks >= 4
    assert pair.drafter.spell(pair.context).decode() == f"<s> {prompt}."
    sizes.clear()
    for token in family("chatml").encode(TEXT):
        pair.ask([token], 3)
    assert max(sizes) < 128


def test_limits_count_the_drafters_tokens():
    tokens, needed = (family(name).encode(TEXT) for name in ("headers", "chatml"))
    pair = Pair("headers", "chatml")
    pair.ask(tokens)
    assert pair.lender.peers[b"peer"].tokens == len(needed) + SESSION_MARGIN

    window = (len(tokens) + len(needed)) // 2
    pair = Pair("headers", "chatml", window)
    pair.ask(tokens)
    narrower, drafts = pair.heard()
    assert drafts.ended == [wire.Ended(1, wire.TOO_LONG)]
    assert pair.lender.peers[b"peer"].tokens == 0
    assert len(tokens) / 2 < narrower.window == pair.greet().window < len(tokens)
    pair.now += NARROWED_SECONDS
    assert pair.greet().window == window


any_id = st.integers(0, 420) | st.just(2**31 - 1)


@settings(max_examples=60)
@given(st.sampled_from(PAIRS), st.data())
def test_any_ids_from_either_side_give_a_well_formed_reply(names, data):
    pair = Pair(*names)
    for _ in range(3):
        tokens = data.draw(st.lists(any_id, min_size=1, max_size=80))
        pending, length = data.draw(st.lists(any_id, max_size=16)), data.draw(st.integers(1, 17))
        pair.ask(tokens, length, pending)
        if not pair.job:
            assert results_of(pair.heard()[-1]) == {1: []}
            continue
        pair.heard()
        assert pair.job.length <= 1 + wire.MAX_DEPTH
        for branch in pair.answer(data.draw(st.lists(any_id, min_size=1, max_size=17))):
            assert 0 < len(branch.tokens) <= length
            assert 0 <= branch.passed <= len(pending)


def greeted(drafter, hello, targets=None):
    own = hello_of("drafter", drafter)
    lender = Lender(welcome_of(own), Terms(), 4, 999, lent_tokenizers(own, drafter, targets or {}))
    lender.receive(b"peer", "", wire.encode(hello), 0)
    return lender.take_messages(0)[0][1], lender.peers.get(b"peer")


@pytest.mark.parametrize("added", [("</s>", "<think>", "</think>"), ("<｜end▁of▁sentence｜>",)])
def test_tokenizers_that_differ_in_added_tokens_pair_with_no_translation(added):
    drafter, target = with_added("</s>"), with_added(*added)
    hello = hello_of("target", target)
    terse = wire.Hello(VERSION, "target", hello.fingerprint)
    for welcome, peer in (greeted(drafter, hello), greeted(drafter, terse, {"it": target})):
        assert (welcome.fingerprint, peer.translator) == (hello.fingerprint, None)
    refusal, peer = greeted(drafter, terse)
    assert ("--lend-tokenizer" in refusal.reason, peer) == (True, None)


def test_a_target_that_nearly_matches_a_lent_tokenizer_is_translated():
    hello = hello_of("target", with_added("</s>", "<think>"))
    welcome, peer = greeted(family("inst"), hello, {"older": with_added("</s>")})
    assert welcome.fingerprint == hello.fingerprint
    assert peer.translator.target.markers.end == b"</s>"


def test_a_refusal_with_the_longest_names_is_well_formed():
    reason = wire.mismatch(
        wire.Hello(VERSION, "é" * 512, "a"), wire.Welcome(VERSION, "é" * 512, "b")
    )
    assert wire.decode_for_target(wire.encode(wire.Refuse(reason))).reason == reason


def test_a_unigram_vocabulary_skips_what_it_cannot_write():
    backend = Tokenizer(
        models.Unigram([(piece, -1.0) for piece in ("▁", "a", "▁a", *"0123456789")])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    codec = codec_of("unigram", PreTrainedTokenizerFast(tokenizer_object=backend))
    assert (codec.markers.start, codec.encode(b"a a"), codec.encode(b"z\xff")) == (b" ", [1, 2], [])


def test_a_tokenizer_of_another_kind_is_refused_by_name():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    with pytest.raises(SetupError, match="bert: it is neither byte-level nor SentencePiece"):
        codec_of("bert", PreTrainedTokenizerFast(tokenizer_object=backend))
