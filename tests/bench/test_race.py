"""The race is for a GPU, but its rigs must keep working with the server that they start."""

import json
import subprocess
import sys

import pytest

from benchmarks.rigs.stock import ROOT


@pytest.mark.long
def test_the_race_starts_our_server_and_checks_its_tokens(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.race", "spectre", "--loads", "remote"]
    command += ["--target", "tiny", "--batches", "1", "--repeats", "1", "--out", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert list(results) == ["remote"] and list(results["remote"]["1"]) == ["spectre"]
