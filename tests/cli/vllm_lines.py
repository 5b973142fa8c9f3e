"""Command lines of `vllm serve`, with the flags that vLLM's docs and model cards give.

MODEL, DRAFT, TEMPLATE and CONFIG stand for files that `filled` puts in.
"""

import json
import os
import shlex
import subprocess

THINKING_OFF = """--default-chat-template-kwargs '{"enable_thinking": false}'"""
DRAFT_MODEL = """'{"model": "DRAFT", "num_speculative_tokens": 5, "method": "draft_model"}'"""
NGRAM = """'{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'"""
MTP = """'{"method": "mtp", "num_speculative_tokens": 1}'"""
CONFIG = 'model: MODEL\nhost: "127.0.0.1"\nuvicorn-log-level: "info"\nenable-log-requests: true\n'

# By where each was seen.
STARTING = {
    "docs: the server": "MODEL --dtype auto --api-key token-abc123",
    "docs: draft models": "MODEL --seed 42 -tp 1 --max-model-len 2048 "
    f"--gpu-memory-utilization 0.8 --speculative-config {DRAFT_MODEL}",
    "docs: draft models, 0.6": "--model MODEL --seed 42 -tp 1 --gpu_memory_utilization 0.8",
    "docs: n-grams": f"MODEL --speculative-config {NGRAM}",
    "docs: tool calling": "MODEL --enable-auto-tool-choice --tool-call-parser llama3_json "
    "--chat-template TEMPLATE",
    "docs: reasoning": f"MODEL --reasoning-parser qwen3 {THINKING_OFF}",
    "docs: a settings file": "--config CONFIG",
    "docs: generation config": "MODEL --generation-config vllm",
    "card: SmolLM3": "MODEL --enable-auto-tool-choice --tool-call-parser=hermes",
    "card: INTELLECT-3-FP8": "MODEL --enable-auto-tool-choice --tool-call-parser qwen3_coder "
    "--reasoning-parser deepseek_r1",
    "card: an R1 distil": "MODEL --api-key token-abc123 --gpu-memory-utilization 0.9 "
    "--max-model-len 4096",
}
# Each with the flag that its refusal must name.
NEEDING_VLLM = {
    "docs: Qwen": ("MODEL --tensor-parallel-size 4", "--tensor-parallel-size"),
    "docs: LoRA": ("MODEL --enable-lora --lora-modules sql-lora=/adapters/sql", "--lora-modules"),
    "docs: quantization": ("MODEL --quantization awq", "--quantization"),
    "card: DeepSeek-R1-Distill": (
        "MODEL --tensor-parallel-size 2 --max-model-len 32768 --enforce-eager",
        "--tensor-parallel-size",
    ),
    "card: Devstral": (
        "MODEL --tokenizer_mode mistral --config_format mistral --load_format mistral "
        "--tool-call-parser mistral --enable-auto-tool-choice --tensor-parallel-size 1",
        "--config-format",
    ),
    "example: Mistral Small": (
        "MODEL --tokenizer-mode mistral --config-format mistral --load-format mistral "
        "--limit-mm-per-prompt.image 4 --max-model-len 16384",
        "--limit-mm-per-prompt",
    ),
    "recipe: Qwen3.5, text": (
        "MODEL --tensor-parallel-size 8 --language-model-only --reasoning-parser qwen3 "
        "--enable-prefix-caching",
        "--tensor-parallel-size",
    ),
    "recipe: Qwen3.5, latency": (
        f"MODEL --tensor-parallel-size 8 --speculative-config {MTP} --reasoning-parser qwen3",
        "--tensor-parallel-size",
    ),
    "recipe: Qwen3.5, two nodes": (
        "MODEL --tensor-parallel-size 8 --reasoning-parser qwen3 --enable-prefix-caching "
        "--attention-backend FLASH_ATTN --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 "
        "--headless",
        "--headless",
    ),
}


def filled(line, folder, model="some/model"):
    (template := folder / "template.jinja").write_text("{{ messages[-1].content }}")
    (config := folder / "config.yaml").write_text(CONFIG.replace("MODEL", model))
    places = {"MODEL": model, "DRAFT": model, "TEMPLATE": str(template), "CONFIG": str(config)}
    for name, place in places.items():
        line = line.replace(name, place)
    return shlex.split(line)


def as_a_shell_runs(refusal, folder, **variables):
    """The arguments and Spectre's variables that the command in a refusal would get from `sh`."""
    [command] = [line for line in refusal.splitlines() if line.startswith("  ")]
    script = folder / "spectre"
    script.write_text('#!/bin/sh\nprintf "%s\\0" "$@"\nenv | grep ^SPECTRE_ >&2 || true\n')
    script.chmod(0o755)
    environment = os.environ | variables | {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True)
    verb, *arguments = done.stdout.decode().split("\0")[:-1]
    assert verb == "serve"
    return arguments, dict(line.split("=", 1) for line in done.stderr.decode().splitlines())


def after(arguments, flag):
    """The JSON that follows a flag."""
    return json.loads(arguments[arguments.index(flag) + 1])
