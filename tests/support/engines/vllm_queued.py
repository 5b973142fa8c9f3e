"""The `spectre` command, with vLLM stepping on a CPU as it does on a GPU.

Scheduling is asynchronous, and a lone worker is in the scheduler's process.
vLLM's other processes import this module again as they start, so they get the same change.
"""

import os

from vllm.platforms.cpu import CpuPlatform

from spectre.integrations.vllm import stepping

stock_update, real_stepping = CpuPlatform.check_and_update_config, stepping.of


def update(config):
    backend = config.parallel_config.distributed_executor_backend
    stock_update(config)
    config.parallel_config.distributed_executor_backend = backend
    config.scheduler_config.async_scheduling = True


CpuPlatform.check_and_update_config = staticmethod(update)
# As on a GPU, the policy may then draft during a step, which is what gives a queued step branches.
stepping.of = lambda config: real_stepping(config)._replace(overlaps=True, shares_cores=False)
if "NEEDS_QWEN3_5" in os.environ:
    from tests.support.engines.vllm_shims import allow_qwen3_5

    allow_qwen3_5()

if __name__ == "__main__":
    from spectre.cli import main

    main()
