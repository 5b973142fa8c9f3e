"""Real: output tokens over wall time, through HTTP, for each policy against plain decoding."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.rigs.common import DRAFTER, TARGET, save, spread
from benchmarks.rigs.servers import Server, free_port
from spectre.bench.pair import parse_policy
from spectre.bench.prompts import OWN, read_prompts

COUNTERS = ("spec_decode_num_accepted_tokens_total", "request_rounds_total")


def measure(server: Server, prompts: list[str], options: dict[str, object]) -> dict[str, object]:
    before, began = [server.metric(name) for name in COUNTERS], time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: server.chat(prompt, **options), prompts))
    seconds = time.perf_counter() - began
    accepted, rounds = (
        server.metric(name) - old for name, old in zip(COUNTERS, before, strict=True)
    )
    return {
        "tokens": sum(answer.tokens for answer in answers),
        "seconds": seconds,
        "accepted": accepted,
        "rounds": rounds,
        "texts": [answer.text for answer in answers],
    }


def start_pair(args: argparse.Namespace, stack: ExitStack) -> Server:
    link = f"tcp://127.0.0.1:{free_port()}"
    # Every repeat pays for its prefill, as a prompt that is seen once does.
    cold = "--no-enable-prefix-caching"
    stack.enter_context(Server(args.drafter, "--lend", link, cold)).ready()
    return stack.enter_context(Server(args.target, "--drafter", link, cold)).connected()


def set_policy(server: Server, text: str) -> None:
    name, depth = parse_policy(text)
    body = {"policy": name, "num_speculative_tokens": depth}
    server.http.put("/policy", json=body).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, default=OWN, help="as for `spectre bench`")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--policies", nargs="+", default=["auto"])
    parser.add_argument("--requests", type=int, default=8, help="the first so many prompts")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0, help="above 0, top-p is 0.95")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    prompts = [each.messages[-1]["content"] for each in read_prompts(args.prompts)[: args.requests]]
    results: dict[str, list[list[dict]]] = {policy: [] for policy in ["off", *args.policies]}
    with ExitStack() as stack:
        server = start_pair(args, stack)
        for policy in results:
            set_policy(server, policy)
            server.chat("Count to twenty.", max_tokens=24)
        for repeat in range(args.repeats):
            options = {"max_tokens": args.max_tokens, "temperature": args.temperature}
            options |= {"top_p": 0.95, "seed": repeat}
            for runs in results.values():
                runs.append([])
            # The policies take turns batch by batch, because the machine's speed drifts.
            for at in range(0, len(prompts), args.concurrency):
                for policy in results:
                    set_policy(server, policy)
                    batch = prompts[at : at + args.concurrency]
                    results[policy][-1].append(measure(server, batch, options))
            save(args.out, results)
    report(results)


def report(results: dict[str, list[list[dict]]]) -> None:
    def ratio(run: list[dict], above: str, below: str) -> float:
        return sum(row[above] for row in run) / sum(row[below] for row in run)

    def texts(runs: list[list[dict]]) -> list[str]:
        return [text for run in runs for row in run for text in row["texts"]]

    plain = [ratio(run, "tokens", "seconds") for run in results["off"]]
    for policy, runs in results.items():
        speeds = [ratio(run, "tokens", "seconds") for run in runs]
        same = [a == b for a, b in zip(texts(runs), texts(results["off"]), strict=True)]
        print(
            f"{policy}: {spread(speeds, 1)} tokens/s, "
            f"speed-up {spread(a / b for a, b in zip(speeds, plain, strict=True))}, "
            f"acceptance length {spread(1 + ratio(run, 'accepted', 'rounds') for run in runs)}, "
            f"{sum(same)} of {len(same)} answers equal plain decoding's"
        )


if __name__ == "__main__":
    main()
