"""Synthetic: Spectre against stock vLLM on one GPU, with the same weights and one client over HTTP.

    python -m benchmarks.gpu.race vllm,plugin,spectre vllm,vllm-draft:4,spectre-draft

Each argument is a group of servers that are loaded together and take turns to be measured, so it
must fit in the GPU's memory. vLLM must be installed beside Spectre. The servers are:

  vllm           as it comes, which every ratio is against
  vllm-fp8       with weights that it quantises as they load
  vllm-draft:N   with its own draft_model, and N drafts
  vllm-dflash:N  with a DFlash head, and N drafts; likewise vllm-eagle3:N and vllm-mtp:N
  plugin         vLLM with Spectre's plugin: at rest, and with an emulated drafter
  spectre        Spectre's engine: at rest, and with an emulated drafter
  spectre-draft  Spectre's engine with --draft-model
  spectre-dflash the same with a DFlash head; likewise spectre-eagle3 and spectre-mtp. Add :chains
                 for no trees, or :remote for an emulated drafter too
  plugin-dflash  the plugin beside vLLM's DFlash, with no depth given and no drafter up; likewise
                 plugin-eagle3 and plugin-mtp. Add :remote for an emulated drafter

An emulated drafter stands for a second GPU. A head has random weights, and its drafts are accepted
as often as that drafter's are right. vLLM's answers with a head are then counted, and not checked.

At rest, the drafter is not yet up in the first repeat, and has stopped answering in the others.
If a server fails, the others go on, and the command ends with an error.
"""

import argparse
import asyncio
import contextlib
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.rigs.common import save, spread
from benchmarks.rigs.controls import by_kind
from benchmarks.rigs.entrants import Condition, Entrant, is_known
from benchmarks.rigs.readings import Readings
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.streams import Editors, Speed, Users, open_client
from benchmarks.rigs.traces import load_trace

# Agreement varies along the trace, so a lone user with drafts asks more often than one without.
LONE_REQUESTS = {True: 8, False: 2}
LONE_WARM_TOKENS = {True: 300, False: 8}

# For --profile. Decoding is timed around 512 tokens of context, once each request has begun.
LONG_PROMPT, SHORT_PROMPT, ANSWER, PROFILED_BATCHES = 2000, 448, 160, (1, 32)

Results = dict[str, dict[int, list[Speed]]]


async def measure(
    entrant: Entrant, work: Workload, args: argparse.Namespace, readings: Readings, *, drafted: bool
) -> Speed:
    async with open_client(entrant.server.url) as client:
        users = Users(client, load_trace(), checks=entrant.checks_answers)
        if args.edits:
            users = Editors(client, work, checks=entrant.checks_answers)
        if work.batch == 1:
            keys = range(LONE_REQUESTS[drafted])
            return await users.alone(keys, LONE_WARM_TOKENS[drafted], readings)
        return await users.crowd(work, args.seconds, readings)


