"""Prompt files, as people save them."""

import json

import pytest

from spectre.bench.prompts import OWN, Prompt, by_turns, read_prompts
from spectre.errors import SetupError

TEXTS = ["Why, and how?", 'Žluťoučký 🌍 said "no"; twice\u2028over']
HUMAN = [[{"from": "human", "value": text}, {"from": "gpt", "value": "…"}] * 2 for text in TEXTS]
TRACE = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
ROWS = "5,ChatGPT,472,18,490,Chat\n9,GPT-4,30,0,30,API\n45.5,GPT-4,1087,242,1329,API\n"
TIMED = [Prompt([], 18, 5, 472), Prompt([], 242, 45.5, 1087)]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path)


def user(content):
    return {"role": "user", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def batch(body, url="/v1/chat/completions"):
    return {"custom_id": "one", "method": "POST", "url": url, "body": {"model": "m", **body}}


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
FORMATS = {
    "parts.jsonl": lines({"messages": [user(parts(text))]} for text in TEXTS),
    "batch.jsonl": lines(batch({"messages": [user(text)]}) for text in TEXTS),
    "completions.jsonl": lines(batch({"prompt": text}, "/v1/completions") for text in TEXTS),
    "responses.jsonl": lines(batch({"input": [user(text)]}, "/v1/responses") for text in TEXTS),
    "alpaca.json": json.dumps(
        [{"instruction": text, "input": "", "output": "…"} for text in TEXTS]
    ),
    "a.jsonl": lines({"id": 1, "prompt": text} for text in TEXTS),
    "case.JSONL": lines({"Prompt": text, "messages": None} for text in TEXTS),
    "chat.jsonl": lines({"messages": [{"role": "user", "content": text}]} for text in TEXTS),
    "question.jsonl": lines({"question_id": 1, "turns": [text, "And then?"]} for text in TEXTS),
    "sharegpt.json": json.dumps([{"conversations": each} for each in [[], *HUMAN]], indent=2),
    "list.json": json.dumps(TEXTS),
    "misnamed.txt": lines({"text": text} for text in TEXTS),
    "gaps.tsv": "prompt\tmax_tokens\n" + "".join(f"{text}\t\n" for text in TEXTS),
    "a.txt": "\n".join(TEXTS),
    "a.csv": 'id,prompt\n1,"Why, and how?"\n2,"Žluťoučký 🌍 said ""no""; twice\u2028over"\n',
}
SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_prompts(tmp_path, name, saved):
    prompts = read(tmp_path, name, SAVED[saved](FORMATS[name]))
    assert prompts == [Prompt([{"role": "user", "content": text}]) for text in TEXTS]


@pytest.mark.parametrize(
    "content",
    [
        TRACE + ROWS,
        TRACE.upper().replace(" ", "_") + ROWS,
        "sep=;\nMy trace\n\n"
        + (TRACE + ROWS + ",,,,,\n").replace(",", ";").replace("45.5", "45,5"),
        (TRACE + ROWS).replace(",", "\t").replace("1087", "1,087").replace("\t18\t", "\t18.0\t"),
        (TRACE + ROWS + TRACE).replace(",", ", "),
    ],
)
def test_a_trace_keeps_its_times_and_lengths_and_drops_failed_requests(tmp_path, content):
    assert read(tmp_path, "trace.csv", content) == TIMED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("alpaca.json", '[{"instruction": "Shorten it.", "input": "A text", "output": "A"}]'),
        ("copy.jsonl", '{"instruction":"Shorten it.", "input":"A text", "output":"A", "text":"…"}'),
        ("alpaca.csv", "instruction,input,output,text\nShorten it.,A text,A,…\n"),
        ("passages.jsonl", '{"question": "Shorten it.", "context": ["A text"]}'),
        ("dolly.jsonl", '{"context": "A text", "instruction": "Shorten it.", "response": "A"}'),
    ],
)
def test_an_instruction_is_sent_with_its_input(tmp_path, name, content):
    assert read(tmp_path, name, content) == [Prompt([user("Shorten it.\n\nA text")])]


SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "b"}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
RESULT = {"role": "tool", "content": "7", "tool_call_id": "1"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system_prompt": "Be brief.", "question": "a"}, Prompt([SYSTEM, user("a")])),
        (
            {"instruction": "c", "system": "Be brief.", "history": [["a", "b"]]},
            Prompt([SYSTEM, user("a"), ANSWER, user("c")]),
        ),
        (
            batch({"messages": [SYSTEM, user(parts("a", "b"))], "max_completion_tokens": 9}),
            Prompt([SYSTEM, user("a\nb")], 9),
        ),
        (
            batch(
                {"instructions": "Be brief.", "input": "a", "max_output_tokens": 9}, "/responses"
            ),
            Prompt([SYSTEM, user("a")], 9),
        ),
        (
            {"messages": [user("a"), CALL | {"content": None}, RESULT, user("c"), ANSWER]},
            Prompt([user("a"), CALL | {"content": ""}, RESULT, user("c")]),
        ),
        (
            {"messages": [user("a"), CALL, RESULT, ANSWER]},
            Prompt([user("a"), CALL | {"content": ""}, RESULT]),
        ),
    ],
)
def test_no_part_of_a_request_is_dropped(tmp_path, record, expected):
    assert read(tmp_path, "a.jsonl", lines([record])) == [expected]


FUNCTION, SCHEMA = {"name": "f", "parameters": {}}, {"name": "s", "schema": {"type": "object"}}
OPTIONS = {
    "temperature": 0.7,
    "tools": [{"type": "function", "function": FUNCTION}],
    "response_format": {"type": "json_schema", "json_schema": SCHEMA},
}
RESPONSES = {"input": "a", "temperature": 0.7, "tools": [{"type": "function", **FUNCTION}]}
RESPONSES["text"] = {"format": {"type": "json_schema", **SCHEMA}}
CELLS = ";".join(json.dumps(OPTIONS[name]) for name in ("tools", "response_format"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines([{"prompt": "a", "category": "code", **OPTIONS}])),
        ("a.jsonl", lines([batch(RESPONSES, "/v1/responses") | {"category": "code"}])),
        ("a.csv", f"Prompt;Category;Temperature;Stop;Tools;Response format\na;code;0,7;;{CELLS}\n"),
    ],
)
def test_a_record_keeps_its_temperature_tools_format_and_category(tmp_path, name, content):
    assert read(tmp_path, name, content) == [Prompt([user("a")], options=OPTIONS, category="code")]


def test_a_short_run_of_a_sorted_file_meets_every_category_and_then_each_by_its_size():
    order = [each.category for each in by_turns([Prompt([], category=c) for c in "aaaaaaaabbbbc"])]
    assert (order[:3], sorted(order[:7])) == (list("abc"), list("aaaabbc"))


def test_fields_that_are_not_sent_are_named(tmp_path, caplog):
    caplog.set_level("INFO")
    read(tmp_path, "a.jsonl", '{"question": "a", "choices": ["b"]}\n{"question": "c", "id": 2}')
    assert "are not sent: 'choices', 'id'" in caplog.text


@pytest.mark.parametrize(
    ("fields", "unit", "seconds"),
    [
        ({"timestamp": 4500, "hash_ids": [0, 1]}, None, 4.5),  # Mooncake
        ({"timestamp": 4.5, "hash_ids": [0, 1], "chat_id": 3}, None, 4.5),  # Alibaba
        ({"timestamp": 4500}, None, 4500),
        ({"Timestamp (ms)": 4500}, None, 4.5),
        ({"timestamp": 4500}, "ms", 4.5),
        ({"timestamp": 4500, "hash_ids": []}, "s", 4500),
        ({"timestamp": "1970-01-01 00:00:09"}, "ms", 9),
    ],
)
def test_a_trace_keeps_its_real_pace(tmp_path, fields, unit, seconds):
    path = tmp_path / "trace.jsonl"
    path.write_text(lines([{"input_length": 900, "output_length": 40} | fields]))
    assert read_prompts(path, unit) == [Prompt([], 40, seconds, 900)]


