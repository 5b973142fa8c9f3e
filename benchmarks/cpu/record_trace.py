"""Real: records how a drafter agrees with a target, as a trace for synthetic and emulated runs.

The target answers each prompt. The drafter then reads that answer, and at each position the trace
keeps the drafter's confidence in its first choice, and the rank that it gave the target's token.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import spectre
from benchmarks.rigs.common import DRAFTER, TARGET
from spectre.bench.prompts import OWN, read_prompts
from spectre.protocol.noise import gumbel, noise_key

WORST_RANK = 99
SEED = 0


def compare(logits: np.ndarray, answer: list[int], temperature: float, key: int) -> dict[str, list]:
    """`logits` has the drafter's prediction for each token of the answer."""
    ranks, confidences = [], []
    for index, (scores, token) in enumerate(zip(logits, answer, strict=True)):
        if temperature:  # the drafter adds the same noise that the target sampled with
            scores = scores / temperature + gumbel(key, index, np.arange(len(scores)))
        ranks.append(min(int((scores > scores[token]).sum()), WORST_RANK))
        confidences.append(round(1 / float(np.exp(scores - scores.max()).sum()), 3))
    return {"rank": ranks, "confidence": confidences}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--prompts", type=Path, default=OWN, help="as for `spectre bench`")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=192)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    prompts = [
        tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True)["input_ids"]
        for prompt in read_prompts(args.prompts)
    ]
    with spectre.LLM(args.target) as target:
        answers = target.generate(
            prompts, max_tokens=args.max_tokens, temperature=args.temperature, seed=SEED
        )
    drafter = AutoModelForCausalLM.from_pretrained(args.drafter, dtype=torch.float32)
    with args.out.open("w") as out, torch.inference_mode():
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = torch.tensor([prompt + answer.token_ids[:-1]])
            logits = drafter(tokens).logits[0, len(prompt) - 1 :].numpy()
            row = compare(logits, answer.token_ids, args.temperature, noise_key(SEED))
            print(json.dumps(row, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
