"""The host's own work: what `auto` costs a round, and how time and memory grow with the job.

Both engines' code is real. Their devices and the clock are simulated, so only the host counts.
"""

import argparse
import time
import tracemalloc
from dataclasses import replace
from typing import NamedTuple

from benchmarks.rigs.common import Meter, spread
from spectre.engine.commands import Submit
from spectre.engine.process.loop import quiet_collector
from spectre.planner.fleet import DRAFTER, Load, Node, simulate
from spectre.planner.profile import Profile, load_profile
from spectre.settings import Settings

ANSWER = 48
BETWEEN_STEPS = "repair_depth", "select", "expect", "worth_a_session"
BESIDE_A_STEP = "timed", "learn", "replied", "ahead", "expected_seconds"


class Job(NamedTuple):
    running: int = 32
    context: int = 512
    requests: int = 64


GROWN = {
    "requests in flight": Job(running=320, requests=640),
    "context": Job(context=5120),
    "queue": Job(requests=640),
}


def policy_cost(profile: Profile, batch: int) -> tuple[float, float]:
    """Percent of the simulated time: in all, and while the device waits."""
    meter, nodes = Meter(), []

    def prepare(node: Node) -> None:
        nodes.append(node)
        for part, names in (("between", BETWEEN_STEPS), ("beside", BESIDE_A_STEP)):
            for name in names:
                meter.count(node.engine.borrower.policy, name, part=part)

    rounds = simulate(profile, Load(batch), 1, prepare).rounds
    decoding = [each.seconds for each in rounds if not each.prefill]
    # Against rounds with no prefill, which are the shortest.
    seconds = nodes[0].engine.borrower.rounds.total() * sum(decoding) / len(decoding)
    return 100 * meter.seconds.total() / seconds, 100 * meter.seconds["between"] / seconds


def serve(profile: Profile, job: Job) -> tuple[float, int]:
    """CPU seconds, and the peak of the bytes that are being traced."""
    trace, fleet = profile.trace(), dict[str, Node]()
    base = Settings(DRAFTER, max_model_len=job.context + 2 * ANSWER, max_num_seqs=job.running)
    Node(replace(base, lend="simulated"), profile.drafter, trace, fleet, 0)
    own = replace(base, model="target", drafter=(DRAFTER,), policy="hybrid")
    target = Node(own, profile.target, trace, fleet, 0)
    tracemalloc.clear_traces()
    began = time.process_time()
    for key in range(job.requests):
        # A first token of its own, or the prefix cache would spare the larger job some work.
        prompt = [key, *trace.prompt(key, job.context - 1)]
        target.engine.handle(Submit(key, prompt, ANSWER, ignore_eos=True))
    while not target.engine.idle:
        min(fleet.values(), key=lambda node: node.due).act()
    return time.process_time() - began, tracemalloc.get_traced_memory()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--profile", default="qwen3-32b-h200")
    parser.add_argument("--batch", type=int, default=128)
    args = parser.parse_args()
    profile = load_profile(args.profile)
    quiet_collector()
    whole, between = zip(*(policy_cost(profile, args.batch) for _ in range(3)), strict=True)
    print(f"auto: {spread(whole)}% of a step, {spread(between)}% while the device waits")
    for name, job in GROWN.items():
        times = [serve(profile, job)[0] / serve(profile, Job())[0] for _ in range(3)]
        tracemalloc.start()
        memory = serve(profile, job)[1] / serve(profile, Job())[1]
        tracemalloc.stop()
        print(f"ten times the {name}: {spread(times, 1)} the time, {memory:.1f} the memory")


if __name__ == "__main__":
    main()
