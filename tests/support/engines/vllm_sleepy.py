"""A worker extension for fewer cores than ranks: they sleep where they would spin."""

import functools

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

# Ranks that disagree on this fall back from shared memory to gloo.
CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0)


class Extension:
    pass
