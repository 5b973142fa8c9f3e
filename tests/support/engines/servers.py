"""The stock engines and the bridge as processes, started as their users start them."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import hf_hub_download

from benchmarks.rigs.servers import Process, free_port
from benchmarks.rigs.stock import ENVIRONMENTS, ROOT, program

PROMPTS = (
    "The sky is blue because",
    "def is_prime(n):\n",
    "Once upon a time, in a village by the sea,",
    "To make bread, you need",
    "The three laws of motion are",
    "Dear neighbour,\n\nI am writing to",
)
ANSWER = 36
MODEL_FILES = [
    "config.json", "generation_config.json", "model.safetensors", "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json",
]  # fmt: skip
# vLLM's KV cache has room for half of the prompts at once, but not for all.
CPU_FLAGS = {
    "vllm": "--enforce-eager --kv-cache-memory-bytes 20000000 --gpu-memory-utilization 0.05 "
    "--block-size 32 --num-gpu-blocks-override 8 --max-num-batched-tokens 64 "
    "--worker-extension-cls tests.support.engines.vllm_shims.Extension",
    "sglang": "--device cpu --attention-backend torch_native --sampling-backend pytorch "
    "--grammar-backend none --max-total-tokens 512 --sleep-on-idle",
}


def stock(engine, model, *flags, ranks=1, engine_flags=(), env=None):
    """`spectre serve --engine`. Without --drafter, that is the engine as its makers ship it."""
    # From a folder, because the engines spend many seconds asking the hub for optional files.
    folder = model
    if not os.path.isdir(model):
        [folder] = {os.path.dirname(hf_hub_download(model, name)) for name in MODEL_FILES}
    command = [program(engine, "spectre"), "serve", folder, "--engine", engine]
    command += ["--dtype", "float32"]
    command += ["--max-model-len", 128, "--max-num-seqs", 8, *flags, "--"]
    command += [*CPU_FLAGS[engine].split(), "--tensor-parallel-size", ranks, *engine_flags]
    cores = sorted(os.sched_getaffinity(0))
    binding = "|".join(str(cores[rank % len(cores)]) for rank in range(ranks))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    more = {"SGLANG_CPU_OMP_THREADS_BIND": binding, "PYTHONPATH": path}
    return Process(folder, command, ENVIRONMENTS[engine] | more | (env or {}))


def llama_server(path):
    command = [program("llama", "llama-server"), "--model", path, "--host", "127.0.0.1"]
    return Process(str(path), [*command, "--threads", 1, "--ctx-size", 2048, "--parallel", 4])


def bridge(url, tokenizer, *flags):
    link = f"tcp://127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "spectre", "bridge", url, "--tokenizer", tokenizer]
    process = Process(tokenizer, [*command, "--lend", link, *flags])
    process.link = link
    return process


def stream(server, prompt, tokens=ANSWER):
    return server.client.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=tokens,
        temperature=0,
        stream=True,
        timeout=240,
    )


def text_of(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks if chunk.choices)


def answers(server, prompts=PROMPTS, at_once=3):
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(lambda prompt: text_of(stream(server, prompt)), prompts))
