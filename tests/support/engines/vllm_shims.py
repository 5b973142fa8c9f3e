"""A worker extension with what vLLM lacks on a CPU with few cores. Stock servers get it too."""

import functools
import importlib
import sys
from unittest import mock

import torch
import torch.distributed as dist
from vllm import ModelRegistry, _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

import tests.support.engines.vllm_spy  # noqa: F401

QWEN3_5 = {
    "vllm.model_executor.models.qwen3_5": ["Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"],
    "vllm.model_executor.models.qwen3_5_mtp": ["Qwen3_5MTP", "Qwen3_5MoeMTP"],
}
_rms_norm = _custom_ops.rms_norm


def rms_norm(out, x, gains, epsilon):
    """DFlash norms all layers' keys at once, and the CPU's kernel would use the first's gains."""
    if gains.ndim == 1:
        return _rms_norm(out, x, gains, epsilon)
    normed = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon)
    return out.copy_(normed * gains[:, None, None])


def allow_qwen3_5():
    """Its module imports torchvision, which this environment lacks and which text does not need.

    vLLM would import it in another process too, unless it is given the classes.
    """
    stubs = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    sys.modules.update({name: mock.MagicMock() for name in stubs})
    for module in map(importlib.import_module, QWEN3_5):
        for name in QWEN3_5[module.__name__]:
            ModelRegistry.register_model(name, getattr(module, name))


def all_gatherv(self, tensors, dim, sizes):
    every_ranks = [None] * self.world_size
    dist.all_gather_object(every_ranks, [each.clone() for each in tensors], self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*every_ranks, strict=True)]


def reduce_scatterv(self, tensor, dim, sizes):
    dist.all_reduce(total := tensor.clone(), group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


def apply_grammar_bitmask(self, logits, batch, names, masks):
    tokens, starts = torch.arange(logits.shape[1]), batch.cu_num_logits.tolist()
    allowed = torch.from_numpy(masks.copy())[:, tokens // 32] >> tokens % 32 & 1
    for name, own in zip(names, allowed.split(self.mask_stride), strict=True):
        row = batch.req_ids.index(name)
        scores = logits[starts[row] : starts[row + 1]]
        scores.masked_fill_(own[: len(scores)] == 0, -torch.inf)


_custom_ops.rms_norm = rms_norm
# Ranks sleep where they would spin, and use gloo in place of shared memory.
CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0)
# Replicas of a mixture of experts need these two.
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
# Triton's interpreter fails on vLLM's kernel for this.
StructuredOutputsWorker.apply_grammar_bitmask = apply_grammar_bitmask


class Extension:
    pass
