"""The real `openai` client against a speculating pair of real processes, with real weights."""

import http.client
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.serving import limits
from tests.support.models import SMALL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WINDOW = 1024
USUAL = ", I was a young man, a young woman, and"  # the first 12 tokens of `complete`
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
CITY |= {"required": ["city"], "additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def pair():
    link, flags = (
        f"tcp://127.0.0.1:{free_port()}",
        ["--dtype", "float32", "--max-model-len", WINDOW],
    )
    # Kubernetes sets this in every pod, if a Service is called spectre.
    env = {"SPECTRE_PORT": "tcp://127.0.0.1:8000"}
    with (
        Server(SMALL, "--drafter", link, "--policy", "ordinary", *flags, env=env) as target,
        Server(SMALL, "--lend", link, *flags) as drafter,
    ):
        yield target.connected(), drafter.ready()


@pytest.fixture
def server(pair):
    return pair[0]


def chat(server, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 16} | options
    return server.client.chat.completions.create(model=SMALL, messages=messages, **options)


def complete(server, **options):
    options = {"prompt": "Once upon a time", "temperature": 0} | options
    return server.client.completions.create(model=SMALL, **options)


def speculates(server):
    before = server.metric("spec_decode_num_drafts_total")
    complete(server, max_tokens=12)
    return server.metric("spec_decode_num_drafts_total") > before


def test_a_chat_answer_is_that_of_transformers(server):
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    prompt = inputs["input_ids"].shape[1]
    expected = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, prompt:]
    answer = chat(server, max_tokens=40)
    assert answer.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert answer.choices[0].finish_reason == "stop"
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt, len(expected))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.9, "top_p": 0.9, "seed": 5, "extra_body": {"top_k": 30, "min_p": 0.02}},
        {"stop": ["ng wo", "zzz"]},
    ],
    ids=["greedy", "sampled", "stopped"],
)
def test_streamed_whole_speculating_and_plain_answers_agree(pair, options):
    whole, plain = (complete(server, **options) for server in pair)
    chunks = list(complete(pair[0], stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != ""
    assert (whole.choices, whole.usage.total_tokens) == (plain.choices, plain.usage.total_tokens)
    finishes = [chunk.choices[0].finish_reason for chunk in chunks]
    assert finishes == [None] * (len(chunks) - 1) + ["stop" if "stop" in options else "length"]
    if "stop" in options:  # it spans two tokens, and its start appears earlier too
        assert whole.choices[0].text == ", I was a young man, a you"


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1, "seed": 1},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 1.5},
        {"min_tokens": 5, "logit_bias": {2: 100}},
        {"min_tokens": 6, "stop": " a"},
        {"stop_token_ids": [253]},
        {"echo": True, "logprobs": 2},
        {"prompt": ["Once upon", "One, two,"], "n": 2, "temperature": 1, "seed": 2},
        {"prompt": [[6403, 1980], [504]]},
        {"response_format": {"type": "json_object"}, "n": 2, "temperature": 2, "seed": 3},
    ],
    ids=str,
)
def test_each_option_acts_and_gives_the_same_streamed_or_whole_with_a_drafter_or_none(
    pair, options
):
    def summary(choices):
        texts, tokens, ends = defaultdict(str), defaultdict(list), {}
        for choice in choices:
            texts[choice.index] += choice.text
            tokens[choice.index] += choice.logprobs.tokens if choice.logprobs else []
            ends[choice.index] = choice.finish_reason
        return texts, tokens, ends

    whole, plain = (complete(server, max_tokens=12, extra_body=options) for server in pair)
    chunks = complete(pair[0], max_tokens=12, extra_body=options, stream=True)
    streamed = summary(chunk.choices[0] for chunk in chunks)
    assert summary(whole.choices) == summary(plain.choices) == streamed
    texts = [choice.text for choice in whole.choices]
    assert len({USUAL, *texts}) == len(texts) + 1
    assert whole.usage.completion_tokens >= options.get("min_tokens", 1)
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0


