"""Prompt files, as people save them."""

import json

import pytest

from spectre.bench.prompts import OWN, Prompt, read_prompts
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


FORMATS = {
    "a.jsonl": lines({"id": 1, "prompt": text} for text in TEXTS),
    "case.JSONL": lines({"Prompt": text, "messages": None} for text in TEXTS),
    "chat.jsonl": lines({"messages": [{"role": "user", "content": text}]} for text in TEXTS),
    "question.jsonl": lines({"category": "qa", "turns": [text, "And then?"]} for text in TEXTS),
    "sharegpt.json": json.dumps([{"conversations": each} for each in [[], *HUMAN]], indent=2),
    "list.json": json.dumps(TEXTS),
    "misnamed.txt": lines({"text": text} for text in TEXTS),
    "a.txt": "\n".join(TEXTS),
    "a.csv": 'id,prompt\n1,"Why, and how?"\n2,"Žluťoučký 🌍 said ""no""; twice\u2028over"\n',
}
SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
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
        ("a.txt", "one".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"', "line 2 is not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"body": "b"}', "line 3: it has no prompt.*'body'"),
        ("a.jsonl", '{"prompt": null}', "line 1: it has no prompt.*only null"),
        ("a.jsonl", '{"text": "a", "question": "b"}', "both 'text' and 'question'"),
        ("a.jsonl", '{"prompt": 7}', "not text"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": -1}', "runs from 0"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": NaN}', "not a count"),
        ("a.json", '[{"conversations": [{"from": "human"}]}]', "entry 1: each turn needs"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "5,472,18\n", "no header"),
        ("a.csv", "prompt\nWhy, and how?\n", "line 2 has more cells"),
        ("a.csv", "prompt,text\na,b\n", "two columns"),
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
