"""The fields that vLLM's batch and training clients send, with the engine's outputs scripted."""

import asyncio
import itertools
import json

import pytest

from spectre.engine.commands import Output, Ready, Score, Start
from spectre.serving import limits
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.dialects.shapes.choices import ChoicesWriter
from spectre.serving.errors import ApiError
from spectre.serving.generation.choices import Choices
from spectre.serving.http.bodies import parse
from spectre.settings import Settings
from tests.serving.test_choices import ASK, ScriptedEngine
from tests.support.models import VOCAB, byte_tokenizer, checkpoint_of
from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.taught import TOOLS, tokenizer_for

BYTES = byte_tokenizer()
A, B, C = BYTES.encode("abc")


@pytest.fixture
def prepare(model):
    def prepare(tokenizer=BYTES, window=131_072, **fields):
        checkpoint = checkpoint_of(model, tokenizer=tokenizer)
        prompter = Prompter(Settings("tiny"), checkpoint, Ready(window, VOCAB))
        schema = ChatRequest if "messages" in fields else CompletionRequest
        body = parse(json.dumps(fields).encode(), schema)
        return body, prompter.prepare(body, itertools.count().__next__)

    return prepare


def respond(body, prepared, outputs):
    """The whole response, or the chunks of a stream."""

    async def write():
        choices = Choices(prepared, ScriptedEngine(outputs))
        writer, written = ChoicesWriter(body, prepared, "tiny", "1"), []
        while choices.unfinished:
            transcript, _ = await choices.next()
            if body.stream or transcript.finish:
                written.append(writer.write(transcript, transcript.take()))
        if body.stream:
            return [json.loads(chunk.removeprefix(b"data: ")) for chunk in written]
        return json.loads(writer.end(choices.usage))

    return asyncio.run(write())


def one_by_one(tokens, finish):
    outputs = [Output(0, [token]) for token in tokens]
    outputs[0].start, outputs[-1].finish = Start(0, 0), finish
    return outputs


@pytest.mark.parametrize(
    ("fields", "written", "finish", "text"),
    [
        ({"skip_special_tokens": False}, "a</s>b</s>", "stop", "a</s>b"),
        ({"skip_special_tokens": False, "stop": "/s"}, "a</s>b", "length", "a<"),
        ({"include_stop_str_in_output": True}, "a</s>", "stop", "a"),
        ({"include_stop_str_in_output": True, "stop_token_ids": [B]}, "ab", "stop", "ab"),
        ({"include_stop_str_in_output": True, "stop": ["é!", "z"]}, "aé!c", "length", "aé!"),
        ({"include_stop_str_in_output": True, "stop": "b</s>"}, "ab</s>c", "length", "ab"),
        (
            {"include_stop_str_in_output": True, "skip_special_tokens": False},
            "a</s>",
            "stop",
            "a</s>",
        ),
    ],
)
def test_special_tokens_and_stops_are_shown_on_request(prepare, fields, written, finish, text):
    tokens = BYTES.encode(written)
    at_once = [Output(0, tokens, 0, finish, start=Start(0, 0))]
    assert respond(*prepare(prompt="x", **fields), at_once)["choices"][0]["text"] == text
    chunks = respond(*prepare(prompt="x", stream=True, **fields), one_by_one(tokens, finish))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_the_stop_that_is_shown_is_the_one_that_ends_first(prepare):
    (tokenizer := byte_tokenizer()).add_tokens(["abcd"])
    request = prepare(tokenizer, prompt="x", stop=["abc", "b"], include_stop_str_in_output=True)
    response = respond(*request, one_by_one(tokenizer.encode("abcd"), "length"))
    assert response["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("family", "written", "reasoning"),
    [
        ("qwen", '<think>So</think><tool_call>{"name": "add", "arguments": {}}</tool_call>', "So"),
        ("llama", '<|python_tag|>{"name": "add", "parameters": {}}', None),
    ],
)
def test_thoughts_and_calls_are_still_parsed_if_special_tokens_are_shown(
    prepare, family, written, reasoning
):
    tokenizer = tokenizer_for(family, tags=False)
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
    tokenizer.add_tokens(tags, special_tokens=True)
    request = prepare(tokenizer, **ASK, tools=TOOLS, skip_special_tokens=False)
    response = respond(*request, one_by_one(tokenizer.encode(f"{written}</s>"), "stop"))
    message = response["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, None)
    assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": "{}"}


@pytest.mark.parametrize("prompt", [{"prompt": "ab"}, ASK], ids=["completion", "chat"])
def test_token_ids_end_at_a_stop_and_the_prompts_come_once(prepare, prompt):
    def place_of_prompt(response):
        return response if "messages" in prompt else response["choices"][0]

    fields, tokens = prompt | {"return_token_ids": True, "stop": "!"}, BYTES.encode("é!cc")
    body, prepared = prepare(**fields)
    whole = respond(body, prepared, [Output(0, tokens, 3, start=Start(0, 0))])
    assert whole["choices"][0]["token_ids"] == tokens[:3]
    assert place_of_prompt(whole)["prompt_token_ids"] == prepared.submits[0].prompt
    chunks = respond(*prepare(**fields, stream=True), one_by_one(tokens, "length"))
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[t] for t in tokens[:3]]
    sent = [place_of_prompt(chunk).get("prompt_token_ids") for chunk in chunks]
    assert sent == [prepared.submits[0].prompt, None, None]


