"""Real: many requests of every kind, some abandoned, while the drafter is killed again and again.

Each answer is compared with a plain server's, and the target's memory must stay flat.
"""

import argparse
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks.rigs.common import DRAFTER
from benchmarks.rigs.servers import Server, free_port, wait_until

TOPICS = ["rain", "a robot", "the sea", "old maps", "tea", "a violin", "winter", "a bridge"]
TITLE = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "pages": {"type": "integer"}},
    "required": ["title", "pages"],
    "additionalProperties": False,
}
KINDS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.95},
    "penalties": {"temperature": 0.6, "frequency_penalty": 0.5, "presence_penalty": 0.3},
    "schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": TITLE}}
    },
    "tool": {
        "tools": [{"type": "function", "function": {"name": "publish", "parameters": TITLE}}],
        "tool_choice": "required",
    },
}
SEEDS, MAX_TOKENS, ABANDONED = 2, 40, 0.25
# A cache this small is full within the first tenth, so growth after that is a leak.
SMALL_CACHE = "--kv-cache-memory-bytes", 64 << 20, "--max-model-len", 512
MOST_GROWTH = 0.02  # of the memory, from the third tenth to the last
Question = tuple[str, str, int]


def answer(server: Server, question: Question, leave_after: int | None = None) -> str:
    """The text and the calls that were streamed, until the client left if it did."""
    (kind, topic, seed), text = question, ""
    with server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": f"Write a story about {topic}."}],
        max_tokens=MAX_TOKENS,
        seed=seed,
        stream=True,
        **KINDS[kind],
    ) as stream:
        for count, chunk in enumerate(stream, 1):
            delta = chunk.choices[0].delta
            text += delta.content or ""
            for call in delta.tool_calls or ():
                text += (call.function.name or "") + (call.function.arguments or "")
            if count == leave_after:
                break
    return text


def outcome(target: Server, expected: dict[Question, str], index: int) -> str:
    rng = random.Random(index)
    question = rng.choice(list(expected))
    leave_after = rng.randint(1, 3) if rng.random() < ABANDONED else None
    try:
        text = answer(target, question, leave_after)
    except openai.OpenAIError:
        return "failed"
    if leave_after:
        return "abandoned" if expected[question].startswith(text) else "changed"
    return "finished" if text == expected[question] else "changed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", default=DRAFTER)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--policies", nargs="+", default=["ordinary", "hybrid", "ordinary"])
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--kills", type=int, default=2)
    args = parser.parse_args()

    questions = [(kind, topic, seed) for kind in KINDS for topic in TOPICS for seed in range(SEEDS)]
    pool, link = ThreadPoolExecutor(args.concurrency), f"tcp://127.0.0.1:{free_port()}"
    with Server(args.target, *SMALL_CACHE).ready() as plain:
        expected = dict(
            zip(questions, pool.map(lambda q: answer(plain, q), questions), strict=True)
        )
    borrowing = "--drafter", link, "--breaker-misses", 16
    with (
        Server(args.drafter, "--lend", link, "--lend-kv-share", 1, *SMALL_CACHE) as drafter,
        Server(args.target, *borrowing, *SMALL_CACHE).connected() as target,
    ):
        outcomes, memory = Counter[str](), []
        indices = range(args.requests)
        kills = set(random.Random(0).sample(indices, args.kills))
        for tenth in range(10):
            policy = {"policy": args.policies[tenth % len(args.policies)]}
            target.http.put("/policy", json=policy).raise_for_status()
            # Requests go on while the drafter is down, but no new tenth begins until it is back.
            drafter.ready()
            wait_until(lambda: target.metric("drafter_up"), "the drafter is in use")
            own = indices[tenth * args.requests // 10 : (tenth + 1) * args.requests // 10]
            results = pool.map(lambda index: outcome(target, expected, index), own)
            for index, result in zip(own, results, strict=True):
                outcomes[result] += 1
                if index in kills:
                    drafter.kill()
                    drafter.start()
            memory.append(sum(each.memory_info().rss for each in target.processes()) >> 20)
        drafted = target.metric("spec_decode_num_drafts_total") / target.metric(
            "request_rounds_total"
        )
        print(f"{dict(outcomes)}, with {len(kills)} kills")
        print(f"{drafted:.0%} of the requests' rounds verified drafts")
        print(f"Preemptions: {target.metric('num_preemptions_total'):.0f}")
        print(f"The target's memory after each tenth, MiB: {memory}")
        for server in (target, drafter.ready()):
            wait_until(lambda s=server: not s.metric("kv_cache_usage_perc"), "all pages are free")
    if outcomes["failed"] or outcomes["changed"]:
        raise SystemExit("Some requests failed, or their answers changed")
    if memory[-1] > (1 + MOST_GROWTH) * memory[2]:
        raise SystemExit("The target's memory grew")
    if drafted < 0.5:
        raise SystemExit("Too few rounds had drafts for the soak to show anything")


if __name__ == "__main__":
    main()
