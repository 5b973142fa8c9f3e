"""From a request's body to its choices, with the engine's outputs written out by the test."""

import asyncio
import itertools
import re

import pytest

from spectre.engine.commands import Abort, Output, Ready, Score, Start
from spectre.engine.process.client import OutputStream
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.dialects.shapes.choices import ChoiceShaper
from spectre.serving.errors import ApiError
from spectre.serving.generation.choices import Choices
from spectre.serving.generation.vocabulary import SLICE
from spectre.settings import Settings
from tests.support.models import EOS, TEMPLATE, VOCAB, byte_tokenizer, checkpoint_of
from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.taught import ADD, TOOLS, tokenizer_for

WINDOW = 131_072
ASK = {"messages": [{"role": "user", "content": "Hi"}]}
SCORE = Score(-1.0, [], [])


@pytest.fixture
def prepare(model):
    def prepare(tokenizer, settings=None, **fields):
        checkpoint = checkpoint_of(model, tokenizer=tokenizer)
        prompter = Prompter(settings or Settings("tiny"), checkpoint, Ready(WINDOW, VOCAB))
        body = (ChatRequest if "messages" in fields else CompletionRequest).model_validate(fields)
        return prompter.prepare(body, itertools.count().__next__)

    return prepare


class ScriptedEngine:
    def __init__(self, outputs):
        self._outputs, self.sent = outputs, []

    def open(self, submits):
        stream = OutputStream(self, {submit.id for submit in submits})
        for output in self._outputs:
            stream.queue.put_nowait(output)
        return stream

    def forget(self, _):
        return True

    def send(self, command):
        self.sent.append(command)


def choices_from(prepared, outputs):
    async def read():
        choices = Choices(prepared, ScriptedEngine(outputs))
        while choices.unfinished:
            await choices.next()
        return [
            ChoiceShaper(prepared).choice(each, each.take())
            for each in choices.transcripts.values()
        ]

    return asyncio.run(read())


def answer(prepared, tokens, finish="length"):
    [submit] = prepared.submits
    start = Start(0, 0, [SCORE] * (len(submit.prompt) - 1) * (submit.prompt_logprobs is not None))
    scores = None if submit.logprobs is None else [SCORE] * len(tokens)
    return choices_from(prepared, [Output(0, tokens, 0, finish, scores=scores, start=start)])[0]


@pytest.mark.parametrize(
    ("stop", "written", "text", "finish"),
    [
        ("</s>", "a</s>b", "a", "stop"),
        ("\n</s>b", "a\n</s>bc", "a", "stop"),
        ("</s>b", "a</s>c</s>", "ac", "length"),
        ("/s", "a</s>b", "ab", "length"),
        ("ab", "ca</s>b", "c", "stop"),
    ],
)
def test_a_stop_matches_a_special_token_whole_or_not_at_all(prepare, stop, written, text, finish):
    tokenizer = byte_tokenizer()
    choice = answer(prepare(tokenizer, prompt="x", stop=stop), tokenizer.encode(written))
    assert (choice["text"], choice["finish_reason"]) == (text, finish)


def test_the_engine_is_told_which_answers_a_stop_string_finished_and_how_long_they_are(prepare):
    tokenizer = byte_tokenizer()
    engine = ScriptedEngine([Output(0, tokenizer.encode("abc!de"), start=Start(0, 0))])
    choices = Choices(prepare(tokenizer, prompt="x", stop="!", n=2), engine)
    asyncio.run(choices.next())
    choices.close()
    assert engine.sent == [Abort(0, answer_tokens=4), Abort(1, answer_tokens=None)]


@pytest.mark.parametrize("prompt", ["a", "a 你好", "a\ufffd", "a" + "</s>" * 9])
def test_a_sentencepiece_answer_keeps_its_spaces(prepare, prompt):
    tokenizer = sentencepiece_tokenizer()
    word, end = tokenizer.convert_tokens_to_ids(["▁a", "</s>"])
    assert answer(prepare(tokenizer, prompt=prompt), [word, *[end] * 40, word])["text"] == " a a"


def test_a_continued_message_keeps_its_first_space_and_its_open_thought(prepare):
    def continued(tokenizer, begun, tokens):
        messages = [*ASK["messages"], {"role": "assistant", "content": begun}]
        return answer(prepare(tokenizer, messages=messages, continue_final_message=True), tokens)

    pieces = sentencepiece_tokenizer()
    pieces.chat_template = TEMPLATE
    assert (
        continued(pieces, "b", [pieces.convert_tokens_to_ids("▁a")])["message"]["content"] == " a"
    )
    qwen = tokenizer_for("qwen")
    message = continued(qwen, "<think>So", qwen.encode(" yes</think>Yes"))["message"]
    assert (message["reasoning"], message["content"]) == (" yes", "Yes")


def test_a_character_that_is_cut_short_garbles_no_other(prepare):
    tokenizer = sentencepiece_tokenizer()
    tokens = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "你好".encode()[:4]])
    assert answer(prepare(tokenizer, prompt="a"), tokens)["text"] == "你\ufffd"