async def profile(entrant: Entrant) -> None:
    """Where the GPU's time goes, in a prefill and in plain steps."""
    controls, trace = entrant.controls, load_trace()

    def show(work: str, count: float) -> None:
        kernels = controls.stop_timing()
        times = ", ".join(f"{kind} {ms / count:.2f}" for kind, ms in by_kind(kernels).items())
        print(f"{entrant.name}, ms for {work}: {times}")
        for name in list(kernels)[:12]:
            print(f"    {kernels[name] / count:6.2f} {name[:80]}", flush=True)

    entrant.rest()
    async with open_client(entrant.server.url) as client:
        new_users = partial(Users, client, trace, checks=entrant.checks_answers)
        await new_users().ask(0, LONG_PROMPT, 1)
        controls.start_timing()
        await new_users().ask(1, LONG_PROMPT, 1)
        show(f"a prefill of {LONG_PROMPT}", 1)
        for batch in PROFILED_BATCHES:
            tokens = await new_users().together(batch, SHORT_PROMPT, ANSWER, controls.start_timing)
            show(f"a step at batch {batch}", max(tokens, 1) / batch)


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.results: Results = defaultdict(lambda: defaultdict(list))
        self.gpus: dict[str, int] = {}  # that each row of the results uses
        self.failed: set[str] = set()

    def run(self) -> None:
        with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:

            def start(names: list[str]) -> list[Entrant]:
                entrants = (Entrant(name, self._args, Path(home)) for name in names)
                return [stack.enter_context(contextlib.closing(each)) for each in entrants]

            group = start(self._args.groups[0])
            for names in [*self._args.groups[1:], []]:
                following = start(names)  # these do their imports while this group loads
                self._run_group(group)
                group = following

    def _run_group(self, group: list[Entrant]) -> None:
        began = time.monotonic()
        for entrant in group:
            entrant.controls.let_load()
        for entrant in self._survivors(group):
            with self._may_fail(entrant):
                entrant.server.ready()
                print(f"{entrant.name} is ready after {time.monotonic() - began:.0f} s", flush=True)
        for entrant in self._survivors(group * self._args.repeats):
            with self._may_fail(entrant), contextlib.closing(entrant.conditions()) as conditions:
                for condition in conditions:
                    self._repeat(entrant, condition)
        # This comes last, because a process that has been profiled launches kernels more slowly.
        for entrant in self._survivors(group):
            if entrant.name in self._args.profile:
                with self._may_fail(entrant):
                    asyncio.run(profile(entrant))
        for entrant in group:
            entrant.close()

    def _survivors(self, entrants: list[Entrant]) -> Iterator[Entrant]:
        return (entrant for entrant in entrants if entrant.name not in self.failed)

    @contextlib.contextmanager
    def _may_fail(self, entrant: Entrant) -> Iterator[None]:
        try:
            yield
        except Exception:
            print(f"{entrant.name} failed: {traceback.format_exc()[-3000:]}", flush=True)
            self.failed.add(entrant.name)
            entrant.close()

    def _repeat(self, entrant: Entrant, condition: Condition) -> None:
        args, (name, drafted, gpus) = self._args, condition
        self.gpus[name] = gpus
        for batch in args.batches:
            work, readings = Workload(batch, args.context), entrant.readings()
            speed = asyncio.run(measure(entrant, work, args, readings, drafted=drafted))
            self.results[name][batch].append(speed)
            save(args.out, self.results)
            line = f"{name}, batch {batch}: {speed.tokens_a_second:.0f} tokens/s"
            if name != "vllm" and (stock := stock_speed(self.results, batch)):
                line += f", {speed.tokens_a_second / stock:.2f} times vLLM"
            print(f"{line}, TTFT {speed.first_token_ms:.0f} ms", flush=True)
            if said := readings.line():
                print(f"    {said}", flush=True)


def stock_speed(results: Results, batch: int) -> float | None:
    runs = results.get("vllm", {}).get(batch)
    return statistics.median(run.tokens_a_second for run in runs) if runs else None


def best_with_the_same_head(results: Results, name: str, batch: int) -> float | None:
    """vLLM's speed at the best of the depths that ran."""
    peers = "vllm-" + re.split("[:,]", name)[0].partition("-")[2] + ":"
    runs = (own[batch] for peer, own in results.items() if peer.startswith(peers) and own[batch])
    return max(
        (statistics.median(run.tokens_a_second for run in own) for own in runs), default=None
    )


def report(results: Results, gpus: dict[str, int]) -> None:
    print(
        "| server | GPUs | batch | tokens/s | over vLLM | TTFT, ms | p99 between chunks, ms |",
        end="",
    )
    print(" over vLLM's best with the same head |")
    for name, by_batch in results.items():
        for batch, runs in by_batch.items():
            rates, first_waits, gaps = zip(*runs, strict=True)
            stock = stock_speed(results, batch)
            ratio = spread(rate / stock for rate in rates) if stock else ""
            speed = f"{statistics.median(rates):.0f} | {ratio}"
            waits = f"{statistics.median(first_waits):.0f} | {statistics.median(gaps):.1f}"
            best = best_with_the_same_head(results, name, batch)
            over_best = spread(rate / best for rate in rates) if best else ""
            print(f"| {name} | {gpus[name]} | {batch} | {speed} | {waits} | {over_best} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", type=lambda group: group.split(","))
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B", help="on the same GPU")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 64])
    parser.add_argument("--context", type=int, default=512, help="its mean, in a batch of several")
    parser.add_argument("--head-acceptance", type=float, help="a lower acceptance rate for heads")
    parser.add_argument("--edits", action="store_true", help="the load, for servers with heads")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each steady stretch")
    parser.add_argument("--cache-gib", type=float, help="needed for recurrent state")
    parser.add_argument("--only", choices=["rest", "emulated"], help="in place of both")
    parser.add_argument("--profile", nargs="+", default=[], help="time these servers' kernels")
    parser.add_argument("--vllm-flags", default="", help="added to every vLLM's command")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    for name in (name for group in args.groups for name in group):
        if not is_known(name):
            parser.error(f"There is no server called {name}")
    race = Race(args)
    race.run()
    report(race.results, race.gpus)
    if race.failed:
        sys.exit(f"These failed: {', '.join(sorted(race.failed))}")


if __name__ == "__main__":
    main()
