"""Real: many requests, some cancelled, while the drafter is killed again and again."""

import argparse
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks.rigs.common import DRAFTER
from benchmarks.rigs.servers import Server, free_port, wait_until

TOPICS = ["rain", "a robot", "the sea", "old maps", "tea", "a violin", "winter", "a bridge"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DRAFTER)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--kill-every", type=int, default=400, help="requests, on average")
    args = parser.parse_args()

    link, outcomes, lock = f"tcp://127.0.0.1:{free_port()}", Counter(), threading.Lock()
    longest: dict[tuple[str, int], str] = {}
    # A cache this small is full within the first tenth, so growth after that is a leak.
    small = "--kv-cache-memory-bytes", 32 << 20, "--max-model-len", 256
    with (
        Server(args.drafter, "--lend", link, *small).ready() as drafter,
        Server(args.target, "--drafter", link, "--policy", "hybrid", *small).connected() as target,
    ):

        def one(index: int) -> None:
            rng = random.Random(index)
            prompt, seed = f"Write a story about {rng.choice(TOPICS)}.", rng.randrange(20)
            leave_at, text = rng.choice([None, None, None, rng.randint(1, 3)]), ""
            try:
                with target.client.chat.completions.create(
                    model=target.model,
                    messages=[{"role": "user", "content": prompt}],
                    max_tokens=200 if leave_at else rng.randint(1, 20),
                    seed=seed,
                    stream=True,
                ) as stream:
                    for count, chunk in enumerate(stream, 1):
                        text += chunk.choices[0].delta.content
                        if count == leave_at:
                            break
                outcome = "cancelled" if leave_at else "finished"
            except openai.OpenAIError:
                outcome = "failed"
            with lock:
                # Answers with the same seed must be prefixes of one another.
                text = text.rstrip("\ufffd")
                shorter, longer = sorted([text, longest.get((prompt, seed), "")], key=len)
                longest[prompt, seed] = longer
                outcomes[outcome if longer.startswith(shorter) else "changed"] += 1

        rng, memory = random.Random(0), []
        kills = set(rng.sample(range(args.requests), args.requests // args.kill_every))
        with ThreadPoolExecutor(args.concurrency) as pool:
            for index, _ in enumerate(pool.map(one, range(args.requests))):
                if index in kills:
                    drafter.kill()
                    drafter.start()
                if (index + 1) % (args.requests // 10) == 0:
                    memory.append(sum(each.memory_info().rss for each in target.processes()) >> 20)
        print(f"{dict(outcomes)}, with {len(kills)} kills")
        print(f"The target's memory after each tenth, MiB: {memory}")
        print(f"Drafts accepted: {target.metric('spec_decode_num_accepted_tokens_total'):.0f}")
        for server in (target, drafter.ready()):
            wait_until(lambda s=server: not s.metric("kv_cache_usage_perc"), "all pages are free")
        if outcomes["failed"] or outcomes["changed"]:
            raise SystemExit("Some requests failed, or their answers changed")


if __name__ == "__main__":
    main()
