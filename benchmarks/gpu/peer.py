"""Synthetic: Spectre, or transformers at its fastest, on the same weights and requests.

Each way needs a process of its own: compiling frees the cuBLAS workspaces of other CUDA graphs.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedModel,
)

from benchmarks.rigs.common import spread
from benchmarks.rigs.gpu import Synthetic
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace
from spectre.engine.commands import Submit
from spectre.engine.engine import Engine
from spectre.engine.process.loop import quiet_collector
from spectre.models.checkpoint import Checkpoint
from spectre.planner.trace import Trace

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAYS = ("spectre", "spectre-drafted", "compiled", "assisted", "continuous")
LONE_REQUESTS = 2  # of a run at batch 1; a larger batch has one burst
# From a batch of prompts to their answers.
Contender = Callable[[list[list[int]]], list[list[int]]]


def load(checkpoint: Checkpoint) -> PreTrainedModel:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(checkpoint.config, dtype=torch.bfloat16).eval()
    weights = model.state_dict()
    for name, tensor in checkpoint.tensors():
        weights[name].copy_(tensor)
    torch.cuda.empty_cache()
    return model


def _settings(work: Workload, **more: object) -> GenerationConfig:
    return GenerationConfig(max_new_tokens=work.answer, do_sample=False, pad_token_id=0, **more)


def generating(
    model: PreTrainedModel, settings: GenerationConfig, assistant: PreTrainedModel | None = None
) -> Contender:
    def answer(prompts: list[list[int]]) -> list[list[int]]:
        inputs = torch.tensor(prompts, device=DEVICE)
        mask = torch.ones_like(inputs)
        out = model.generate(inputs, settings, attention_mask=mask, assistant_model=assistant)
        return out[:, inputs.shape[1] :].tolist()

    return answer


def continuous(model: PreTrainedModel, work: Workload, stack: ExitStack) -> Contender:
    batching = ContinuousBatchingConfig(
        use_cuda_graph=DEVICE == "cuda",
        allow_block_sharing=False,
        max_batch_tokens=2048,
        num_blocks=4 * work.batch,
    )
    manager = stack.enter_context(
        model.continuous_batching_context_manager(
            generation_config=_settings(work, eos_token_id=-1), continuous_batching_config=batching
        )
    )

    def answer(prompts: list[list[int]]) -> list[list[int]]:
        for prompt in prompts:
            manager.add_request(prompt, max_new_tokens=work.answer)
        return [manager.get_result(timeout=60).generated_tokens for _ in prompts]

    return answer


def spectre(engine: Engine, work: Workload) -> Contender:
    def answer(prompts: list[list[int]]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        for key, prompt in enumerate(prompts):
            engine.handle(Submit(key, prompt, work.answer, ignore_eos=True))
        while not engine.idle:
            engine.step()
            for output in engine.report().outputs if engine.has_outputs else ():
                answers[output.id] += output.tokens
        return answers

    return answer


def contender(args: argparse.Namespace, trace: Trace, stack: ExitStack) -> Contender:
    work = Workload(args.batch)
    if args.way.startswith("spectre"):
        ours = Synthetic(trace, args.target, args.drafter, kv_bytes=(args.batch + 9) << 28)
        return spectre(ours.engine(private=args.way != "spectre"), work)
    model = load(synthetic(args.target, trace))
    if args.way == "compiled":
        # With a static cache, `generate` compiles its step and replays it as a CUDA graph.
        return generating(model, _settings(work, cache_implementation="static"))
    if args.way == "continuous":
        return continuous(model, work, stack)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for every length
    return generating(model, _settings(work), load(synthetic(args.drafter, trace, drafter=True)))


def tokens_a_second(answer: Contender, trace: Trace, work: Workload, repeat: int) -> float:
    """Prefill included."""
    keys = range(1000 * repeat, 1000 * repeat + (work.batch if work.batch > 1 else LONE_REQUESTS))
    prompts, answers = [trace.prompt(key, work.prompt) for key in keys], []
    began = time.perf_counter()
    for at in range(0, len(prompts), work.batch):
        answers += answer(prompts[at : at + work.batch])
    seconds = time.perf_counter() - began
    ends = sorted((prompt[-1] + work.answer) % len(trace) for prompt in prompts)
    if sorted(each[-1] for each in answers) != ends:
        raise RuntimeError("An answer left the trace")
    return sum(map(len, answers)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B")
    parser.add_argument("--batch", type=int, default=1, help="`assisted` takes only 1")
    args = parser.parse_args()
    trace, work = load_trace(), Workload(args.batch)
    with ExitStack() as stack:
        answer = contender(args, trace, stack)
        tokens_a_second(answer, trace, work, 3)  # compiles
        quiet_collector()
        rates = [tokens_a_second(answer, trace, work, repeat) for repeat in range(3)]
        print(f"{args.way}, batch {work.batch}: {spread(rates, 1)} tokens/s")


if __name__ == "__main__":
    main()
