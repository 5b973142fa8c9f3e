"""Real: writes a log of a target's greedy answers, for `spectre bench --log`."""

import argparse
import json
from pathlib import Path

import spectre
from benchmarks.rigs.common import TARGET
from spectre.bench.workloads import built_in


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--workload", choices=("chat", "editing", "agent"), default="chat")
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    conversations = [prompt.messages for prompt in built_in(args.workload)[: args.requests]]
    with spectre.LLM(args.target, policy="off") as target:
        answers = target.chat(conversations, max_tokens=args.max_tokens, temperature=0)
    with args.out.open("w") as out:
        for messages, answer in zip(conversations, answers, strict=True):
            record = {"messages": messages, "max_tokens": args.max_tokens, "answer": answer.text}
            print(json.dumps(record), file=out)


if __name__ == "__main__":
    main()
