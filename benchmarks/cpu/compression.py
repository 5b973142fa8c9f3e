"""Real: a drafter's acceptance rate and time, against how much of the prompt it sees."""

import argparse
import random
import re
import statistics
from pathlib import Path

import numpy as np

from benchmarks.rigs.common import DRAFTER, TARGET, first_prompts, save
from spectre.engine.build import assemble
from spectre.engine.commands import Submit
from spectre.engine.device.loading import load_runners
from spectre.engine.device.runner import Runner
from spectre.engine.engine import Engine
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.engine.step import Result, Spans, Step
from spectre.models.checkpoint import Checkpoint, open_checkpoint
from spectre.protocol.messages import Sampling
from spectre.settings import Settings
from spectre.speculation.proposers.remote.compression import choose_cut, moving_cut

DRAFTS = 3
KINDS = "rag", "summarization"


def prompts_from_docs(count: int, tokens: list[int], target: Checkpoint) -> list[list[str]]:
    """For each passage, a prompt of each kind. The task comes last, so that they share a prefill.

    The passages' lengths are spread between the two `tokens`. A question is about one of the
    passage's sections, wherever that lies, so a cut may well take its answer away.
    """
    text = "".join(map(Path.read_text, sorted((Path(__file__).parents[2] / "docs").glob("*.md"))))
    ids, rng, prompts = target.tokenizer.encode(text, verbose=False), random.Random(0), []
    starts = np.linspace(0, len(ids) - max(tokens), count, dtype=int)
    for start, size in zip(starts, np.linspace(*tokens, count, dtype=int), strict=True):
        passage = target.tokenizer.decode(ids[start : start + size])
        topic = rng.choice(re.findall(r"^##+ (.+)", passage, re.MULTILINE) or ["Spectre"])
        tasks = f'What does the text above say about "{topic}"?', "Summarise the text above."
        prompts.append([f"{passage}\n\n{task}" for task in tasks])
    return prompts


def greedy_answers(engine: Engine, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    """Each starts when the one before it has a token, and so finds what they share in the cache."""
    answers: list[list[int]] = []
    while len(answers) < len(prompts) or not engine.idle:
        if len(answers) < len(prompts) and all(answers):
            engine.handle(Submit(len(answers), prompts[len(answers)], tokens))
            answers.append([])
        engine.step()
        for output in engine.report().outputs:
            answers[output.id] += output.tokens
    return answers


def seen_of(prompt: list[int], keep: float) -> list[int]:
    """`keep` is as `--draft-context-keep` takes it: a share, or a number of tokens."""
    if keep > 1:
        head, dropped = moving_cut(len(prompt), int(keep))
    else:
        head, dropped = choose_cut(len(prompt), len(prompt), len(prompt), keep, slow=False)
    return prompt[:head] + prompt[head + dropped :]


def follow(
    drafter: Runner, pool: PagePool, prompt: list[int], answer: list[int]
) -> dict[str, float]:
    """Feeds the drafter the target's answer, and sees where it would have said the same."""

    def run(step: Step) -> Result:
        drafter.resume(ticket := drafter.launch(step), None)
        return drafter.collect(ticket)

    def after_the_prompt(count: int) -> Result:
        spans = Spans.of([Row(sequence, last, count, count)])
        return run(Step(spans=[spans._replace(tokens=np.array([sequence.tokens[last:]]))]))

    sequence, last = Sequence(prompt + answer, Sampling(), len(prompt), b""), len(prompt) - 1
    sequence.settled = last
    pool.admit(sequence)
    prefill = run(Step(rows=[pool.next_chunk(sequence, last - sequence.computed)])).seconds
    pool.publish(sequence, last)
    step = statistics.median(after_the_prompt(1).seconds for _ in range(3))
    agreed = (after_the_prompt(len(answer)).sampled[0].tokens.ravel() == answer).tolist()
    pool.release(sequence)
    rounds = at = 0
    while at < len(answer):
        at, rounds = at + [*agreed[at : at + DRAFTS], 0].index(0) + 1, rounds + 1
    counts = {"tokens": len(answer), "agreed": sum(agreed), "rounds": rounds}
    return counts | {"seen": len(prompt), "prefill": prefill, "step": step}


def show(results: dict[str, list[dict[str, float]]], whole: str) -> None:
    """Errors are standard errors, from resampling the passages."""

    def column(name: str, key: str) -> np.ndarray:
        return np.array([row[key] for row in results[name]])

    def ratio(above: np.ndarray, below: np.ndarray) -> str:
        picks = np.random.default_rng(0).integers(len(above), size=(1000, len(above)))
        error = (above[picks].sum(1) / below[picks].sum(1)).std()
        return f"{above.sum() / below.sum():.3f} ± {error:.3f}"

    for name in results:
        tokens, rounds = column(name, "tokens"), column(name, "rounds")
        print(
            f"{name}: sees {column(name, 'seen').mean():.0f} tokens,",
            f"acceptance rate {ratio(column(name, 'agreed'), tokens)} over {tokens.sum()} tokens,",
            f"acceptance length {tokens.sum() / rounds.sum():.2f},",
            f"{ratio(column(f'{name.split()[0]} {whole}', 'rounds'), rounds)} of the first's,",
            f"prefill {1000 * column(name, 'prefill').mean():.0f} ms,",
            f"step {1000 * np.median(column(name, 'step')):.1f} ms",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="JSONL with `category` and `prompt`")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--each", type=int, default=12, help="prompts from each category")
    parser.add_argument(
        "--passage-tokens", type=int, nargs=2, default=[660, 660], help="the least and the most"
    )
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--keep", type=float, nargs="+", default=[1, 0.75, 0.5, 0.25, 0.1])
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    target, results = open_checkpoint(args.target), {}
    settings = Settings(args.target, dtype=args.dtype)
    engine = assemble(settings, target, load_runners(settings, target)[0])
    settings = Settings(args.drafter, dtype=args.dtype)
    drafter = load_runners(settings, open_checkpoint(args.drafter))[0]
    if args.prompts:
        by_kind = (first_prompts(args.prompts, [kind], args.each) for kind in KINDS)
        groups = list(zip(*by_kind, strict=False))
    else:
        groups = prompts_from_docs(args.each, args.passage_tokens, target)
    for texts in groups:
        chats = [[{"role": "user", "content": text}] for text in texts]
        encoded = target.tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        answers = greedy_answers(engine, encoded["input_ids"], args.max_tokens)
        for keep in args.keep:
            pool = PagePool(drafter.capacity, caching=True)
            for kind, prompt, answer in zip(KINDS, encoded["input_ids"], answers, strict=True):
                row = follow(drafter, pool, seen_of(prompt, keep), answer)
                results.setdefault(f"{kind} {keep:g}", []).append(row)
        save(args.out, results)
    show(dict(sorted(results.items(), key=lambda item: item[0].split()[0])), f"{args.keep[0]:g}")


if __name__ == "__main__":
    main()
