"""Small random models on the real vLLM: on a GPU if vLLM is installed beside one, else the CPU."""

import importlib.util
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.rigs.servers import Process
from benchmarks.rigs.stock import ENVIRONMENTS, LOOPBACK, ROOT, program
from tests.support.models import EOS, TEMPLATE, VOCAB, byte_tokenizer, random_model, save

GPU = torch.cuda.is_available() and importlib.util.find_spec("vllm") is not None
WINDOW = 256
HEAD_DRAFTS = "The head drafted "
# Sizes that vLLM's GPU kernels take. With this range, logits differ by about 1.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,  # vLLM fails if there are as many as value heads
        "linear_num_value_heads": 2,
        # All experts are used, because in bfloat16 a near-tie between two would move the logits.
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}


def tiny_model(family="llama"):
    return random_model(family, **SIZES | FAMILIES[family])


def save_seeing_model(folder):
    """A LLaVA, to which an image is four tokens."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_model().config, image_token_index=EOS + 1
    )
    config.text_config.architectures = ["LlamaForCausalLM"]
    assert config.text_config.vocab_size == VOCAB
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1
    )
    processor.save_pretrained(folder)
    saved = save(transformers.LlavaForConditionalGeneration(config), folder, tokenizer)
    # vLLM knows the names in the published checkpoints, which transformers no longer writes.
    weights = load_file(path := folder / "model.safetensors")
    old_name = partial(re.sub, r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
    save_file({old_name(name): each.clone() for name, each in weights.items()}, path)
    return saved, tokenizer


def serve(folder, *flags, engine_flags=(), env=None):
    """With vLLM's default scheduling and, on a GPU, its default graphs."""
    if GPU:
        command, environment = [sys.executable, "-m", "spectre"], LOOPBACK
        engine_flags = "--worker-extension-cls", f"{__package__}.vllm_spy.Extension", *engine_flags
    else:
        command = [program("vllm", "python"), "-m", "tests.support.engines.vllm_queued"]
        environment = ENVIRONMENTS["vllm"]
        shims = "--worker-extension-cls", f"{__package__}.vllm_shims.Extension"
        engine_flags = "--enforce-eager", "--block-size", 32, *shims, *engine_flags
    command += ["serve", folder, "--engine", "vllm", "--max-model-len", WINDOW, *flags]
    command += ["--max-num-seqs", 16, "--gpu-memory-utilization", 0.01]
    command += ["--kv-cache-memory-bytes", 1 << 28, "--", "--logprobs-mode", "processed_logprobs"]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return Process(
        folder, [*command, *engine_flags], environment | {"PYTHONPATH": path} | (env or {})
    )


def late_steps(server):
    """How many steps were prepared before their branches came, as `vllm_spy` logs them."""
    return server.log.count("Late branches")


def head_drafts(server):
    """The drafts that followed each text, as `vllm_head_spy` logs them."""
    logged = map(json.loads, re.findall(rf"{HEAD_DRAFTS}(\[.*\])", server.log))
    return {tuple(text): tuple(drafts) for text, drafts in logged}


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens at each place


def ask(server, prompt, count, **options):
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 4}
    reply = server.http.post("/v1/completions", json=body | options, timeout=280)
    assert reply.is_success, reply.text + server.log[-6000:]
    [choice] = reply.json()["choices"]
    places = choice["logprobs"]["top_logprobs"]
    logprobs = [{int(name.partition(":")[2]): p for name, p in each.items()} for each in places]
    return Answer(choice["token_ids"], logprobs)


def ask_all(server, prompts, count, at_once=4, **options):
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(lambda prompt: ask(server, prompt, count, **options), prompts))


def assert_same_but_for_near_ties(expected, answers, tolerance):
    """Greedy answers may part only where stock vLLM's own two logprobs are this close."""
    compared = 0
    for theirs, ours in zip(expected, answers, strict=True):
        for place, (token, own) in enumerate(zip(theirs.tokens, ours.tokens, strict=True)):
            logprobs = theirs.logprobs[place]
            assert abs(ours.logprobs[place][own] - logprobs[own]) < tolerance
            if own != token:
                assert logprobs[token] - logprobs[own] < tolerance
                break
            compared += 1
    # Or near-ties would have left little to compare.
    assert compared > sum(len(answer.tokens) for answer in expected) / 8
