"""Synthetic: Spectre against stock vLLM on one GPU, with the same weights and one client over HTTP.

    python -m benchmarks.gpu.race vllm,plugin,spectre --loads remote chat
    python -m benchmarks.gpu.race vllm-dflash:15,vllm-dflash:3 spectre-dflash --loads chat edits

Each argument is a group of servers that are loaded together and take turns to be measured, so it
must fit in the GPU's memory. vLLM must be installed beside Spectre. The servers are:

  vllm           as it comes
  vllm-fp8       with weights that it quantises as they load
  vllm-fp8kv     with its KV cache in FP8; likewise spectre-fp8kv
  vllm-invariant in its batch-invariant mode; likewise plugin-invariant
  vllm-draft:N   with its own draft_model, and N drafts
  vllm-dflash:N  with a DFlash head, and N drafts; likewise vllm-eagle3:N and vllm-mtp:N
  plugin         vLLM with Spectre's plugin
  plugin-dflash  the same beside vLLM's DFlash, with no depth given; likewise -eagle3 and -mtp
  spectre        Spectre's engine
  spectre-draft  the same with --draft-model
  spectre-dflash the same with a DFlash head; likewise spectre-eagle3 and spectre-mtp

Any of Spectre's names may end in -bits-off, for --same-bits off.

A head has random weights, and its drafts are accepted as often as the emulated drafter's are right.
vLLM's answers with a head are then counted, and not checked. Of its depths with one head, one that
is clearly behind in its first repeat gets no more.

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
from functools import partial
from pathlib import Path

from benchmarks.rigs.agents import Agents
from benchmarks.rigs.common import save, spread
from benchmarks.rigs.controls import by_kind
from benchmarks.rigs.entrants import Entrant, is_known
from benchmarks.rigs.loads import LOADS, Load
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.streams import ORDERED_TOKENS, Editors, Speed, Users, open_client

# Agreement varies along the trace, so a lone user with drafts asks more often than one without.
LONE_REQUESTS = {True: 8, False: 2}
LONE_WARM_TOKENS = {True: 300, False: 8}

# For --profile. Decoding is timed around 512 tokens of context, once each request has begun.
LONG_PROMPT, SHORT_PROMPT, ANSWER, PROFILED_BATCHES = 2000, 448, 160, (1, 32)

# A crowd's acceptance rates are those of so many requests, which cover the whole trace.
CROWD_REQUESTS = 144
# A depth of vLLM's is dropped if another is this many times as fast.
CLEARLY_FASTER = 1.05

Runs = dict[str, list[Speed]]  # by server
Results = dict[str, dict[int, Runs]]  # by load and batch


async def measure(
    entrant: Entrant, load: Load, batch: int, repeat: int, seconds: float
) -> tuple[Speed, str]:
    """Also returns what the server said of itself."""
    work, readings = Workload(batch, load.context), entrant.readings()
    drafted = entrant.is_drafted(load)
    async with open_client(entrant.server.url) as client:
        seed = 0 if load.decoding else (1 + repeat) * load.context
        users = Users(client, entrant.ring, checks=entrant.checks_answers, seed=seed)
        if load.agents:
            users = Agents(client, repeat, checks=entrant.checks_answers)
        elif load.edits:
            users = Editors(client, work, checks=entrant.checks_answers)
        keys = range(LONE_REQUESTS[drafted] if batch == 1 else CROWD_REQUESTS)
        entrant.accept_as_at(users.drafted_places(keys, work), load)
        if load.decoding:
            speed = await users.decoding(work, readings)
        elif batch == 1 and not load.agents:
            speed = await users.alone(work, keys, LONE_WARM_TOKENS[drafted], readings)
        else:
            speed = await users.crowd(work, seconds, readings)
    return speed, readings.line()


async def profile(entrant: Entrant) -> None:
    """Where the GPU's time goes, in a prefill and in plain steps."""
    controls = entrant.controls

    def show(work: str, count: float) -> None:
        kernels = controls.stop_timing()
        times = ", ".join(f"{kind} {ms / count:.2f}" for kind, ms in by_kind(kernels).items())
        print(f"{entrant.name}, ms for {work}: {times}")
        for name in list(kernels)[:12]:
            print(f"    {kernels[name] / count:6.2f} {name[:80]}", flush=True)

    async with open_client(entrant.server.url) as client:
        new_users = partial(Users, client, entrant.ring, checks=entrant.checks_answers)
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
        self.results: Results = defaultdict(lambda: defaultdict(dict))
        self.gpus: dict[tuple[str, str], int] = {}  # by load and server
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
        for load in self._args.loads:
            takers = [entrant for entrant in group if load in entrant.loads]
            for entrant in self._survivors(takers * self._args.repeats):
                with self._may_fail(entrant), entrant.under(entrant.loads[load]):
                    self._repeat(entrant, load)
        # This comes last, because a process that has been profiled launches kernels more slowly.
        for entrant in self._survivors(group):
            if entrant.name in self._args.profile:
                with self._may_fail(entrant), entrant.under(LOADS["chat"]):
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

    def _repeat(self, entrant: Entrant, load_name: str) -> None:
        name, load = entrant.name, entrant.loads[load_name]
        self.gpus[load_name, name] = entrant.gpus(load)
        for batch in load.batches:
            runs = self.results[load_name][batch]
            is_a_tried_depth = ":" in name and name in runs
            if is_a_tried_depth and best_peer(runs, name) > CLEARLY_FASTER * median(runs[name]):
                continue
            own = runs.get(name, [])
            speed, said = asyncio.run(measure(entrant, load, batch, len(own), self._args.seconds))
            runs[name] = [*own, speed]
            save(self._args.out, self.results)
            figures = f"{speed.tokens_a_second:.0f} tokens/s, TTFT {speed.first_token_ms:.0f} ms"
            print(f"{load_name}, {name}, batch {batch}: {figures}\n    {said}", flush=True)


