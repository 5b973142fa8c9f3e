"""Emulated: the plugin's own time in a round of vLLM, as CPU time of the engine's thread.

    .engines/vllm/bin/python -m benchmarks.cpu.vllm_overhead

vLLM's loop and scheduler, the plugin and the link are real. Both devices are emulated, with a 32B's
and a 0.6B's times on an H200. The plugin's time is that of its scheduler, the speculator, the link,
and the worker's copy of the drafts, but not the wait for the drafter or the launch of a kernel.
The device's idle time has every cause in it.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import msgspec

from benchmarks.rigs.common import Meter, first_difference, save
from benchmarks.rigs.emulated import EmulatedDrafter, spin_until
from benchmarks.rigs.servers import wait_until
from benchmarks.rigs.stock import ENVIRONMENTS
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace
from spectre.planner.profile import load_profile

PROMPT, WINDOW, WARM_ROUNDS = 32, 2048, 60
PROFILE = "qwen3-32b-h200"
PARTS = {"all": "the plugin", "vllm": "vLLM's own scheduler", "idle": "the device idles"}


def install_meter() -> Meter:
    """Adds the time in each of the plugin's methods, less that in the stock one that it calls."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from spectre.integrations.vllm.runner import Runner
    from spectre.integrations.vllm.scheduler import Scheduler

    meter = Meter()
    for name in ("should_schedule", "schedule", "get_grammar_bitmask", "update_from_output"):
        meter.count(Scheduler, name)
        meter.count(AsyncScheduler, name, -1)
        meter.count(AsyncScheduler, name, part="vllm")
    meter.count(Runner, "prepare_inputs")
    meter.count(Runner, "_receive")
    return meter


def pace(scheduler: Any, meter: Meter) -> list[bool]:
    """Stands in for a GPU. Gives a list that grows at each verdict, by whether its step queued."""
    from vllm.v1.outputs import AsyncModelRunnerOutput

    from spectre.integrations.vllm import choosing, runner
    from spectre.integrations.vllm.runner import StockRunner
    from spectre.integrations.vllm.timing import Stopwatch, TimedOutput
    from spectre.integrations.vllm.worker import StockWorker

    cost, ring = load_profile(PROFILE).target.cost_curve(), len(load_trace())
    ends, steps, was_queued, queued = [0.0], list[Any](), list[bool](), list[bool]()

    class Verdict(AsyncModelRunnerOutput):
        def __init__(self) -> None:
            self._step = steps[-1]

        def get_output(self) -> TimedOutput:
            step, names, sampled = self._step, [], []
            slots, table = (
                step.scheduled_spec_decode_tokens,
                getattr(step, "spectre_branches", None),
            )
            for name in step.num_scheduled_tokens:
                text, drafts = scheduler.requests[name].all_token_ids, slots.get(name, [])
                if table:
                    drafts = table.follow(name, text, [], len(drafts))
                truth = [(text[-1] + 1 + place) % ring for place in range(len(drafts) + 1)]
                names.append(name)
                sampled.append(truth[: first_difference(drafts, truth) + 1])
            queued.append(was_queued[len(queued)])
            spin_until(ends[len(queued)])  # as CUDA's wait does
            seconds = cost(step.total_num_scheduled_tokens)
            return TimedOutput(names, sampled_token_ids=sampled, device_seconds=seconds)

        def get_kv_connector_output(self) -> None:
            return None

    def execute_model(worker: Any, step: Any) -> None:
        worker.model_runner.add_requests(step)
        worker.model_runner._stopwatch = Stopwatch(on_gpu=False)
        worker.model_runner._receive(worker.model_runner.prepare_inputs(step))
        was_queued.append(len(steps) > len(queued))
        steps.append(step)
        begins = max(ends[-1], time.monotonic())
        meter.seconds["idle"] += begins - ends[-1]
        ends.append(begins + cost(step.total_num_scheduled_tokens))

    batch = MagicMock()
    StockRunner.prepare_inputs = lambda runner, step: batch
    StockWorker.execute_model = execute_model
    StockWorker.sample_tokens = lambda worker, masks: Verdict()
    # Triton's interpreter says nothing of a launch's time.
    choosing.follow = runner.combine_sampled_and_draft_tokens = lambda *tensors: None
    return queued


