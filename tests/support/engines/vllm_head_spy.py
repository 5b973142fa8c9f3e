"""A worker extension that logs the drafts of vLLM's head, with the text that each follows.

On a CPU, it also has the plugin time steps at start-up, as it does on a GPU.
"""

import json
import os
import time

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.gpu import async_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from spectre.integrations.vllm import start_up, stepping, worker
from tests.support.engines.tiny_vllm import GPU, HEAD_DRAFTS

if GPU:
    import tests.support.engines.vllm_spy
else:
    import tests.support.engines.vllm_shims  # noqa: F401

stock_sample_tokens = GPUModelRunner.sample_tokens


def sample_tokens(runner, *args, **kwargs):
    batch, states = runner.execute_model_state.input_batch, runner.req_states
    output = stock_sample_tokens(runner, *args, **kwargs)
    if runner.speculator and get_tensor_model_parallel_rank() == 0:
        for row in batch.idx_mapping_np:
            length = int(states.total_len.gpu[row])
            drafts = [token for token in states.draft_tokens[row].tolist() if token >= 0]
            if drafts and length > states.prefill_len.np[row]:
                text = states.all_token_ids.gpu[row, :length].tolist()
                print(HEAD_DRAFTS + json.dumps([text, drafts]), flush=True)
    return output


class Mark:
    """Stands for a GPU's event."""

    def record(self):
        self.at = time.monotonic()

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        return 1000 * (later.at - self.at)


def warm_up_and_capture(self):
    """A CPU's worker has no graphs to capture, and so would not time its steps either."""
    times = worker.StockWorker.compile_or_warm_up_model(self)
    self.model_runner.capture_model()
    return times


class Extension:
    pass


GPUModelRunner.sample_tokens = sample_tokens
if "NO_STEP_IS_HELD" in os.environ:
    stepping.of = lambda config, of=stepping.of: of(config)._replace(may_wait=False)
if not GPU:
    worker.Worker.compile_or_warm_up_model = warm_up_and_capture
    async_utils.StepTimingEvents = lambda events=async_utils.StepTimingEvents: events(
        *(Mark() for _ in range(4))
    )
    start_up.sizes_to_time, start_up.REPEATS = lambda config: [1, 4, 16, 64], 1