def test_vidurs_trace_is_read(tmp_path):
    content = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n4.5,396,109\n"
    read_back = [
        (each.at, each.length, each.max_tokens) for each in read(tmp_path, "a.csv", content)
    ]
    assert read_back == [(0, 374, 44), (4.5, 396, 109)]


def test_a_word_for_totals_that_other_rows_have_too_is_data(tmp_path):
    assert len(read(tmp_path, "a.csv", "task,prompt\nsum,a\nsum,b\n")) == 2


def test_dates_are_times_too(tmp_path):
    content = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    content += "2026-01-31 12:00:00,9,2\n2026-01-31 12:01:00.5,9,2"
    first, second = read(tmp_path, "trace.txt", content)
    assert second.at - first.at == 60.5


def test_a_prompt_is_made_to_a_traces_length():
    short, long = (Prompt([], length=length).chat(3)[0]["content"] for length in (100, 2000))
    assert (len(short), len(long)) == (pytest.approx(460, abs=5), pytest.approx(9200, abs=5))
    assert long.endswith(read_prompts(OWN)[3].messages[0]["content"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "\n \n", "has no prompts"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.jsonl", '{"prompt": ["a", "b"]}', "one prompt or several"),
        ("a.jsonl", lines([{"messages": [user(parts(None))]}]), "a part with no `text`"),
        ("a.txt", b"PK\3\4\0\0", "it is binary"),
        ("a.jsonl", lines([batch({"input": "a"}, "/v1/embeddings")]), "to '/v1/embeddings'"),
        ("a.jsonl", lines([{"messages": [user([IMAGE])]}]), "line 1: .*the type 'image_url'"),
        ("a.jsonl", '{"instruction": "a", "input": [1, 2]}', "input or context is not text"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"', "line 2 is not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"body": "b"}', "line 3: it has no prompt.*'body'"),
        ("a.jsonl", '{"prompt": null}', "line 1: it has no prompt.*only null"),
        ("a.jsonl", '{"text": "a", "question": "b"}', "both 'text' and 'question'"),
        ("a.jsonl", '{"prompt": 7}', "not text"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "the role 'usr'"),
        ("a.jsonl", '{"prompt": "a", "temperature": NaN}', "not a number from 0 to 100"),
        ("a.csv", "prompt,temperature\na,warm\n", "line 2: its temperature is 'warm'"),
        ("a.csv", "prompt,tools\na,search\n", "line 2: its tools is not JSON"),
        ("a.jsonl", '{"prompt": "a", "response_format": {"schema": {}}}', "has no `type`"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": -1}', "runs from 0"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": NaN}', "not a count"),
        ("a.json", '[{"conversations": [{"from": "human"}]}]', "entry 1: each turn needs"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "5,472,18\n", "no header"),
        ("a.csv", "prompt\nWhy, and how?\n", "line 2 has more cells"),
        ("a.csv", "prompt,text\na,b\n", "two columns"),
        ("a.csv", "prompt,max_tokens\na,5\nb,6\nTotal:,11\n\n", "line 4 begins with 'Total:'"),
        ("a.csv", "id,Request tokens\n1,5\n2,6\nSUM,11\n", "line 4 begins with 'SUM'"),
        ("a.csv", "```csv\nprompt\na\n```\nAnything else?\n", "line 4 is a Markdown fence"),
        ("a.txt", "```text\na\n```\n", "line 1 is a Markdown fence"),
        ("a.csv", "Request tokens;Timestamp\n1.000;5\n", "line 2: '1.000' could be 1 or 1000"),
        ("a.csv", "Request tokens;Timestamp\n9;1,500\n", "decimal comma"),
        ("a.csv", "Request tokens,Timestamp\n9,01/02/2026\n", "neither seconds"),
    ],
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_the_cause(
    tmp_path, name, content, cause
):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, name, content)
