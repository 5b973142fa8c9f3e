"""Peers and key files of earlier releases, taken from git's history, meet today's code."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.link.keys import load_key
from tests.support.models import byte_tokenizer, greedy_answer, save

# Both speak version 1 of the link.
FIRST_RELEASE, SECOND_RELEASE = "1db5a7d", "6fc2fcc"
PROMPT, COUNT = [5, 6, 7, 8], 40
REFUSAL = "the target speaks protocol version {} and the drafter {}"


def released(commit, folder):
    """The environment in which `python -m spectre` is that release."""
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {commit}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


@pytest.mark.parametrize(("old", "versions"), [("target", (1, 2)), ("drafter", (2, 1))])
def test_a_half_upgraded_pair_says_so_once_and_loses_no_request(model, tmp_path, old, versions):
    link, folder = f"tcp://127.0.0.1:{free_port()}", save(model, tmp_path / "model")
    environment, refusal = released(SECOND_RELEASE, tmp_path), REFUSAL.format(*versions)

    def start(role, *flags):
        flags += "--dtype", "float32", "--kv-cache-memory-bytes", 1 << 24
        return Server(folder, *flags, env=environment if role == old else None)

    with start("drafter", "--lend", link) as drafter, start("target", "--drafter", link) as target:
        target.ready()
        wait_until(lambda: refusal in target.log and refusal in drafter.log, "both log the cause")
        for policy in ("auto", "ordinary", "parallel", "hybrid"):
            target.http.put("/policy", json={"policy": policy}).raise_for_status()
            body = {"prompt": PROMPT, "max_tokens": COUNT, "temperature": 0, "ignore_eos": True}
            text = target.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
            assert text == byte_tokenizer().decode(greedy_answer(model, PROMPT, COUNT), True)
        assert drafter.ready().metric("draft_sessions") == 0
        assert [side.log.count(refusal) for side in (target, drafter)] == [1, 1]
        assert "malformed" not in target.log + drafter.log


@pytest.mark.parametrize("commit", [FIRST_RELEASE, SECOND_RELEASE])
def test_a_releases_key_files_still_open(commit, tmp_path):
    command = [sys.executable, "-m", "spectre", "keygen", "keys", "--target", "chat"]
    subprocess.run(command, cwd=tmp_path, env=released(commit, tmp_path), check=True)
    drafter = load_key(str(tmp_path / "keys/drafter.key"), lending=True)
    target = load_key(str(tmp_path / "keys/chat.key"))
    assert (list(drafter.targets), target.drafter) == (["chat"], drafter.drafter)
