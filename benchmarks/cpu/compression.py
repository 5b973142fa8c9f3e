"""Real: a drafter's acceptance rate and time, against the share of the prompt that it sees."""

import argparse
import statistics
from pathlib import Path

import numpy as np

from benchmarks.rigs.common import DRAFTER, TARGET, first_prompts, save
from spectre.engine.build import assemble
from spectre.engine.commands import Submit
from spectre.engine.device.loading import load_runners
from spectre.engine.device.runner import Runner
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Result, Spans, Step
from spectre.models.checkpoint import Checkpoint, open_checkpoint
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.proposers.remote.compression import choose_cut

DRAFTS = 3


def prompts_from_docs(kind: str, count: int, tokens: int, target: Checkpoint) -> list[str]:
    """Passages of so many tokens, each under a task of that kind."""
    task = {
        "rag": "Going by this passage, what should an operator do?",
        "summarization": "Summarise:",
    }
    text = "".join(map(Path.read_text, sorted((Path(__file__).parents[2] / "docs").glob("*.md"))))
    ids = target.tokenizer.encode(text, verbose=False)
    starts = np.linspace(0, len(ids) - tokens, count, dtype=int)
    passages = (target.tokenizer.decode(ids[start : start + tokens]) for start in starts)
    return [f"{task[kind]}\n\n{passage}" for passage in passages]


def greedy_answers(target: Checkpoint, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    settings = Settings(target.name)
    engine = assemble(settings, target, load_runners(settings, target)[0])
    answers: list[list[int]] = [[] for _ in prompts]
    for key, prompt in enumerate(prompts):
        engine.handle(Submit(key, prompt, tokens))
    while not engine.idle:
        engine.step()
        for output in engine.report().outputs:
            answers[output.id] += output.tokens
    return answers


def follow(drafter: Runner, prompt: list[int], answer: list[int]) -> dict[str, float]:
    """Feeds the drafter the target's answer, and sees where it would have said the same."""

    def run(step: Step) -> Result:
        drafter.resume(ticket := drafter.launch(step), None)
        return drafter.collect(ticket)

    def after_the_prompt(count: int) -> Result:
        spans = Spans.of([Row(sequence, last, count, count)])
        return run(Step(spans=[spans._replace(tokens=np.array([sequence.tokens[last:]]))]))

    sequence, last = Sequence(prompt + answer, Sampling(), len(prompt), b""), len(prompt) - 1
    sequence.settled = last
    PagePool(drafter.capacity.pages, 1, caching=False).admit(sequence)
    prefill = run(Step(rows=[Row(sequence, 0, last, 0)])).seconds
    step = statistics.median(after_the_prompt(1).seconds for _ in range(3))
    agreed = (after_the_prompt(len(answer)).sampled[0].tokens.ravel() == answer).tolist()
    rounds = at = 0
    while at < len(answer):
        at, rounds = at + [*agreed[at : at + DRAFTS], 0].index(0) + 1, rounds + 1
    counts = {"tokens": len(answer), "agreed": sum(agreed), "rounds": rounds}
    return counts | {"prefill": prefill, "step": step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="JSONL with `category` and `prompt`")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--each", type=int, default=12, help="prompts from each category")
    parser.add_argument("--passage-tokens", type=int, default=660, help="with no --prompts")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--keep", type=float, nargs="+", default=[1, 0.75, 0.5, 0.25, 0.1])
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    target, results = open_checkpoint(args.target), {}
    kinds, prompts = [], []
    for kind in ("rag", "summarization"):
        given = args.prompts and first_prompts(args.prompts, [kind], args.each)
        for text in given or prompts_from_docs(kind, args.each, args.passage_tokens, target):
            chat = [{"role": "user", "content": text}]
            encoded = target.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
            kinds.append(kind)
            prompts.append(encoded["input_ids"])
    answers = greedy_answers(target, prompts, args.max_tokens)
    drafter = load_runners(Settings(args.drafter), open_checkpoint(args.drafter))[0]
    for kind, prompt, answer in zip(kinds, prompts, answers, strict=True):
        for keep in args.keep:
            head, dropped = choose_cut(len(prompt), len(prompt), 1 << 20, keep, slow=False)
            row = follow(drafter, prompt[:head] + prompt[head + dropped :], answer)
            results.setdefault(f"{kind} {keep}", []).append(row)
    save(args.out, results)

    print(f"Prompts average {statistics.mean(map(len, prompts)):.0f} tokens")
    for name, rows in results.items():
        column = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        tokens, agreed = column["tokens"], column["agreed"]
        picks = np.random.default_rng(0).integers(len(rows), size=(1000, len(rows)))
        error = (agreed[picks].sum(1) / tokens[picks].sum(1)).std()  # by resampling prompts
        print(
            f"{name}: acceptance rate {agreed.sum() / tokens.sum():.3f} ± {error:.3f} "
            f"over {tokens.sum()} tokens, "
            f"acceptance length {tokens.sum() / column['rounds'].sum():.2f}, "
            f"prefill {1000 * column['prefill'].mean():.0f} ms, "
            f"step {1000 * np.median(column['step']):.1f} ms"
        )


if __name__ == "__main__":
    main()
