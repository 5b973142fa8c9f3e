"""The host's own work: from a verification's end to the drafter's launch, and as the job grows.

The engines are real, and their devices are emulated. The first is timed on the wall clock, with
the drafter in a process of its own behind a real link. The second runs on a simulated clock.
"""

import argparse
import statistics
import time
import tracemalloc
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.rigs.common import spread
from benchmarks.rigs.emulated import EmulatedDrafter, EmulatedPair, connect
from benchmarks.rigs.steady import Workload, run
from spectre.engine.commands import Submit
from spectre.engine.engine import Engine
from spectre.engine.process.loop import quiet_collector
from spectre.engine.step import Kind, Result, Step
from spectre.planner.fleet import DRAFTER, Node
from spectre.planner.profile import Profile, load_profile
from spectre.settings import Settings
from spectre.speculation.drafter.sessions import Job

ANSWER = 48


class Size(NamedTuple):
    running: int = 32
    context: int = 512
    requests: int = 64


GROWN = {
    "requests in flight": Size(running=320, requests=640),
    "context": Size(context=5120),
    "queue": Size(requests=640),
}


class Leg(NamedTuple):
    """One side's share of the way from a verification's end to the drafter's launch."""

    began: float
    ended: float
    emulating: float  # the seconds of it that went into the emulated device's own work

    @property
    def seconds(self) -> float:
        return self.ended - self.began - self.emulating


class Watch:
    """Has a leg for each ask, by its id."""

    def __init__(self, engine: Engine) -> None:
        self.legs: dict[int, Leg] = {}
        self._launches: list[tuple[float, float]] = []
        self._real_launch, engine.runner.launch = engine.runner.launch, self._launch

    def _launch(self, step: Step) -> Any:
        began, ticket = time.monotonic(), self._real_launch(step)
        self._launches = [*self._launches[-3:], (began, time.monotonic())]
        return ticket

    def _note(self, ask: int, began: float, ended: float) -> None:
        emulating = sum(max(min(b, ended) - max(a, began), 0) for a, b in self._launches)
        self.legs[ask] = Leg(began, ended, emulating)


class TargetWatch(Watch):
    """From a step's end until the first ask after it has been handed to the socket.

    An ask that had to wait for an earlier reply is left out, since that wait is not the host's.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        [link], device = engine.links, engine.runner
        self._sessions, self._last_ask = engine.speculator.drafters.sessions, 0
        self._end: float | None = None  # of the step that this turn of the loop has collected
        self._real_collect, device.collect = device.collect, self._collect
        self._real_receive, link.receive = link.receive, self._receive
        self._real_send, link.send = link.send, self._send

    def _collect(self, ticket: Any) -> Result:
        self._end = ticket.end
        return self._real_collect(ticket)

    def _receive(self, now: float) -> None:
        self._end = None
        self._real_receive(now)

    def _send(self, now: float) -> None:
        self._real_send(now)
        sent = time.monotonic()
        if (ask := int(self._sessions.owes.max())) > self._last_ask:
            if self._end is not None:
                self._note(ask, self._end, sent)
            self._last_ask, self._end = ask, None


class DrafterWatch(Watch):
    """From the start of the read that brings an ask, until the launch of its survey."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._job: Job | None = None
        self._real_take_jobs, engine.lender.take_jobs = engine.lender.take_jobs, self._take_jobs

    def _take_jobs(self) -> list[Job]:
        jobs = self._real_take_jobs()
        self._job = next((job for job in jobs if job.length), self._job)
        return jobs

    def _launch(self, step: Step) -> Any:
        now = time.monotonic()
        if self._job and any(spans.kind is Kind.SURVEY for spans in step.spans):
            self._note(self._job.ask_id, self._job.arrived_at, now)
            self._job = None
        return super()._launch(step)


def watch_drafter(engine: Engine) -> dict[int, Leg]:
    return DrafterWatch(engine).legs


def handover(
    profile: Profile, drafter: EmulatedDrafter, batch: int, args: argparse.Namespace
) -> str:
    trace, work, addresses = profile.trace(), Workload(batch), (drafter.address,)
    pair = EmulatedPair(profile, trace)
    options = {"connect": connect(addresses)}
    engine = pair.engine(options, private=False, drafter=addresses, policy=args.policy)
    target, runs, steps = TargetWatch(engine), list[list[tuple[Leg, Leg]]](), 0
    quiet_collector()
    for repeat in range(args.repeats):
        with drafter.lending(pair.draft_times, trace, watch=watch_drafter):
            rounds = run(engine, trace, work, 1000 * repeat, tokens=args.tokens or work.tokens)
        steps += len(rounds) - 1
        legs = [
            (leg, drafter.watched[ask])
            for ask, leg in target.legs.items()
            if ask in drafter.watched and rounds[0].ended < leg.began <= rounds[-1].ended
        ]
        if legs:
            runs.append(legs)
    engine.close()
    if not runs:
        return "no ask followed a verification at once"
    parts = {
        "less transport": lambda ours, theirs: ours.seconds + theirs.seconds,
        "target": lambda ours, theirs: ours.seconds,
        "drafter": lambda ours, theirs: theirs.seconds,
        "transport": lambda ours, theirs: theirs.began - ours.ended,
    }
    medians = ", ".join(
        f"{name} {spread(1000 * statistics.median(part(*p) for p in legs) for legs in runs)}"
        for name, part in parts.items()
    )
    asks = [ours for legs in runs for ours, _ in legs]
    # A real runner's launch would add its own time to these.
    launching = sum(leg.emulating > 0 for leg in asks)
    return f"{medians}; {len(asks)} of {steps} steps, {launching} with a target's launch on the way"


def serve(profile: Profile, size: Size) -> tuple[float, int]:
    """CPU seconds, and the peak of the bytes that are being traced."""
    trace, fleet = profile.trace(), dict[str, Node]()
    base = Settings(
        DRAFTER, max_model_len=size.context + 2 * ANSWER, max_num_seqs=size.running, lookup=False
    )
    Node(replace(base, lend="simulated"), profile.drafter, trace, fleet, 0)
    own = replace(base, model="target", drafter=(DRAFTER,), policy="hybrid")
    target = Node(own, profile.target, trace, fleet, 0)
    tracemalloc.clear_traces()
    began = time.process_time()
    for key in range(size.requests):
        # A first token of its own, or the prefix cache would spare the larger job some work.
        prompt = [key, *trace.prompt(key, size.context - 1)]
        target.engine.handle(Submit(key, prompt, ANSWER, ignore_eos=True))
    while not target.engine.idle:
        min(fleet.values(), key=lambda node: node.due).act()
    return time.process_time() - began, tracemalloc.get_traced_memory()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--profile", default="qwen3-32b-h200")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 64])
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--tokens", type=int, help="that the target commits in a run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["handover", "growth"])
    args = parser.parse_args()
    profile = load_profile(args.profile)
    if args.only != "growth":
        print("Median ms from a verification's end to the drafter's launch", flush=True)
        drafter = EmulatedDrafter()
        for batch in args.batches:
            print(f"batch {batch}: {handover(profile, drafter, batch, args)}", flush=True)
        drafter.close()
    quiet_collector()
    for name, size in GROWN.items() if args.only != "handover" else ():
        times = [serve(profile, size)[0] / serve(profile, Size())[0] for _ in range(args.repeats)]
        tracemalloc.start()
        memory = serve(profile, size)[1] / serve(profile, Size())[1]
        tracemalloc.stop()
        print(f"ten times the {name}: {spread(times, 1)} the time, {memory:.1f} the memory")


if __name__ == "__main__":
    main()
