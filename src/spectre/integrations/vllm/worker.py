"""What every rank runs: vLLM's own worker, with Spectre's model runner."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from spectre.errors import SetupError
from spectre.integrations.vllm import SCHEDULER

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
else:
    raise SetupError(f"Spectre's plugin has no worker for {current_platform.device_name}")


class NoProposals(BaseSpeculator):
    """vLLM requires a speculator in each worker, even where there is no head."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self._nothing = torch.full(shape, -1, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, input_batch: Any, *_: object, **__: object) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]


class Worker(StockWorker):
    def __init__(self, vllm_config: Any, **more: Any) -> None:
        if vllm_config.scheduler_config.scheduler_cls != SCHEDULER:
            raise SetupError(f"Spectre needs --scheduler-cls {SCHEDULER}, which fetches the drafts")
        super().__init__(vllm_config, **more)

    def _make_model_runner(self) -> Any:
        # Imported late, as vLLM's own is: importing it touches the device.
        from spectre.integrations.vllm.runner import Runner

        return Runner(self.vllm_config, self.device)

    def init_device(self) -> None:
        super().init_device()
        if current_platform.is_cpu():  # that worker makes its runner without the method above
            self.model_runner = self._make_model_runner()
