"""Planted: transformers at its fastest, on the weights and requests that `decode` uses."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from benchmarks.common import spread
from benchmarks.planted import SHAPES, planted, read_trace
from benchmarks.steady import Workload
from spectre.bench.trace import Trace
from spectre.checkpoint import Checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(checkpoint: Checkpoint) -> PreTrainedModel:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(checkpoint.config, dtype=torch.bfloat16).eval()
    weights = model.state_dict()
    for name, tensor in checkpoint.tensors():
        weights[name].copy_(tensor)
    return model


def _settings(work: Workload, **more: object) -> GenerationConfig:
    return GenerationConfig(
        max_new_tokens=work.answer, do_sample=False, pad_token_id=0, eos_token_id=-1, **more
    )


def report(
    name: str,
    answer: Callable[[list[list[int]]], list[list[int]]],
    trace: Trace,
    work: Workload,
    count: int,
) -> None:
    """Three timed runs of `count` requests, prefill included, after a run that compiles."""
    rates = []
    for repeat in range(-1, 3):
        some = range(max(count * (repeat >= 0), work.batch))
        prompts = [trace.prompt(1000 * max(repeat, 0) + 1 + index, work.prompt) for index in some]
        began = time.perf_counter()
        answers = answer(prompts)
        rates.append(sum(map(len, answers)) / (time.perf_counter() - began))
        ends = sorted((prompt[-1] + work.answer) % len(trace) for prompt in prompts)
        if sorted(each[-1] for each in answers) != ends:
            raise RuntimeError("An answer left the trace")
    print(f"{name}, batch {work.batch}: {spread(rates[1:], 1)} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSONL with `rank` and `confidence` lists")
    parser.add_argument("way", choices=["compiled", "assisted", "continuous"])
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B")
    parser.add_argument("--batch", type=int, default=32, help="for continuous batching")
    args = parser.parse_args()
    trace = read_trace(args.trace)
    model, work = (
        load(planted(args.target, trace)),
        Workload(args.batch if args.way == "continuous" else 1),
    )
    assistant = load(planted(args.drafter, trace, drafter=True)) if args.way == "assisted" else None
    # With a static cache, `generate` compiles its step and replays it as a CUDA graph.
    settings = _settings(work, cache_implementation="static" if args.way == "compiled" else None)

    def one_by_one(prompts: list[list[int]]) -> list[list[int]]:
        answers = []
        for prompt in prompts:
            inputs = torch.tensor([prompt], device=DEVICE)
            mask = torch.ones_like(inputs)
            out = model.generate(inputs, settings, attention_mask=mask, assistant_model=assistant)
            answers.append(out[0, len(prompt) :].tolist())
        return answers

    if args.way != "continuous":
        report(args.way, one_by_one, trace, work, 2 if args.way == "compiled" else 1)
        return
    from transformers import ContinuousBatchingConfig

    batching = ContinuousBatchingConfig(
        use_cuda_graph=DEVICE == "cuda", allow_block_sharing=False, max_batch_tokens=2048,
        num_blocks=4 * work.batch, page_size=256,
    )  # fmt: skip
    with model.continuous_batching_context_manager(
        generation_config=settings, continuous_batching_config=batching
    ) as manager:

        def together(prompts: list[list[int]]) -> list[list[int]]:
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=work.answer)
            return [manager.get_result(timeout=60).generated_tokens for _ in prompts]

        report(args.way, together, trace, work, work.batch)


if __name__ == "__main__":
    main()