def median(runs: list[Speed]) -> float:
    return statistics.median(run.tokens_a_second for run in runs)


def best_peer(runs: Runs, name: str) -> float:
    """vLLM's speed with that server's head or draft model, at its best depth. 0 if none ran."""
    peers = "vllm-" + name.partition(":")[0].partition("-")[2] + ":"
    return max((median(own) for peer, own in runs.items() if peer.startswith(peers)), default=0)


def report(results: Results, gpus: dict[tuple[str, str], int]) -> None:
    """Where vLLM has not taken a load, because it would make no difference, its chat counts."""
    columns = "load", "server", "GPUs", "batch", "tokens/s", "over vLLM"
    columns += "over vLLM's best with the same head", "TTFT, ms", "p99 between chunks, ms"
    print("|", " | ".join(columns), "|")
    for load, by_batch in results.items():
        for batch, runs in by_batch.items():
            chat = {} if LOADS[load].edits else results.get("chat", {}).get(batch, {})
            if LOADS[load].head_acceptance is not None:
                chat = {name: own for name, own in chat.items() if name == "vllm"}
            peers = chat | runs
            for name, own in runs.items():
                rates, first_waits, gaps = zip(*own, strict=True)
                stock = median(peers["vllm"]) if "vllm" in peers else 0
                baselines = stock, best_peer(peers, name)
                ratios = (
                    spread(rate / base for rate in rates) if base else "" for base in baselines
                )
                row = load, name, gpus[load, name], batch, f"{median(own):.0f}", *ratios
                row += f"{statistics.median(first_waits):.0f}", f"{statistics.median(gaps):.1f}"
                print("|", " | ".join(map(str, row)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", type=lambda group: group.split(","))
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B", help="on the same GPU")
    kinds = "; ".join(f"{name}: {load.description}" for name, load in LOADS.items())
    parser.add_argument("--loads", choices=LOADS, nargs="+", default=["remote", "chat"], help=kinds)
    parser.add_argument("--batches", type=int, nargs="+", help="in place of each load's own")
    parser.add_argument("--context", type=int, help="its mean in a batch, in place of a load's own")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each steady stretch")
    parser.add_argument(
        "--cache-gib", type=float, help="needed for recurrent state; inf takes the whole GPU"
    )
    parser.add_argument("--profile", nargs="+", default=[], help="time these servers' kernels")
    parser.add_argument("--vllm-flags", default="", help="added to every vLLM's command")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    given = {name: value for name in ("batches", "context") if (value := getattr(args, name))}
    args.loads = {name: LOADS[name]._replace(**given) for name in args.loads}
    loads = args.loads.values()
    if any(load.caches for load in loads) and any(
        load.context < 2 * ORDERED_TOKENS for load in loads
    ):
        parser.error("Run the short loads apart, or they would find their prompts in a cache")
    for name in (name for group in args.groups for name in group):
        if not is_known(name):
            parser.error(f"There is no server called {name}")
        if not any(load.is_for(name) for load in args.loads.values()):
            parser.error(f"None of these loads is for {name}")
    race = Race(args)
    race.run()
    report(race.results, race.gpus)
    if race.failed:
        sys.exit(f"These failed: {', '.join(sorted(race.failed))}")


if __name__ == "__main__":
    main()
