"""The race is for a GPU, but its rigs must keep working with the server that they start."""

import asyncio
import json
import subprocess
import sys
from itertools import pairwise

import pytest

from benchmarks.rigs.agents import Agents
from benchmarks.rigs.edits import Edits
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.stock import ROOT


@pytest.mark.long
def test_the_race_starts_our_server_and_checks_its_tokens(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.race", "spectre", "--loads", "remote"]
    command += ["--target", "tiny", "--batches", "1", "--repeats", "1", "--out", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert list(results) == ["remote"] and list(results["remote"]["1"]) == ["spectre"]


def test_an_agents_turn_extends_its_last_until_the_session_ends():
    agents, turns, ring = Agents(None, 0, checks=True), [], len(Edits().trace)

    async def answer(prompt, count):
        turns.append((prompt, [(prompt[-1] + 1 + place) % ring for place in range(count)]))
        if len(turns) == 40:
            raise asyncio.CancelledError
        return turns[-1][1]

    agents._answer = answer
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(agents._user(8, Workload(16, 32_000), iter(())))
    texts = [prompt + answer for prompt, answer in turns]
    extends = [later[: len(earlier)] == earlier for earlier, later in pairwise(texts)]
    assert extends.count(False) == 3 and all(text[:4000] == texts[0][:4000] for text in texts)
    assert 30_000 < max(map(len, texts)) <= 32_000
    # A part of an answer that came before could be copied. One pair may be there by chance.
    for prompt, answer in turns:
        assert len(set(pairwise(answer[::8])) & set(zip(prompt, prompt[8:], strict=False))) < 2
