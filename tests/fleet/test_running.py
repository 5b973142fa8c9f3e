"""What an operator sees of a running fleet, and changes in it."""

import re

import httpx
import pytest
from typer.testing import CliRunner

from benchmarks.rigs.peer import peer_of
from benchmarks.rigs.servers import free_port, wait_until
from spectre.cli import app
from spectre.models.checkpoint import hello_of
from tests.support.engines.servers import bridge
from tests.support.models import byte_tokenizer

pytestmark = pytest.mark.long


def test_status_says_who_borrows_from_whom_and_names_the_server_that_is_down(fleet):
    nobody = f"127.0.0.1:{free_port()}"
    urls = [f"{fleet.target.url}/v1/", nobody, fleet.drafter.url]
    result = CliRunner().invoke(app, ["status", *urls], env={"COLUMNS": "200"})
    target, missing, drafter = result.stdout.split("\n\n")
    assert target.startswith(f"{fleet.target.url}  {fleet.target.model}\n")
    assert re.search(r"Speed-up +\d\.\d\d× lately", target)
    assert re.search(r"Tokens +\d+% from drafter, \d+% from the model itself", target)
    figures = r" +up +\d+ +\d+% +[\d.]+ ms +[\d.]+ s"
    assert re.search(re.escape(fleet.address) + figures, target)
    assert re.search(re.escape(fleet.key_name) + figures, drafter)
    assert (result.exit_code, missing.startswith(f"http://{nobody}  cannot be read")) == (1, True)
    assert CliRunner().invoke(app, ["status", fleet.drafter.url]).exit_code == 0


def test_a_drafter_counts_a_targets_drafts_and_time_under_the_name_of_its_key(fleet):
    drafter, name = fleet.drafter, fleet.key_name
    wait_until(lambda: not drafter.metric("draft_sessions"), "it is idle")
    lent = drafter.metric("lent_seconds_total")
    assert drafter.metric("target_lent_seconds_total", target=name) == pytest.approx(lent)
    assert drafter.metric("target_judged_tokens_total", target=name) > 0
    assert f"Lending to target {name!a}" in drafter.log


def test_only_the_operator_gets_the_pages_data(fleet):
    def get(path, key):
        headers = {"x-api-key": key}
        return httpx.get(fleet.target.url + path, headers=headers, trust_env=False)

    keys = "wrong", "alices-secret", "boss-secret"
    assert [get("/status.json", key).status_code for key in keys] == [401, 403, 200]
    assert fleet.target.model not in get("/status", "wrong").text


def test_the_log_says_which_key_was_used_and_who_changed_what(fleet):
    target, drafter = fleet.target, fleet.drafter
    target.http.get("/version", headers={"authorization": "Bearer bobs-secret"})
    fleet.change(target, "/policy", policy="ordinary", num_speculative_tokens=4)
    fleet.change(drafter, "/lending", enabled=False)
    fleet.until_drafter_is("draining")
    # The engine tells its targets before it next reports to its own HTTP process.
    wait_until(lambda: drafter.metric("lending_enabled") == 0, "its metrics say so too", 10)
    fleet.change(drafter, "/lending", enabled=True, time_share=0.9)
    fleet.until_drafter_is("up")
    assert re.search(r"route=/version .* key=key-2$", target.log, re.MULTILINE)
    assert re.search(r"route=/v1/chat/completions .* key=key-1 ", target.log)
    assert re.search(r"Policy changed \S+ key=operator-1 policy=ordinary \S+=4", target.log)
    assert re.search(r"Lending changed \S+ key=operator-1 enabled=True time_share=0.9", drafter.log)


def test_a_drafter_is_removed_and_added_in_mid_answer_and_no_text_changes(fleet):
    target, options = fleet.target, {"max_tokens": 1000, "ignore_eos": True}
    expected = target.chat("Hello", **options).text

    def after(**change):
        def on_chunk(count):
            if count == 2:
                assert fleet.change(target, "/drafters", **change).is_success

        assert target.chat("Hello", on_chunk, **options).text == expected
        return target.http.get("/drafters").json()["drafters"]

    assert after(remove=[fleet.address]) == []
    wait_until(lambda: "<b>" not in target.http.get("/metrics").text, "its metrics have gone")
    wait_until(lambda: not fleet.drafter.metric("draft_sessions"), "its session is closed", 10)
    assert after(add=[fleet.address]) == [fleet.address]
    wait_until(
        lambda: fleet.generate() and target.metric("drafter_accepted_tokens_total"), "it drafts"
    )
    assert re.search(r"Drafters changed \S+ key=operator-1 added=ipc:", target.log)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"add": ["tcp://127.0.0.1:1", "localhost:7100"]}, "not a link address"),
        ({"add": ["file:///no/such/file"]}, "not a link address"),
        ({"add": [f"tcp://127.0.0.1:{port}" for port in range(1, 65)]}, "at most 64"),
        ({"remove": ["tcp://127.0.0.1:1"]}, "is not in GET /drafters"),
        ({"drafters": []}, "drafters"),
    ],
)
def test_a_bad_change_of_drafters_changes_nothing(fleet, body, cause):
    refusal = fleet.change(fleet.target, "/drafters", **body)
    assert (refusal.status_code, cause in refusal.text) == (400, True)
    assert fleet.target.http.get("/drafters").json() == {"drafters": [fleet.address]}


def test_a_server_that_started_with_no_drafter_takes_one(fleet):
    server, address = fleet.drafter, f"tcp://127.0.0.1:{free_port()}"
    assert fleet.change(server, "/drafters", add=[address]).is_success
    wait_until(lambda: server.metric("drafter_state", drafter=address, state="dead"), "it tries")
    assert fleet.change(server, "/drafters", remove=[address]).is_success
    wait_until(lambda: not server.metric("drafter_state"), "it has stopped trying")


def test_a_bridge_shows_its_targets_too(tmp_path):
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    with (
        bridge(f"http://127.0.0.1:{free_port()}", tmp_path) as lent,
        peer_of(lent.link, hello_of("big", tokenizer)) as peer,
    ):
        peer.greet()
        shown = lent.http.get("/status.json").json()
        assert (shown["model"], shown["facts"]) == (str(tmp_path), [["Lending", "stopped"]])
        assert shown["tables"][0][1][:3] == ["big", "up", "0"]
        assert "script-src 'sha256-" in lent.http.get("/status").headers["content-security-policy"]
        assert "big" in CliRunner().invoke(app, ["status", lent.url]).stdout