def start_vllm(args: argparse.Namespace, folder: str, link: str) -> Any:
    from vllm import LLM

    import tests.support.engines.vllm_queued  # noqa: F401
    from spectre.integrations.vllm import METHOD, SCHEDULER, depths, scheduler, stepping
    from spectre.speculation.policy.estimates import Stepping

    # Steps are padded as they are on a GPU, though no graph is captured here.
    scheduler.captured_depths = lambda _: dict.fromkeys(range(1, depths.DEEP + 1), args.batch)
    stepping.of = lambda _: Stepping(has_mailbox=True)
    checkpoint = synthetic("tiny", load_trace())
    checkpoint.config.save_pretrained(folder)
    checkpoint.tokenizer.save_pretrained(folder)
    options = {"drafter": link, "policy": args.policy}
    return LLM(
        folder, dtype="bfloat16", load_format="dummy", enforce_eager=True, max_model_len=WINDOW,
        kv_cache_memory_bytes=1 << 30, gpu_memory_utilization=0.05, max_num_seqs=args.batch,
        max_num_batched_tokens=WINDOW, enable_prefix_caching=False, scheduler_cls=SCHEDULER,
        speculative_config={"method": METHOD, "speculator_options": options},
    ).llm_engine  # fmt: skip


def measure(engine: Any, args: argparse.Namespace) -> dict[str, Any]:
    from vllm import SamplingParams

    scheduler, trace = engine.engine_core.engine_core.scheduler, load_trace()
    adapter, meter = scheduler._adapter, install_meter()
    queued = pace(scheduler, meter)

    def round_ms() -> dict[str, float]:
        meter.seconds.clear()
        verdicts = len(queued)
        while len(queued) == verdicts:
            engine.step()
        return {part: 1000 * meter.seconds[part] for part in PARTS}

    if not args.at_rest:
        wait_until(lambda: any(adapter.stats.drafters.values()), "the drafter is in use")
    sampling = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
    for index in range(args.batch):
        engine.add_request(str(index), {"prompt_token_ids": trace.prompt(index, PROMPT)}, sampling)
    for _ in range(WARM_ROUNDS):
        round_ms()
    drafts_before = adapter.stats.draft_tokens
    return {
        "ms": [round_ms() for _ in range(args.rounds)],
        "queued_share": sum(queued[WARM_ROUNDS:]) / args.rounds,
        "drafts_a_round": (adapter.stats.draft_tokens - drafts_before) / args.rounds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--at-rest", action="store_true", help="the drafter is not up")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    os.environ.update(ENVIRONMENTS["vllm"], VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    times = msgspec.structs.replace(load_profile(PROFILE).drafter, host=0.0, host_per_row=0.0)
    with contextlib.ExitStack() as stack:
        drafter = stack.enter_context(contextlib.closing(EmulatedDrafter()))
        engine = start_vllm(
            args, stack.enter_context(tempfile.TemporaryDirectory()), drafter.address
        )
        if not args.at_rest:
            stack.enter_context(drafter.lending(times, load_trace()))
        stack.callback(engine.engine_core.shutdown)
        result = measure(engine, args)
    if not (result["drafts_a_round"] or args.at_rest):
        raise SystemExit("No drafts were verified, so the time says nothing")
    print(f"{result['drafts_a_round']:.0f} drafts a round; {result['queued_share']:.0%} queued")
    for part, name in PARTS.items():
        print(f"{name}: {statistics.mean(each[part] for each in result['ms']):.2f} ms a round")
    save(args.output, result)


if __name__ == "__main__":
    main()
