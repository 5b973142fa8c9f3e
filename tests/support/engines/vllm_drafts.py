"""Prints the drafts that stock vLLM's own heads make. It runs in vLLM's environment.

Its one argument has those of `drafts_of`, as JSON.
"""

import importlib
import json
import os
import sys
from unittest import mock

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from vllm import LLM, ModelRegistry, SamplingParams, _custom_ops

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
    _custom_ops.rms_norm = rms_norm
    allow_qwen3_5()
    print("\n" + json.dumps(drafts_of(**json.loads(sys.argv[1]))))
