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
    "convolve", "scan", "finish", "sample",
}  # fmt: skip


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", SUPPORTED_GPUS, ids=lambda each: "sm{}{}".format(*each))
def test_the_kernels_compile_and_fit_in_shared_memory(capability):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compiling", *map(str, capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    launches = list(map(json.loads, done.stdout.splitlines()))
    names = {name for name, _ in launches}
    assert names >= IN_EVERY_GPU
    assert [each for each in launches if each[1] > SHARED_KIB[capability] << 10] == []
    assert ("library GEMM by blocks" in names) == (capability == (9, 0))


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
