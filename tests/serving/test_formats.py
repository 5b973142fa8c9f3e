"""Each family's tools and reasoning, through real engines in one process, with drafts and none."""

import dataclasses
import itertools
import json

import jsonschema
import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import GenerationConfig

from spectre.engine.commands import Output, Penalties, Ready
from spectre.errors import SetupError
from spectre.serving.dialects.generation_config import model_defaults
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.dialects.shapes.choices import ChoiceShaper
from spectre.serving.generation.transcript import transcripts_of
from spectre.settings import Settings
from tests.support.models import EOS, VOCAB, checkpoint_of, greedy_answer
from tests.support.rig import BASE, Rig
from tests.support.taught import ADD, SAY, TOOLS, taught_model, tokenizer_for

READY = Ready(4096, VOCAB)
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
ADD_FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMAS["add"]}}


def prepare(checkpoint, settings=BASE, **fields):
    body = (ChatRequest if "messages" in fields else CompletionRequest).model_validate(fields)
    return Prompter(settings, checkpoint, READY).prepare(body, itertools.count().__next__)


def ask(tokenizer, question, settings=BASE, **fields):
    """Reasoning, content, calls and finish reason, which drafts must leave as they are."""
    checkpoint, results = checkpoint_of(taught_model(), tokenizer=tokenizer), []
    fields = {"temperature": 0, "max_tokens": 300} | fields
    prepared = prepare(
        checkpoint, settings, messages=[{"role": "user", "content": question}], **fields
    )
    for policy in ("off", "ordinary"):
        rig, (transcripts, usage) = Rig(), transcripts_of(prepared)
        rig.outputs["target", 0], transcript = [], transcripts[0]
        rig.add("target", checkpoint, draft=checkpoint, policy=policy).handle(prepared.submits[0])
        rig.finish()
        for output in itertools.takewhile(
            lambda _, t=transcript: not t.finish, rig.outputs["target", 0]
        ):
            transcript.add(output)
        message = ChoiceShaper(prepared).choice(transcript, transcript.take())["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
        results.append((message.get("reasoning"), message["content"], calls, transcript.finish))
    assert results[0] == results[1]
    assert usage.accepted > 0
    return results[0]


def assert_valid(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])


def test_qwen_thinks_speaks_and_calls():
    calls = [("add", {"x": 1}), ("say", {"it": '}é"'})]
    qwen = tokenizer_for("qwen")
    assert ask(qwen, "both", tools=TOOLS) == ("Hm.", "On it.", calls, "tool_calls")
    assert ask(qwen, "both", tools=TOOLS, parallel_tool_calls=False)[2:] == (
        calls[:1],
        "tool_calls",
    )
    assert ask(qwen, "why", tools=TOOLS, tool_choice="none") == ("So.", "Just so.", [], "stop")


def test_one_accepted_run_across_two_calls_streams_the_same_calls(model):
    tokenizer = tokenizer_for("qwen")
    checkpoint = checkpoint_of(model, tokenizer=tokenizer)
    prepared = prepare(checkpoint, messages=HISTORY[:1], tools=TOOLS, stream=True)
    tokens = [*tokenizer.encode(f"{ADD}\n{SAY}"), EOS]
    for cut in range(1, len(tokens)):
        transcript, calls = transcripts_of(prepared)[0][0], [{}, {}]
        for run, finish in (tokens[:cut], None), (tokens[cut:], "stop"):
            transcript.add(Output(0, run, len(run) - 1, finish))
            for part in (
                ChoiceShaper(prepared)
                .choice(transcript, transcript.take())["delta"]
                .get("tool_calls", ())
            ):
                for key, text in part["function"].items():
                    calls[part["index"]][key] = calls[part["index"]].get(key, "") + text
        assert calls == [
            {"name": "add", "arguments": '{"x": 1}'},
            {"name": "say", "arguments": '{"it": "}é\\""}'},
        ]


def test_tags_marked_as_special_tokens_are_still_seen():
    qwen = tokenizer_for("qwen", tags=False)
    qwen.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    assert ask(qwen, "both", tools=TOOLS) == ask(tokenizer_for("qwen"), "both", tools=TOOLS)


def test_llama_calls():
    calls = [("add", {"x": 2}), ("say", {})]
    assert ask(tokenizer_for("llama"), "both", tools=TOOLS) == (None, None, calls, "tool_calls")