def test_usage_counts_cached_accepted_and_rejected_tokens(server):
    wait_until(lambda: speculates(server), "drafting is under way")
    prompt, names = list(range(1000, 1040)), ["accepted_tokens", "draft_tokens"]
    before = [server.metric(f"spec_decode_num_{name}_total") for name in names]
    # The drafter knows nothing of the bias, so it is wrong until it has seen the pattern.
    biased = {"prompt": prompt, "logit_bias": {"500": 100}}
    usages = [complete(server, n=n, **biased).usage for n in (1, 2)]
    assert [(u.prompt_tokens, u.completion_tokens) for u in usages] == [(40, 16), (40, 32)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]
    accepted = sum(u.completion_tokens_details.accepted_prediction_tokens for u in usages)
    rejected = sum(u.completion_tokens_details.rejected_prediction_tokens for u in usages)
    assert min(accepted, rejected) > 0
    after = [server.metric(f"spec_decode_num_{name}_total") for name in names]
    assert after == [before[0] + accepted, before[1] + accepted + rejected]


def test_continuous_usage_is_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        c.usage.completion_tokens for c in complete(server, stream=True, stream_options=options)
    ]
    assert (counts, counts[0], counts[-1]) == (sorted(counts), 1, 16)


def test_chat_logprobs_spell_the_answer(pair):
    fast, plain = (chat(server, logprobs=True, top_logprobs=3).choices[0] for server in pair)
    entries = fast.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode() == fast.message.content + "<|im_end|>"
    for entry, other in zip(entries, plain.logprobs.content, strict=True):
        assert (entry.token, entry.logprob) == (other.token, pytest.approx(other.logprob, abs=1e-3))
        best, _, third = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert third.logprob < best.logprob < 0


def test_echo_with_no_answer_scores_the_prompt(server):
    answer = complete(server, prompt="Hi 🌍 there", echo=True, logprobs=0, max_tokens=0)
    choice, scores = answer.choices[0], answer.choices[0].logprobs
    assert (choice.text, answer.usage.completion_tokens) == ("Hi 🌍 there", 0)
    assert scores.tokens == ["Hi", r"bytes:\x20\xf0\x9f", r"bytes:\x8c", r"bytes:\x8d", " there"]
    assert scores.text_offset == [0, 2, 2, 2, 4]
    assert scores.token_logprobs[0] is None
    assert scores.top_logprobs[-1] == {" there": scores.token_logprobs[-1]}


def test_special_tokens_count_in_stops_and_in_offsets(server):
    prompt = "<|im_start|>user\nHi<|im_end|>\n"
    [stopped] = complete(server, prompt=prompt, stop=["<|im_start|>"]).choices
    assert (stopped.text, stopped.finish_reason) == ("", "stop")
    ids = server.http.post("/tokenize", json={"prompt": prompt}).json()["tokens"]
    for echoed in complete(
        server, prompt=[prompt, ids], echo=True, logprobs=0, max_tokens=0
    ).choices:
        assert (echoed.text, echoed.logprobs.text_offset) == (prompt, [0, 12, 16, 17, 19, 29])


def test_a_model_with_no_tools_in_its_template_calls_one_and_reads_the_result(pair):
    options = {"tools": [WEATHER], "max_tokens": 40}
    fast, plain = (
        chat(s, tool_choice="required", parallel_tool_calls=False, **options) for s in pair
    )
    message = fast.choices[0].message
    [call] = message.tool_calls
    assert call.function == plain.choices[0].message.tool_calls[0].function
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    after = chat(pair[0], [*QUESTION, message, result], tools=[WEATHER], max_tokens=1)
    assert after.usage.prompt_tokens > fast.usage.total_tokens


def test_tokenize_and_detokenize_are_the_tokenizers(server):
    tokenizer, post = AutoTokenizer.from_pretrained(SMALL), server.http.post
    text = post("/tokenize", json={"prompt": "Hi 🌍", "return_token_strs": True}).json()
    assert (text["tokens"], text["token_strs"]) == (
        tokenizer.encode("Hi 🌍"),
        tokenizer.tokenize("Hi 🌍"),
    )
    talk = post("/tokenize", json={"messages": QUESTION}).json()
    assert (talk["count"], talk["max_model_len"]) == (chat(server).usage.prompt_tokens, WINDOW)
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert post("/detokenize", json={"tokens": talk["tokens"]}).json() == {"prompt": rendered}
    assert post("/tokenize", json={}).status_code == 400
    long = "Hi 🌍, and so on. " * 10_000
    parts = post("/tokenize", json={"prompt": long, "return_token_strs": True}).json()
    assert parts["tokens"] == tokenizer.encode(long)
    assert (parts["count"], parts["token_strs"]) == (len(parts["tokens"]), tokenizer.tokenize(long))


