"""How vLLM runs its steps, as the policy needs to know it."""

from typing import Any

from vllm.platforms import current_platform

from spectre.integrations.vllm.depths import head_depth
from spectre.speculation.policy.estimates import Stepping


def of(config: Any) -> Stepping:
    parallel, on_cpu = config.parallel_config, bool(current_platform.is_cpu())
    one_thread = parallel.distributed_executor_backend == "uni"
    has_head = head_depth(config.speculative_config) > 0
    return Stepping(
        # With no worker process and no GPU, dispatching a step returns only when it is over.
        overlaps=not (one_thread and on_cpu),
        has_mailbox=one_thread,  # the worker can then call the scheduler for a step's branches
        # Replicas that do not step together are each told that they are the only one.
        may_wait=parallel.data_parallel_size == 1,
        # A head drafts for the round in which a new copy has not been found yet. In a pipeline,
        # only the last stage has a verdict as soon as it is made.
        queues_copies=has_head and parallel.pipeline_parallel_size == 1,
        stages=parallel.pipeline_parallel_size,
        uuid="" if on_cpu else _first_gpu(),
        shares_cores=on_cpu,
    )


def _first_gpu() -> str:
    """Its UUID, as PyTorch spells it. vLLM asks NVML, which creates no CUDA context."""
    try:
        return str(current_platform.get_device_uuid(0)).removeprefix("GPU-")
    except Exception:  # not every platform can tell, and each has errors of its own
        return ""