def test_sentencepiece_offsets_point_into_the_echoed_text(prepare):
    tokenizer, options = sentencepiece_tokenizer(), {"echo": True, "logprobs": 0}
    word = tokenizer.convert_tokens_to_ids("▁a")
    choice = answer(prepare(tokenizer, prompt="a é</s>b", **options), [word])
    scores = choice["logprobs"]
    assert choice["text"] == "a é</s>b a"
    assert scores["tokens"] == [
        "<s>",
        " a",
        " ",
        r"bytes:\xc3",
        r"bytes:\xa9",
        "</s>",
        " ",
        "b",
        " a",
    ]
    assert scores["text_offset"] == [0, 0, 1, 2, 2, 3, 7, 7, 8]
    from_ids = answer(prepare(tokenizer, prompt=tokenizer.encode("a b"), **options), [word])
    assert from_ids["text"] == "<s> a b a"
    assert from_ids["logprobs"]["text_offset"] == [0, 3, 5, 6, 7]


def test_a_byte_token_does_not_replace_the_score_of_its_twin(prepare):
    tokenizer = sentencepiece_tokenizer()
    top = tokenizer.convert_tokens_to_ids(["b", "▁", "<0x20>", "<0x0A>"])
    output = Output(0, top[:1], 0, "length", scores=[Score(-1, top, [-1, -2, -3, -4])])
    [choice] = choices_from(prepare(tokenizer, prompt="a", logprobs=4), [output])
    assert choice["logprobs"]["top_logprobs"] == [{"b": -1, " ": -2, r"bytes:\x20": -3, "\n": -4}]


def test_a_prompt_is_scored_once_even_if_its_first_choice_is_the_last_to_start(prepare):
    prepared = prepare(byte_tokenizer(), prompt=["ab", "cd"], n=2, echo=True, logprobs=0)
    assert [submit.prompt_logprobs for submit in prepared.submits] == [0, None, 0, None]
    assert {submit.group for submit in prepared.submits} == {0}
    starts = [Start(0, 0, [Score(-2, [], [])]), Start(0, 0), Start(0, 0, [Score(-3, [], [])])]
    outputs = [
        Output(at, [64], 0, "length", scores=[SCORE], start=start)
        for at, start in enumerate([*starts, Start(0, 0)])
    ]
    choices = choices_from(prepared, outputs[::-1])
    found = [(choice["text"], choice["logprobs"]["token_logprobs"]) for choice in choices]
    assert found == [("aba", [None, -2, -1])] * 2 + [("cda", [None, -3, -1])] * 2


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize(
    ("written", "ended", "expected"),
    [
        (f"Hm.\n{ADD}", True, ("Hm.", None, ["add"], "tool_calls")),
        (f"Hm.\n{ADD}", False, (f"Hm.\n{ADD}", None, [], "length")),
        (f"Maybe\n{ADD}\n</think>No.", True, (f"Maybe\n{ADD}", "No.", [], "stop")),
        ("Use <tool_call> tags", True, ("Use <tool_call> tags", None, [], "stop")),
        (f"Hm.</think>{ADD[:-17]}", True, ("Hm.", None, ["add"], "stop")),
    ],
)
def test_a_call_in_a_thought_counts_only_if_the_model_ends_there(
    prepare, tags, written, ended, expected
):
    tokenizer = tokenizer_for("qwen", tags)
    tokens = tokenizer.encode(f"<think>\n{written}") + [EOS] * ended
    choice = answer(prepare(tokenizer, **ASK, tools=TOOLS), tokens, "stop" if ended else "length")
    message = choice["message"]
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    assert (message["reasoning"], message["content"], names, choice["finish_reason"]) == expected


def test_special_think_tags_stay_in_content_that_is_not_split(prepare):
    tokenizer, text = tokenizer_for("qwen", tags=False), "<think>So.</think>Yes"
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    prepared = prepare(tokenizer, Settings("tiny", split_reasoning=False), **ASK)
    assert answer(prepared, tokenizer.encode(text))["message"]["content"] == text


def test_an_engines_error_is_not_blamed_on_the_request(prepare):
    overflow = Output(0, [], finish="error", error="The logits overflowed float16")
    with pytest.raises(ApiError, match=r"^The logits overflowed float16$") as caught:
        choices_from(prepare(byte_tokenizer(), prompt="a", echo=True), [overflow])
    assert (caught.value.status, caught.value.param) == (500, None)


def test_an_overlong_prompt_is_refused_with_little_of_it_tokenised(prepare):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["=" * 100])  # so that the text's length alone proves nothing
    with pytest.raises(ApiError, match=rf"at least \d+ tokens.*{WINDOW}") as caught:
        prepare(tokenizer, prompt="word " * 1_600_000)
    counted = int(re.search(r"\d+", str(caught.value))[0])
    assert WINDOW <= counted < WINDOW + SLICE
    [fits] = prepare(tokenizer, prompt="=" * 600_000 + "a" * (WINDOW - 6001)).submits
    assert len(fits.prompt) == WINDOW - 1
