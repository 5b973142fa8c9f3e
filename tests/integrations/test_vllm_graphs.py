import json
import os
import subprocess
import sys

import pytest

from benchmarks.rigs.stock import ENVIRONMENTS, LOOPBACK, program
from tests.support.engines.tiny_vllm import GPU, tiny_model
from tests.support.models import save

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


def test_a_step_with_a_prompt_gets_larger_graphs_unless_the_user_has_chosen(tmp_path):
    python = sys.executable if GPU else program("vllm", "python")
    command = [python, "-m", "tests.support.engines.vllm_graph_sizes", save(tiny_model(), tmp_path)]
    environment = os.environ | (LOOPBACK if GPU else ENVIRONMENTS["vllm"])
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    graphs = json.loads(done.stdout.splitlines()[-1])
    plugin, stock = graphs["plugin"], graphs["stock"]
    assert plugin["with_prompts"] == [*stock["with_prompts"], *range(544, 1025, 32)]
    assert (plugin["largest"], plugin["largest_full"]) == (1024, 512)
    assert [plugin[step] for step in ("plain", "padded", "prompt")] == [
        [32, 1],
        [96, 3],
        [608, None],
    ]
    assert stock["largest"] == graphs["chosen"]["largest"] == 512
    assert graphs["small"]["largest"] < 512
