"""The plugin's own time in a round of the real vLLM, as CPU time of the engine's thread.

    .engines/vllm/bin/python -m benchmarks.vllm_overhead

The models are small and random, since the plugin's work does not depend on them. The drafter is a
real process. Its time, the wait for it, and vLLM's own code are not counted; the core, the link,
the copy of drafts on the worker, and the thread that publishes metrics are.
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.common import save, spread
from benchmarks.servers import Server, free_port
from benchmarks.stock import ENVIRONMENTS

PROMPT, WARM_ROUNDS = 128, 8


class Meter:
    def __init__(self) -> None:
        self.seconds = 0.0

    def count(self, owner: type, name: str, sign: int = 1) -> None:
        inner = getattr(owner, name)

        def timed(*args: object, **kwargs: object) -> object:
            began = time.thread_time()
            try:
                return inner(*args, **kwargs)
            finally:
                self.seconds += sign * (time.thread_time() - began)

        setattr(owner, name, timed)


def install_meter() -> Meter:
    """Adds the time in each of the plugin's methods, less that in the stock one that it calls."""
    from spectre.integrations.vllm.scheduler import Scheduler, StockScheduler
    from spectre.integrations.vllm.worker import Speculator, Worker

    meter = Meter()
    for name in ("schedule", "update_from_output"):
        meter.count(Scheduler, name)
        meter.count(StockScheduler, name, -1)
    meter.count(StockScheduler, "update_draft_token_ids", -1)
    meter.count(Worker, "_place")
    meter.count(Speculator, "propose")
    return meter


def measure(args: argparse.Namespace, folder: str, link: str, policy: str, meter: Meter) -> dict:
    from vllm import LLM, SamplingParams

    from spectre.integrations.vllm import METHOD, SCHEDULER

    options = {"drafter": link, "policy": policy, "breaker_misses": 1000}
    depth = 8 if policy == "auto" else 3
    answer = (depth + 1) * (args.rounds + WARM_ROUNDS)
    engine = LLM(
        folder, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.05, max_num_seqs=args.batch, max_model_len=PROMPT + answer,
        max_num_batched_tokens=args.batch * PROMPT, scheduler_cls=SCHEDULER,
        speculative_config={
            "method": METHOD, "num_speculative_tokens": depth, "speculator_options": options
        },
    ).llm_engine  # fmt: skip
    speculation = engine.engine_core.engine_core.scheduler._speculation
    tender = next(thread for thread in threading.enumerate() if thread.name == "spectre")
    clock, rng = time.pthread_getcpuclockid(tender.ident), random.Random(0)
    sampling = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True)
    for index in range(args.batch):
        prompt = [rng.randrange(256) for _ in range(PROMPT)]
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    for _ in range(WARM_ROUNDS):
        engine.step()
    stats, times = speculation.stats, []
    before = stats.draft_tokens, time.clock_gettime(clock), time.monotonic()
    for _ in range(args.rounds):
        meter.seconds = 0.0
        engine.step()
        times.append(1000 * meter.seconds)
    result = {
        "ms": times,
        "drafts_a_round": (stats.draft_tokens - before[0]) / args.rounds,
        "thread_share": (time.clock_gettime(clock) - before[1]) / (time.monotonic() - before[2]),
    }
    engine.engine_core.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--policies", nargs="+", default=["ordinary", "parallel", "hybrid", "auto"])
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    os.environ.update(ENVIRONMENTS["vllm"], VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

    from tests.support import models

    model = models.random_model(hidden_size=128, max_position_embeddings=4096)
    link, results, meter = f"tcp://127.0.0.1:{free_port()}", {}, install_meter()
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as drafter:
        models.save(model, target)
        models.save(models.blurred(model, 0.01), drafter)
        with Server(drafter, "--lend", link, "--kv-cache-memory-bytes", 1 << 28) as lender:
            lender.ready()
            for policy in args.policies:
                result = results[policy] = measure(args, target, link, policy, meter)
                print(
                    f"{policy}: {spread(result['ms'], 3)} ms a round, "
                    f"mean {statistics.mean(result['ms']):.3f}, "
                    f"with {result['drafts_a_round']:.0f} drafts; "
                    f"the metrics thread takes {result['thread_share']:.2%} of a core",
                    flush=True,
                )
    save(args.output, results)


if __name__ == "__main__":
    main()
