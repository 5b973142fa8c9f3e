"""The kernels compile for each supported GPU, and any other GPU is refused. None is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from spectre.errors import NeedsVllm
from spectre.kernels.devices import SUPPORTED_GPUS
from spectre.models.checkpoint import open_models
from spectre.settings import Settings

ROOT = Path(__file__).parents[2]
# The most shared memory that one block of threads may have, by compute capability.
SHARED_KIB = {
    (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227,
    (10, 0): 227, (10, 3): 227, (12, 0): 99, (12, 1): 99,
}  # fmt: skip
IN_EVERY_GPU = {
    "rotate_and_store", "paged_attention", "rms_norm", "gate", "route", "expert_product", "gather",
    "convolve", "scan", "finish", "sample", "receive", "match", "lay_out", "commit", "fork",
    "rebase", "plan_parts", "tiled_product", "scan_by_token", "finish_tiles", "finish_trees",
}  # fmt: skip


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_kernels_compile_and_fit_in_shared_memory():
    pytest.importorskip("triton")
    # One process takes all the GPUs, since importing torch for each would add half a minute.
    command = [sys.executable, "-m", "tests.support.compiling"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    # Shared memory is laid out before the assembler runs, so its optimiser only costs time here.
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = list(map(json.loads, done.stdout.splitlines()))
    for capability in SUPPORTED_GPUS:
        launches = [(name, shared) for gpu, name, shared in printed if tuple(gpu) == capability]
        names, limit = {name for name, _ in launches}, SHARED_KIB[capability] << 10
        assert names >= IN_EVERY_GPU, capability
        assert [each for each in launches if each[1] > limit] == [], capability
        assert ("library GEMM by blocks" in names) == (capability == (9, 0)), capability
        in_gluon = {"prompt_attention", "fp8_product"}
        assert names & in_gluon == (in_gluon if capability == (9, 0) else set()), capability
        if capability == (9, 0):  # the plan counts on two programs for each multiprocessor
            assert 2 * min(size for name, size in launches if name == "paged_attention") < limit


@pytest.mark.parametrize(
    ("name", "capability", "hip"), [("Tesla T4", (7, 5), None), ("AMD MI210", (9, 0), "7.0")]
)
def test_another_gpu_is_refused_by_name_before_the_model_is_looked_for(
    monkeypatch, tmp_path, name, capability, hip
):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.raises(NeedsVllm, match=rf"{name} is not supported.*8\.0.*--device cpu"):
        open_models(Settings(str(tmp_path / "absent")))