def test_prompt_logprobs_have_vllms_shape_beside_an_echo_with_fewer(prepare):
    request = prepare(prompt="abc", n=2, prompt_logprobs=2, echo=True, logprobs=1)
    assert [submit.prompt_logprobs for submit in request[1].submits] == [2, None]
    scores = [Score(-2, [A, B], [-1, -2], 2), Score(-9, [A, B], [-3, -4], 70)]
    outputs = [
        Output(choice, [A], 0, "length", scores=[Score(-1, [A], [-1])], start=start)
        for choice, start in [(1, Start(0, 0)), (0, Start(0, 0, scores))]
    ]

    def entries(*ranked):
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": BYTES.decode(token)}
            for token, logprob, rank in ranked
        }

    expected = [None, entries((B, -2, 2), (A, -1, 1)), entries((C, -9, 70), (A, -3, 1), (B, -4, 2))]
    choices = respond(*request, outputs)["choices"]
    assert [choice["prompt_logprobs"] for choice in choices] == [expected] * 2
    assert [next(iter(place)) for place in choices[0]["prompt_logprobs"][1:]] == [str(B), str(C)]
    assert choices[0]["logprobs"]["top_logprobs"][1:3] == [{"a": -1, "b": -2}, {"a": -3, "c": -9}]


@pytest.mark.parametrize(
    ("prompt", "most", "kept"),
    [
        ("a b a b", 3, "<s>▁b"),
        ("a b", 4, "<s>▁a▁b"),
        ("a b", 1, "b"),
        ([260, 3, 0, 2], 2, "▁b"),
        ("b" * 100_000 + " a", -1, "<s>bbbbb▁a"),
    ],
    ids=["text", "fits", "one", "ids", "context length"],
)
def test_a_truncated_prompt_keeps_its_end_and_a_text_its_bos(prepare, prompt, most, kept):
    tokenizer = sentencepiece_tokenizer()
    _, prepared = prepare(tokenizer, window=8, prompt=prompt, truncate_prompt_tokens=most)
    assert "".join(tokenizer.convert_ids_to_tokens(prepared.submits[0].prompt)) == kept


def test_an_echo_and_a_chat_are_truncated_too(prepare):
    request = prepare(prompt="hello", truncate_prompt_tokens=2, echo=True)
    response = respond(*request, one_by_one([A], "length"))
    assert (response["choices"][0]["text"], response["usage"]["prompt_tokens"]) == ("loa", 2)
    _, prepared = prepare(**ASK, truncate_prompt_tokens=13)
    assert BYTES.decode(prepared.submits[0].prompt) == "Hi\nassistant:"


def test_a_bad_word_counts_with_a_space_before_it_and_without(prepare):
    _, prepared = prepare(prompt="x", bad_words=["ab", " ab", " c"])
    assert list(map(BYTES.decode, prepared.submits[0].bad_words)) == ["ab", " ab", "c", " c"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs: they cannot be streamed"),
        ({"prompt_logprobs": -1}, "prompt_logprobs: .* greater than or equal to 0"),
        ({"prompt_logprobs": 15, "n": 128, "prompt": "a" * 513}, "prompt_logprobs: .* 1048576"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: 0 would leave no prompt"),
        ({"bad_words": [" "]}, "bad_words: a word cannot be only white space"),
        ({"bad_words": ["a"] * (limits.BAD_WORDS + 1)}, "bad_words: .* at most 128"),
        ({"bad_words": ["a" * 1024, "b" * 1024]}, "bad_words: they have over 4096 tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(prepare, fields, message):
    with pytest.raises(ApiError, match=message):
        prepare(**{"prompt": "a"} | fields)


def test_a_bad_word_cannot_block_the_end_of_a_thinking_budget(prepare):
    with pytest.raises(ApiError, match=r"bad_words: .* thinking budget"):
        prepare(tokenizer_for("qwen"), **ASK, thinking_token_budget=5, bad_words=["</think>"])
