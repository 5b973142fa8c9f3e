"""What every rank runs: it puts the scheduler's drafts where the model runner looks for them."""

from typing import Any

import numpy as np
import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from spectre.errors import SetupError
from spectre.integrations.vllm import FLAGS, NO_DRAFT, SCHEDULER

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
else:
    raise SetupError(f"Spectre's plugin has no worker for {current_platform.device_name}")


class NoProposals(BaseSpeculator):
    """vLLM requires a speculator in each worker, but the drafts come from the scheduler."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self._nothing = torch.full(shape, NO_DRAFT, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, input_batch: Any, *_: object, **__: object) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]


class Worker(StockWorker):
    def __init__(self, vllm_config: Any, **more: Any) -> None:
        scheduling = vllm_config.scheduler_config
        if scheduling.scheduler_cls != SCHEDULER or scheduling.async_scheduling:
            raise SetupError(
                f"Spectre needs {' '.join(FLAGS)}: its scheduler fetches the drafts, "
                "and they follow from the last step's tokens"
            )
        super().__init__(vllm_config, **more)

    def execute_model(self, scheduler_output: Any) -> Any:
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            self._place(drafts)
        return super().execute_model(scheduler_output)

    @torch.inference_mode()
    def _place(self, drafts: dict[str, list[int]]) -> None:
        states = self.model_runner.req_states
        table, rows = states.draft_tokens, states.req_id_to_index
        padding = [NO_DRAFT] * table.shape[1]
        flat: list[int] = []
        for name, tokens in drafts.items():
            # vLLM pads a request that it admits with one token to go, which has no row yet.
            if tokens[0] != NO_DRAFT:
                flat.append(rows[name])
                flat += tokens
                flat += padding[len(tokens) :]
        staged = torch.from_numpy(np.array(flat, np.int64).reshape(-1, len(padding) + 1))
        staged = staged.to(table.device, non_blocking=True)
        table[staged[:, 0]] = staged[:, 1:].to(table.dtype)
