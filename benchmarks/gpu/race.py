"""Planted: Spectre against stock vLLM on one GPU, with the same weights and one client over HTTP.

    python -m benchmarks.gpu.race vllm,plugin,spectre vllm,vllm-draft:4,spectre-draft

Each argument is a group of servers that are loaded together and take turns to be measured, so it
must fit in the GPU's memory. vLLM must be installed beside Spectre. The servers are:

  vllm           as it comes, which every ratio is against
  vllm-fp8       with weights that it quantises as they load
  vllm-draft:N   with its own draft_model, and N drafts
  plugin         vLLM with Spectre's plugin: at rest, and with a paced drafter
  spectre        Spectre's engine: at rest, and with a paced drafter
  spectre-draft  Spectre's engine with --draft-model

At rest, the drafter is not yet up in the first repeat, and has stopped answering in the others.
If a server fails, the others go on, and the command ends with an error.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rigs.common import save, spread
from benchmarks.rigs.controls import by_kind
from benchmarks.rigs.entrants import Entrant
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.streams import Speed, Users, open_client
from benchmarks.rigs.traces import load_trace

# Agreement varies along the trace, so a lone user with drafts asks more often than one without.
LONE_REQUESTS = {True: 8, False: 2}
LONE_WARM_TOKENS = {True: 300, False: 8}

# For --profile. Decoding is timed around 512 tokens of context, once each request has begun.
LONG_PROMPT, SHORT_PROMPT, ANSWER, PROFILED_BATCHES = 2000, 448, 160, (1, 32)

Results = dict[str, dict[int, list[Speed]]]


async def measure(url: str, batch: int, seconds: float, *, drafted: bool) -> Speed:
    async with open_client(url) as client:
        users = Users(client, load_trace())
        if batch == 1:
            return await users.alone(range(LONE_REQUESTS[drafted]), LONE_WARM_TOKENS[drafted])
        return await users.crowd(Workload(batch), seconds)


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
        await Users(client, trace).ask(0, LONG_PROMPT, 1)
        controls.start_timing()
        await Users(client, trace).ask(1, LONG_PROMPT, 1)
        show(f"a prefill of {LONG_PROMPT}", 1)
        for batch in PROFILED_BATCHES:
            users = Users(client, trace)
            tokens = await users.together(batch, SHORT_PROMPT, ANSWER, controls.start_timing)
            show(f"a step at batch {batch}", max(tokens, 1) / batch)


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.results: Results = defaultdict(lambda: defaultdict(list))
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
                for name, drafted in conditions:
                    self._repeat(entrant, name, drafted=drafted)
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

    def _repeat(self, entrant: Entrant, name: str, *, drafted: bool) -> None:
        for batch in self._args.batches:
            run = measure(entrant.server.url, batch, self._args.seconds, drafted=drafted)
            self.results[name][batch].append(asyncio.run(run))
        rates = (f"{runs[-1].tokens_a_second:.0f}" for runs in self.results[name].values())
        print(f"{name}: {', '.join(rates)} tokens/s", flush=True)
        save(self._args.out, self.results)


def report(results: Results) -> None:
    print("| server | batch | tokens/s | over vLLM | first token, ms | p99 gap, ms |")
    for name, by_batch in results.items():
        for batch, runs in by_batch.items():
            rates, first_waits, gaps = zip(*runs, strict=True)
            ratio = ""
            if "vllm" in results:
                stock = statistics.median(run.tokens_a_second for run in results["vllm"][batch])
                ratio = spread(rate / stock for rate in rates)
            waits = f"{statistics.median(first_waits):.0f} | {statistics.median(gaps):.1f}"
            print(f"| {name} | {batch} | {statistics.median(rates):.0f} | {ratio} | {waits} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", type=lambda group: group.split(","))
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B", help="on the same GPU")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 64])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each steady stretch")
    parser.add_argument("--cache-gib", type=float, help="needed for recurrent state")
    parser.add_argument("--only", choices=["rest", "paced"], help="in place of both")
    parser.add_argument("--profile", nargs="+", default=[], help="time these servers' kernels")
    parser.add_argument("--vllm-flags", default="", help="added to every vLLM's command")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    known = "vllm", "vllm-fp8", "vllm-draft", "plugin", "spectre", "spectre-draft"
    for name in (name for group in args.groups for name in group):
        if name.partition(":")[0] not in known:
            parser.error(f"There is no server called {name}")
    race = Race(args)
    race.run()
    report(race.results)
    if race.failed:
        sys.exit(f"These failed: {', '.join(sorted(race.failed))}")


if __name__ == "__main__":
    main()
