"""A worker extension that logs the drafts of vLLM's head, with the text that each follows."""

import json

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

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


class Extension:
    pass


GPUModelRunner.sample_tokens = sample_tokens
