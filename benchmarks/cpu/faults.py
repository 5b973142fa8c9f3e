"""Real: what a frozen, killed, restarted or dead drafter costs a stream."""

import argparse
import signal
import statistics

from benchmarks.rigs.common import DRAFTER, TARGET, spread
from benchmarks.rigs.servers import Server, free_port, wait_until

PROMPT = "Write a long, detailed tutorial on sorting algorithms, with Python code for each."
# The chunk at which each thing happens to the drafter.
FREEZE, THAW, KILL, RESTART = 8, 20, 64, 76


def stream_through_faults(target: Server, drafter: Server, tokens: int) -> tuple[str, dict]:
    events = {
        FREEZE: lambda: drafter.signal(signal.SIGSTOP),
        THAW: lambda: drafter.signal(signal.SIGCONT),
        KILL: drafter.kill,
        RESTART: drafter.start,
    }
    resumed = target.log.count("resumed")
    answer = target.chat(
        PROMPT,
        lambda count: count in events and events[count](),
        max_tokens=tokens,
        ignore_eos=True,
    )
    return answer.text, {
        "frozen": max(answer.gaps[FREEZE - 1 : KILL - 1]),
        "killed": max(answer.gaps[KILL - 1 : RESTART - 1]),
        "restarting": max(answer.gaps[RESTART - 1 :]),
        "resumed": target.log.count("resumed") - resumed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    link = f"tcp://127.0.0.1:{free_port()}"
    with (
        Server(args.drafter, "--lend", link).ready() as drafter,
        Server(args.target, "--policy", "off").ready() as plain,
        Server(args.target, "--drafter", link, "--policy", args.policy).connected() as target,
    ):
        expected = plain.chat(PROMPT, max_tokens=args.tokens, ignore_eos=True)
        step, runs = statistics.median(expected.gaps), []
        for _ in range(args.repeats):
            wait_until(lambda: target.metric("drafter_up"), "the drafter is back")
            runs.append(stream_through_faults(target, drafter, args.tokens))
        print(f"A plain step: {1000 * step:.0f} ms")
        print(f"Same text: {sum(text == expected.text for text, _ in runs)} of {len(runs)}")
        print(f"Times that drafting resumed, of 2: {[run['resumed'] for _, run in runs]}")
        for fault in ("frozen", "killed", "restarting"):
            print(f"Longest gap, {fault}: {spread(run[fault] / step for _, run in runs)} steps")

        drafter.kill()
        ratios = []
        for _ in range(args.repeats):
            # Short turns, because the machine's own speed drifts by more than is being measured.
            seconds = {plain: 0.0, target: 0.0}
            for server in [plain, target, target, plain] * 10:
                seconds[server] += server.chat(PROMPT, max_tokens=8, ignore_eos=True).seconds
            ratios.append(seconds[plain] / seconds[target])
        print(f"Throughput with a dead drafter, over --policy off: {spread(ratios, 3)}")


if __name__ == "__main__":
    main()
