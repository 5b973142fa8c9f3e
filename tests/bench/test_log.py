"""`spectre bench --log`: scores from recorded answers, beside those of a live server."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.rigs.servers import Server
from spectre.bench.logged import Exchange, exchanges
from spectre.bench.prompts import OWN, read_prompts
from spectre.bench.scoring import Guesses, score_drafter, score_lookups
from spectre.cli import app
from spectre.errors import SetupError
from spectre.planner.profile import load_profile
from tests.support.heads import saved_pair
from tests.support.models import blurred, byte_tokenizer, checkpoint_of, random_model, save
from tests.support.profiles import profile

QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
RESPONSE = {"choices": [{"message": ANSWER, "finish_reason": "stop"}]}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "Answer": "Because."},
        {"instruction": "Why?", "input": "", "output": "Because."},
        {"messages": [QUESTION, ANSWER]},
        {
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "gpt", "value": "Because."},
            ]
            * 2
        },
        {"request": {"messages": [QUESTION]}, "response": RESPONSE},
        {"body": {"messages": [QUESTION]}, "response": {"status_code": 200, "body": RESPONSE}},
        {"request": {"prompt": "Why?"}, "response": {"choices": [{"text": "Because."}]}},
    ],
)
def test_an_answer_is_found_in_each_form_of_log(tmp_path, record):
    [prompt] = read_prompts(write(tmp_path / "log.jsonl", [record]), answers=True)
    assert (prompt.messages, prompt.answer) == ([QUESTION], ANSWER)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "answer": "b", "response": "c"}, "both 'answer' and 'response'"),
        ({"prompt": "a", "answer": 7}, "its answer is not text"),
        ({"prompt": "a", "response": {"id": 1}}, "no content, tool_calls or choices"),
        ({"prompt": "a", "response": {"choices": "b"}}, "not a list of objects"),
    ],
)
def test_an_answer_that_is_unclear_is_refused(tmp_path, record, cause):
    with pytest.raises(SetupError, match=f"line 1: .*{cause}"):
        read_prompts(write(tmp_path / "log.jsonl", [record]), answers=True)


def test_a_call_is_scored_as_the_model_wrote_it_and_a_failed_request_is_counted(tmp_path, caplog):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    records = [
        {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]},
        {"messages": [QUESTION], "response": {"error": {"message": "overloaded"}}},
    ]
    prompts = read_prompts(write(tmp_path / "log.jsonl", records), answers=True)
    [exchange] = exchanges(prompts, tokenizer := byte_tokenizer(), 10)
    written = tokenizer.decode(exchange.answer)
    assert written.lstrip().startswith("<tool_call>")
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in written
    assert "Left out 1 of the log's records, which have no answer" in caplog.text


def test_a_round_ends_at_a_miss_at_its_depth_or_with_the_answer():
    guesses = [Guesses([0, 1, 0, 0, 0, 0, 0, 0], [], "a"), Guesses([2, 4], [], "b")]
    score = score_drafter("small", guesses, 3)
    assert score.categories == pytest.approx({"a": 8 / 3, "b": 1})
    assert (score.accepted_length, score.acceptance_rate) == pytest.approx((10 / 5, 5 / 7))


def test_lookups_draft_a_copy_and_nothing_of_a_new_text():
    text = list(range(200))
    logged = [Exchange(text, text, "copy"), Exchange([200], text, "new")]
    hello = checkpoint_of(random_model()).hello
    lengths = score_lookups(logged, hello, profile().target, lambda: None).categories
    assert lengths["copy"] > 15
    assert lengths["new"] == 1


def bench(out, *arguments):
    done = CliRunner().invoke(app, ["bench", "--out", str(out), *map(str, arguments)])
    return done, None if done.exception else json.loads((out / "results.json").read_text())


@pytest.mark.long
def test_a_log_gives_the_acceptance_length_of_a_live_run_and_a_profile(tmp_path):
    model = random_model(max_position_embeddings=2048)
    model.lm_head.weight.data[94:] *= 0.01  # it writes only ASCII, so a log keeps its tokens
    target, good = save(model, tmp_path / "target"), save(blurred(model, 0.01), tmp_path / "good")
    poor = save(blurred(model, 0.1), tmp_path / "poor")
    records = [
        {"messages": prompt.messages, "category": "ab"[at % 2], "max_tokens": 60}
        for at, prompt in enumerate(read_prompts(OWN)[:8])
    ]
    flags = "--draft-model", good, "--policy", "ordinary", "--num-speculative-tokens", 3
    with Server(target, *flags) as server:
        server.connected()
        for record in records:
            body = {"messages": record["messages"], "max_tokens": 60, "temperature": 0}
            record["response"] = server.http.post("/v1/chat/completions", json=body).json()
        log = write(tmp_path / "log.jsonl", records)
        load = "--prompts", log, "--requests", 8, "--repeats", 1
        [live] = bench(tmp_path / "live", server.url, *load)[1]["runs"]

    Path(target, "model.safetensors").unlink()
    drafters = "--draft-model", poor, "--draft-model", good
    done, results = bench(tmp_path, "--model", target, *drafters, "--log", log, "--drafts", 3)
    lookups, worse, scored = results["scores"]
    assert scored["accepted_length"] == pytest.approx(live["accepted_length"], rel=0.02)
    lengths = {name: own["accepted_length"] for name, own in live["categories"].items()}
    assert scored["categories"] == pytest.approx(lengths, rel=0.02)
    assert (lookups["drafter"], worse["drafter"]) == ("lookups", "poor")
    assert done.stdout.startswith("good drafts this log best")
    assert f"spectre serve {target} --draft-model {good}" in done.stdout
    best = load_profile(str(tmp_path))
    assert best == load_profile(str(tmp_path / "profile-good.json"))
    assert best.rank.count(0) > load_profile(str(tmp_path / "profile-poor.json")).rank.count(0)
    assert "step times are borrowed" in best.description


def test_a_drafter_that_a_log_cannot_score_is_refused_with_the_reason(tmp_path):
    pair = saved_pair("eagle3-specforge", tmp_path)
    other = shutil.copytree(pair.target, tmp_path / "other")
    byte_tokenizer(swap=(97, 98)).save_pretrained(other)
    log = write(tmp_path / "log.jsonl", [{"prompt": "Why?", "answer": "Because."}])
    for drafter, cause in (pair.head, "is a draft head"), (other, "has another tokenizer"):
        done, _ = bench(tmp_path, "--model", pair.target, "--draft-model", drafter, "--log", log)
        assert cause in str(done.exception)
    done, _ = bench(tmp_path, "--model", pair.target, "--log", OWN)
    assert "No record of --log has an answer" in str(done.exception)
