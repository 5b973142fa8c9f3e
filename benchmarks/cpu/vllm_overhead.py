"""The plugin's own time in a round of vLLM, as CPU time of the engine's thread.

    .engines/vllm/bin/python -m benchmarks.cpu.vllm_overhead

vLLM's loop and scheduler, the link and the drafter's process are real. The target's forward pass is
paced, because Triton's interpreter would take seconds for it: it sleeps, and commits a small random
model's greedy answers. Counted: the adapter, the core, the link and the worker's copy of the
drafts. Not counted: vLLM's own code, and the wait for the drafter. On a GPU, what is not "between
steps" runs while the step does.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.rigs.common import Meter, save, spread
from benchmarks.rigs.servers import Server, free_port, wait_until
from benchmarks.rigs.stock import ENVIRONMENTS
from spectre.engine.sequence import first_difference
from spectre.settings import Settings

PROMPT, WARM_ROUNDS = 32, 20


def install_meter() -> Meter:
    """Adds the time in each of the plugin's methods, less that in the stock one that it calls."""
    from spectre.integrations.vllm.scheduler import Scheduler, StockScheduler
    from spectre.integrations.vllm.worker import Worker

    meter = Meter()
    for name in ("schedule", "get_grammar_bitmask", "update_from_output"):
        meter.count(Scheduler, name)
        meter.count(StockScheduler, name, -1)
    meter.count(Worker, "_place")
    meter.count(Scheduler, "_tell_drafters", part="beside")
    return meter


def pace(scheduler: Any, texts: list[list[int]], seconds: float) -> None:
    from vllm.v1.outputs import ModelRunnerOutput

    from spectre.integrations.vllm.worker import StockWorker

    def execute_model(worker: Any, step: Any) -> ModelRunnerOutput:
        worker.model_runner.add_requests(step)
        names, sampled = list(step.num_scheduled_tokens), []
        for name in names:
            request, drafts = (
                scheduler.requests[name],
                step.scheduled_spec_decode_tokens.get(name, []),
            )
            truth = texts[int(name.partition("-")[0])][request.num_tokens :]
            sampled.append(truth[: first_difference(drafts, truth) + 1])
        time.sleep(seconds)
        return ModelRunnerOutput(names, sampled_token_ids=sampled)

    StockWorker.execute_model = execute_model


def measure(
    args: argparse.Namespace, folder: str, link: str, texts: list[list[int]], meter: Meter
) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    from spectre.integrations.vllm import METHOD, SCHEDULER

    options = {"drafter": link, "policy": args.policy, "breaker_misses": 1000}
    depth = Settings(folder, policy=args.policy).depth
    engine = LLM(
        folder, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.05, max_num_seqs=args.batch, max_model_len=len(texts[0]),
        max_num_batched_tokens=args.batch * PROMPT, scheduler_cls=SCHEDULER,
        speculative_config={
            "method": METHOD, "num_speculative_tokens": depth, "speculator_options": options
        },
    ).llm_engine  # fmt: skip
    scheduler = engine.engine_core.engine_core.scheduler
    adapter = scheduler._adapter
    pace(scheduler, texts, args.step_ms / 1000)
    clock = time.pthread_getcpuclockid(adapter._thread.ident)
    wait_until(lambda: any(adapter.stats.drafters.values()), "the drafter is in use")
    sampling = SamplingParams(temperature=0, max_tokens=len(texts[0]) - PROMPT, ignore_eos=True)
    for index, text in enumerate(texts):
        engine.add_request(str(index), {"prompt_token_ids": text[:PROMPT]}, sampling)
    for _ in range(WARM_ROUNDS):
        engine.step()
    stats, rounds = adapter.stats, []
    before = stats.draft_tokens, time.clock_gettime(clock), time.monotonic()
    for _ in range(args.rounds):
        meter.seconds.clear()
        engine.step()
        rounds.append(meter.seconds.copy())
    result = {
        "ms": [1000 * each["all"] for each in rounds],
        "between_ms": [1000 * (each["all"] - each["beside"]) for each in rounds],
        "drafts_a_round": (stats.draft_tokens - before[0]) / args.rounds,
        "thread_share": (time.clock_gettime(clock) - before[1]) / (time.monotonic() - before[2]),
    }
    engine.engine_core.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--step-ms", type=float, default=200)
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    os.environ.update(ENVIRONMENTS["vllm"], VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

    import torch

    from tests.support import models

    model = models.random_model(hidden_size=128, max_position_embeddings=4096)
    prompts = torch.randint(256, (args.batch, PROMPT))
    longest = (Settings("", policy=args.policy).depth + 1) * (args.rounds + WARM_ROUNDS + 1)
    texts = model.generate(
        prompts, max_new_tokens=longest, do_sample=False, eos_token_id=-1, pad_token_id=256
    ).tolist()
    link = f"tcp://127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as drafter:
        models.save(model, target)
        models.save(models.blurred(model, 0.01), drafter)
        with Server(drafter, "--lend", link, "--kv-cache-memory-bytes", 1 << 28):
            result = measure(args, target, link, texts, install_meter())
    if not result["drafts_a_round"]:
        raise SystemExit("No drafts were verified, so the time says nothing: raise --step-ms")
    print(
        f"{args.policy}: {spread(result['ms'], 3)} ms a round, "
        f"{spread(result['between_ms'], 3)} of it between steps, "
        f"with {result['drafts_a_round']:.0f} drafts; "
        f"the metrics thread takes {result['thread_share']:.2%} of a core"
    )
    save(args.output, result)


if __name__ == "__main__":
    main()
