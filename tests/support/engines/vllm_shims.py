"""A worker extension with what vLLM lacks on a CPU with few cores. Stock servers get it too."""

import functools

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

import tests.support.engines.vllm_spy  # noqa: F401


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


# Ranks sleep where they would spin, and use gloo in place of shared memory.
CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0)
# Replicas of a mixture of experts need these two.
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
# Triton's interpreter fails on vLLM's kernel for this.
StructuredOutputsWorker.apply_grammar_bitmask = apply_grammar_bitmask


class Extension:
    pass