def test_thinking_may_be_opened_or_closed_by_the_template_or_left_in():
    assert ask(tokenizer_for("r1"), "how")[:2] == ("Well.", "Thus.")
    qwen, off = tokenizer_for("qwen"), {"enable_thinking": False}
    assert ask(qwen, "why", chat_template_kwargs=off)[:2] == (None, "No idea.")
    assert ask(qwen, "why", max_tokens=5) == ("So.", None, [], "length")
    unsplit = ask(qwen, "why", Settings("tiny", split_reasoning=False))
    assert unsplit[:2] == (None, "<think>\nSo.\n</think>\n\nJust so.")


@pytest.mark.parametrize("family", ["qwen", "llama"])
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": STRICT},
        {"tools": TOOLS, "tool_choice": "required", "temperature": 1.5, "seed": 1},
    ],
    ids=["required", "strict", "sampled"],
)
def test_forced_or_strict_calls_keep_to_their_schemas(family, fields):
    fields = fields | {"parallel_tool_calls": "seed" not in fields, "logit_bias": {256: 2, 258: 2}}
    assert_valid(ask(tokenizer_for(family), "both", **fields)[2])


@pytest.mark.parametrize("tags", [True, False])
def test_a_named_tool_is_called_once(tags):
    named = {"type": "function", "function": {"name": "say"}}
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    *_, calls, finish = ask(
        tokenizer_for("qwen", tags), "both", tools=TOOLS, tool_choice=named, **off
    )
    assert ([name for name, _ in calls], finish) == (["say"], "tool_calls")
    assert_valid(calls)


@pytest.mark.parametrize(
    ("family", "asked", "thought"), [("qwen", "why", "So."), ("r1", "how", "Well.")]
)
def test_a_schema_holds_after_the_reasoning(family, asked, thought):
    reasoning, content, _, finish = ask(tokenizer_for(family), asked, response_format=ADD_FORMAT)
    assert (reasoning, finish) == (thought, "stop")
    jsonschema.validate(json.loads(content), SCHEMAS["add"])


@pytest.mark.parametrize("tags", [True, False])
def test_strict_tools_leave_text_free(model, tags):
    tokenizer = tokenizer_for("qwen", tags)
    prepared = prepare(
        checkpoint_of(model, tokenizer=tokenizer), messages=HISTORY[:1], tools=STRICT
    )
    call = '<tool_call>\n{"name": "add", "arguments": {"x": %d}}\n</tool_call>'
    for text, allowed in [
        ("Just {text}", True),
        ("<think>a</think>\n\nSo\n" + call % 3 + "\n" + call % 4, True),
        ("So\n" + call % 1, False),
    ]:
        matcher = LLMatcher(from_tokenizer(tokenizer), prepared.submits[0].grammar, log_level=0)
        assert (
            matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()
        ) == allowed


CALLS = [{"id": "1", "function": {"name": "add", "arguments": '{"x":3}'}}] * 2
HISTORY = [
    {"role": "developer", "content": "Be."},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "1", "content": "4"},
    {"role": "tool", "tool_call_id": "1", "content": "5"},
]


def test_calls_and_their_results_reach_any_template(model, target):
    def rendered(checkpoint):
        prepared = prepare(checkpoint, messages=HISTORY, tools=TOOLS)
        return checkpoint.tokenizer.decode(prepared.submits[0].prompt)

    llama = checkpoint_of(model, tokenizer=tokenizer_for("llama"))
    assert rendered(llama) == 'asBe.add{"x": 3}add{"x": 3}45;'
    system, _, rest = rendered(target).partition("\nassistant: ")  # its template has no tools
    assert system.startswith("system: Be.\n\n")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    call = '<tool_call>\n{"name": "add", "arguments": {"x": 3}}\n</tool_call>\n'
    results = "".join(f"<tool_response>\n{x}\n</tool_response>\n" for x in (4, 5))
    assert rest == f"{call}{call}user: {results}assistant:"