def test_a_seed_fixes_the_answer_and_no_seed_draws_a_fresh_one(server):
    with ThreadPoolExecutor() as pool:
        seeds = [1, 1, 2, None, None]
        texts = list(
            pool.map(lambda s: complete(server, temperature=2, seed=s).choices[0].text, seeds)
        )
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_the_usual_answer(server):
    assert complete(server, max_tokens=12).choices[0].text == USUAL


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_each_filter_reaches_the_sampler(server, narrow):
    greedy = complete(server, max_tokens=6).choices
    assert complete(server, max_tokens=6, temperature=5, extra_body=narrow).choices == greedy


def test_both_text_parts_reach_the_prompt(server):
    parts = [{"type": "text", "text": "Repeat this word:"}, {"type": "text", "text": "banana"}]
    split, joined = (
        chat(server, [{"role": "user", "content": content}], max_tokens=8)
        for content in (parts, "Repeat this word:\nbanana")
    )
    assert (split.choices, split.usage.total_tokens) == (joined.choices, joined.usage.total_tokens)


def test_limits_on_the_answer(server):
    assert chat(server, max_completion_tokens=3).usage.completion_tokens == 3
    assert chat(server, max_tokens=30).usage.completion_tokens < 30
    assert (
        chat(server, max_tokens=30, extra_body={"ignore_eos": True}).usage.completion_tokens == 30
    )
    last = complete(server, prompt=" a" * (WINDOW - 3), max_tokens=10**12)
    assert (last.usage.total_tokens, last.choices[0].finish_reason) == (WINDOW, "length")


@pytest.mark.parametrize("asked", [False, True])
def test_usage_comes_last_and_only_when_asked(server, asked):
    chunks = list(chat(server, stream=True, max_tokens=3, stream_options={"include_usage": asked}))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk for chunk in chunks if chunk.usage or not chunk.choices] == chunks[-1:] * asked
    assert not asked or (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 3)


def test_logit_bias_and_a_schema_hold_while_speculating(pair):
    paris = AutoTokenizer.from_pretrained(SMALL).encode(" Paris")[0]
    assert " Paris" in chat(pair[0]).choices[0].message.content
    assert " Paris" not in chat(pair[0], logit_bias={paris: -100}).choices[0].message.content
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    fast, plain = (chat(s, response_format=wanted, max_tokens=40).choices[0] for s in pair)
    jsonschema.validate(json.loads(fast.message.content), CITY)
    assert fast == plain


def test_null_and_neutral_values_ask_for_nothing(server):
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "stop": None, "tools": None}
    assert (
        chat(server, extra_body=neutral, max_tokens=3).choices == chat(server, max_tokens=3).choices
    )


BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "banana"}}}
HUGE_SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": {"const": "x" * limits.SCHEMA_BYTES}},
}
BAD_FUNCTION = {"name": "x", "parameters": {"type": "banana"}, "strict": True}
BAD_TOOL = {"type": "function", "function": BAD_FUNCTION}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"seed": 1.5}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": ""}, "stop.0"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"n": limits.N + 1}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True}, "echo"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"min_tokens": 1, "response_format": {"type": "json_object"}}, "min_tokens"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [BAD_TOOL], "tool_choice": "required"}, "tools"),
        ({"response_format": HUGE_SCHEMA}, "response_format"),
        ({"temprature": 1}, "temprature"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"response_format": BAD_SCHEMA}, "response_format"),
        ({"response_format": BAD_SCHEMA, "stream": True}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.type",
        ),
        ({"messages": [{"role": "user", "content": "x" * 5_000_000}]}, "messages"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_400_that_names_the_field(server, change, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, extra_body=change)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert param in caught.value.body["message"]


def test_a_prompt_past_the_window_gets_both_numbers(server):
    with pytest.raises(openai.BadRequestError, match=f"1500 tokens.*{WINDOW}"):
        complete(server, prompt=" a" * 1500)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"{", 400),
        (b"\xff\xfe", 400),
        (b'{"prompt": ""}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "x", "temperature": NaN}', 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": [1, "x"]}', 400),
        (b'{"prompt": [true]}', 400),
        (b'{"prompt": [[-1]]}', 400),
        (b'{"prompt": [99999999999999999999999]}', 400),
        (b'{"prompt": "x", "model": "other"}', 404),
        (b" " * (limits.BODY_BYTES + 1), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_body_gets_an_openai_error(server, body, status):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def test_models_health_and_metrics(pair):
    target, drafter = pair
    assert [model.id for model in target.client.models.list()] == [SMALL]
    assert target.http.get("/health").status_code == 200
    assert target.http.get("/nowhere").json()["error"]["message"].startswith("Not Found. ")
    names = [
        f"spec_decode_num_{what}_total" for what in ("drafts", "draft_tokens", "accepted_tokens")
    ]
    before = [target.metric(name) for name in names]
    wait_until(lambda: speculates(target), "drafting is under way")
    drafts, drafted, accepted = (
        target.metric(n) - old for n, old in zip(names, before, strict=True)
    )
    assert 0 < drafts <= accepted == drafted <= 3 * drafts
    assert target.metric("rounds_total", mode="ordinary") > 0
    assert drafter.metric("lent_seconds_total") > 0


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_both_sides(pair, stream):
    target, drafter = pair
    gauges = [(target, "num_requests_running"), (target, "kv_cache_usage_perc")]
    gauges += [(drafter, "draft_sessions"), (drafter, "kv_cache_usage_perc")]
    body = json.dumps({"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": stream})
    before = target.metric("generation_tokens_total")
    connection = http.client.HTTPConnection(target.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", body)
    wait_until(lambda: all(server.metric(name) for server, name in gauges), "it runs")
    connection.close()
    wait_until(lambda: not any(server.metric(name) for server, name in gauges), "it is freed")
    assert target.metric("generation_tokens_total") - before < 1000


def test_the_owner_stops_and_resumes_lending(pair):
    target, drafter = pair

    wait_until(lambda: speculates(target), "drafting is under way")
    proxied = drafter.http.put(
        "/lending", json={"enabled": False}, headers={"X-Forwarded-For": "x"}
    )
    assert proxied.status_code == 403
    assert drafter.http.put("/lending", json={"kv_share": 2}).json()["error"]["param"] == "kv_share"
    assert drafter.http.put("/lending", json={"enabled": False}).json()["enabled"] is False
    wait_until(lambda: not target.metric("drafter_up"), "the target knows")
    assert not speculates(target)
    assert "its owner has stopped lending" in target.log
    drafter.http.put("/lending", json={"enabled": True, "kv_share": 0.25})
    assert drafter.http.get("/lending").json()["kv_share"] == 0.25
    wait_until(lambda: speculates(target), "drafting resumes")


def test_a_training_loop_gets_the_ids_and_the_prompts_logprobs(server):
    fields = {"return_token_ids": True, "bad_words": ["Paris"], "truncate_prompt_tokens": 16}
    answer = chat(server, extra_body=fields | {"prompt_logprobs": 1})
    [choice], tokenizer = answer.choices, AutoTokenizer.from_pretrained(SMALL)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"][-16:]
    assert answer.prompt_token_ids == prompt
    assert tokenizer.decode(choice.token_ids, skip_special_tokens=True) == choice.message.content
    assert "Paris" in chat(server).choices[0].message.content
    assert "Paris" not in choice.message.content
    # Without a chat's template, the same ids have the same scores as an echo gives.
    echoed = complete(server, prompt=prompt, echo=True, logprobs=0, max_tokens=0).choices[0]
    places = zip(answer.prompt_logprobs[1:], prompt[1:], strict=True)
    found = [place[str(token)]["logprob"] for place, token in places]
    assert found == pytest.approx(echoed.logprobs.token_logprobs[1:], abs=1e-3)
    chunks = list(chat(server, stream=True, extra_body=fields))
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == choice.token_ids
    assert chunks[0].prompt_token_ids == prompt
