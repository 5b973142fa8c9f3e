"""Lets tiny models take the path of a long prompt's far keys. A CPU also gets a small scale."""

from unittest import mock

import pytest
import torch

from tests.support.steps import DEVICE

SMALL_SCALE = {"LEAST_FAR_KEYS": 32, "KEY_RUNS": (64, 32, 16), "QUERY_BLOCK": 8}
SMALL_SCALE["QUERY_COUNTS"] = range(8, 33, 8)


def _attention_on_a_cpu(queries, kv, scale):
    keys, values = kv.float().repeat_interleave(queries.shape[1] // kv.shape[2], 2).unbind(1)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)
    return out.to(queries.dtype).contiguous(), scores.logsumexp(2).contiguous()


def watched_library(monkeypatch):
    """Counts only the calls that a step needs, and not those that prepare other shapes."""
    far_keys = pytest.importorskip("spectre.kernels.cuda.far_keys")
    library = mock.Mock(wraps=far_keys.library_attention)
    if DEVICE.type == "cpu":
        library = mock.Mock(wraps=_attention_on_a_cpu)
        for name, value in (SMALL_SCALE | {"has_fast_cudnn_attention": lambda _: True}).items():
            monkeypatch.setattr(far_keys, name, value)
    elif not far_keys.has_fast_cudnn_attention(DEVICE):
        pytest.skip("needs a Hopper")
    monkeypatch.setattr(far_keys, "library_attention", library)
    monkeypatch.setattr(far_keys, "LEAST_LAYER_WORK", 0)
    monkeypatch.setattr(far_keys.FarKeys, "_plan", lambda *_: None)
    return library