def test_the_models_defaults_fill_what_a_request_leaves_unset(target):
    given = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "max_new_tokens": 7}
    checkpoint = dataclasses.replace(target, generation=given | {"do_sample": True})

    def chosen(settings=BASE, **fields):
        [submit] = prepare(checkpoint, settings, prompt="a", **fields).submits
        return (
            submit.sampling.temperature,
            submit.sampling.top_k,
            submit.penalties,
            submit.max_tokens,
        )

    assert chosen(temperature=None) == (0.6, 20, Penalties(1.1), 7)
    assert chosen(temperature=1, top_k=0, repetition_penalty=1, max_tokens=9) == (1, 0, None, 9)
    assert chosen(Settings("tiny", generation_defaults=False)) == (1, 0, None, 16)
    with pytest.raises(SetupError, match=r"top_p.*--no-generation-defaults"):
        model_defaults(BASE, dataclasses.replace(target, generation={"top_p": 7}))


@pytest.mark.parametrize(
    ("family", "asked", "thought"), [("qwen", "why", "So"), ("r1", "how", "Wel")]
)
def test_a_thought_is_closed_at_its_budget(family, asked, thought):
    tokenizer, fields = tokenizer_for(family), {"max_tokens": 60}
    assert ask(tokenizer, asked, thinking_token_budget=3, **fields)[0] == thought
    assert ask(tokenizer, asked, thinking_token_budget=8, **fields) == ask(
        tokenizer, asked, **fields
    )
    reasoning, content, *_ = ask(
        tokenizer, asked, thinking_token_budget=3, response_format=ADD_FORMAT
    )
    assert reasoning == thought
    jsonschema.validate(json.loads(content), SCHEMAS["add"])


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("lagging", [True, False])
def test_a_budget_holds_whatever_is_drafted_or_queued(model, tags, lagging):
    tokenizer = tokenizer_for("r1", tags)
    checkpoint, closer = checkpoint_of(model, tokenizer=tokenizer), tokenizer.encode("</think>")
    fields = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "seed": 1}
    # Left to itself, this model could close its thought by chance.
    fields |= {"ignore_eos": True, "logit_bias": {closer[0]: -100}}
    [submit] = prepare(checkpoint, thinking_token_budget=11, **fields).submits
    answers = []
    for policy in ("off", "ordinary"):
        rig = Rig(lagging=lagging)
        rig.outputs["target", 0] = []
        rig.add("target", checkpoint, draft=checkpoint, policy=policy).handle(submit)
        rig.finish()
        answers.append(rig.tokens(("target", 0)))
    assert answers[0] == answers[1]
    assert answers[0][11 : 11 + len(closer)] == closer
    assert (len(answers[0]), answers[0].count(closer[0])) == (40, 1)


def test_suppressed_tokens_give_transformers_answer(model, target):
    prompt = list(range(1, 10))
    usual = greedy_answer(model, prompt, 20)
    given = {"suppress_tokens": usual[:2], "bad_words_ids": [usual[2:3]], "do_sample": False}
    inputs = torch.tensor([prompt])
    expected = model.generate(inputs, max_new_tokens=20, pad_token_id=0, **given)[0, 9:].tolist()
    checkpoint = dataclasses.replace(target, generation=given)
    # A request's own bias cannot bring a suppressed token back.
    [submit] = prepare(checkpoint, prompt=prompt, max_tokens=20, logit_bias={usual[0]: 100}).submits
    for policy in ("off", "ordinary"):
        rig = Rig()
        rig.outputs["target", 0] = []
        rig.add("target", checkpoint, draft=checkpoint, policy=policy).handle(submit)
        rig.finish()
        assert rig.tokens(("target", 0)) == expected != usual


def test_the_models_stop_strings_hold_unless_a_request_has_its_own(target):
    checkpoint = dataclasses.replace(target, generation={"stop_strings": "END"})
    assert prepare(checkpoint, prompt="a").request.stop == ["END"]
    assert prepare(checkpoint, prompt="a", stop="!").request.stop == ["!"]


@pytest.mark.parametrize(
    "given", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"bad_words_ids": [[1, 2]]}]
)
def test_a_default_that_cannot_be_honoured_is_refused_by_name(target, given):
    with pytest.raises(SetupError, match=f"{next(iter(given))}.*--no-generation-defaults"):
        model_defaults(BASE, dataclasses.replace(target, generation=given))


def test_a_file_that_spells_out_transformers_own_defaults_is_accepted(target):
    given = GenerationConfig._get_default_generation_params()
    defaults = model_defaults(BASE, dataclasses.replace(target, generation=given))
    assert defaults.fields["temperature"] == 0
