"""Prints the drafts that stock vLLM's own heads make. It runs in vLLM's environment.

Its one argument has those of `drafts_of`, as JSON.
"""

import json
import os
import sys

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams

from tests.support.engines.vllm_shims import allow_qwen3_5


def drafts_of(target, config, dtype, prompts, count):
    """For each prompt: the answer, and the drafts that followed each length of the text."""
    llm = LLM(
        target, speculative_config=config, dtype=dtype, enforce_eager=True, max_model_len=256,
        kv_cache_memory_bytes=1 << 27, gpu_memory_utilization=0.01, max_num_seqs=2,
        max_num_batched_tokens=256, enable_prefix_caching=False, async_scheduling=False,
        worker_extension_cls="tests.support.engines.vllm_shims.Extension",
    )  # fmt: skip
    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    propose, rounds = runner.speculator.propose, []

    def recorded(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        [row] = runner.req_states.req_id_to_index.values()
        rounds.append((int(runner.req_states.total_len.gpu[row]), drafts[0].tolist()))
        return drafts

    runner.speculator.propose, found = recorded, []
    for prompt in prompts:
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        [output] = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
        found.append({"answer": output.outputs[0].token_ids, "drafts": rounds[:]})
        rounds.clear()
    return found


if __name__ == "__main__":
    allow_qwen3_5()
    print("\n" + json.dumps(drafts_of(**json.loads(sys.argv[1]))))
