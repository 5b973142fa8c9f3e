"""Replays a target's answers to a drafter, with no deadline, and counts the drafts that pass."""

import json
from pathlib import Path

import numpy as np

import spectre
from benchmarks.rigs.common import first_difference
from benchmarks.rigs.peer import Update, opening, peer_of
from spectre.bench.prompts import read_prompts
from spectre.models.tokenizer import open_tokenizer
from spectre.protocol import messages as wire

Answers = list[tuple[list[int], list[int]]]  # each prompt with its answer
FLAGS = "--dtype", "float32", "--max-model-len", 2048, "--kv-cache-memory-bytes", 1 << 30


def greedy_answers(target: str, prompts: Path, tokens: int, kept: Path | None) -> Answers:
    """`kept` is a file that holds them for another run."""
    if kept and kept.exists():
        return json.loads(kept.read_text())
    tokenizer = open_tokenizer(target)
    encoded = [
        tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True)["input_ids"]
        for prompt in read_prompts(prompts)
    ]
    with spectre.LLM(target, policy="off") as llm:
        answers = llm.generate(encoded, max_tokens=tokens, temperature=0)
    pairs = [(prompt, answer.token_ids) for prompt, answer in zip(encoded, answers, strict=True)]
    if kept:
        kept.write_text(json.dumps(pairs))
    return pairs


def replay(link: str, hello: wire.Hello, answers: Answers, depth: int, batch: int) -> np.ndarray:
    """For each answer, its accepted drafts and its rounds. Its first token is the prefill's."""
    counts = np.zeros((len(answers), 2), np.int64)
    with peer_of(link, hello) as peer:
        peer.greet()
        for first in range(0, len(answers), batch):
            sessions = range(first, min(first + batch, len(answers)))
            peer.open(*(opening(session, answers[session][0]) for session in sessions))
            asks = [Update(s, len(answers[s][0]), answers[s][1][:1]) for s in sessions]
            while asks:
                replies, asked, asks = peer.ask(*asks, length=depth), asks, []
                for ask, branches in zip(asked, replies, strict=True):
                    if isinstance(branches, str):
                        raise RuntimeError(f"The drafter ended a session: {branches}")
                    prompt, answer = answers[ask.session]
                    start = ask.start + len(ask.committed)
                    rest = answer[start - len(prompt) :]
                    accepted = first_difference(branches[0].tokens if branches else [], rest)
                    counts[ask.session] += accepted, 1
                    if accepted + 1 < len(rest):
                        asks.append(Update(ask.session, start, rest[: accepted + 1]))
                    else:
                        peer.close(ask.session)
    return counts


def report(answers: Answers, results: dict[str, np.ndarray]) -> None:
    """Each drafter beside the first."""
    print(f"{len(answers)} answers, {sum(len(answer) for _, answer in answers)} tokens")
    picks = np.random.default_rng(0).integers(len(answers), size=(1000, len(answers)))
    baseline = next(iter(results.values()))
    for name, counts in results.items():
        own, first = (np.divide(*each.sum(0)) for each in (counts, baseline))
        resampled = np.divide(*counts[picks].sum(1).T) / np.divide(*baseline[picks].sum(1).T)
        print(
            f"{name}: {own:.2f} drafts accepted a round, {own / first:.1%} ± {resampled.std():.1%} "
            f"of the first's; acceptance length {own + 1:.2f}, {(own + 1) / (first + 1):.1%}"
        )
