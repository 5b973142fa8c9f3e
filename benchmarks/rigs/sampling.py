"""The whole engine's time for a step of 64 requests that are greedy, sampled or under a schema."""

import dataclasses
import itertools
import json
import random
import string
import time

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from spectre.engine.build import assemble
from spectre.engine.commands import Abort, Submit
from spectre.engine.device.runner import Runner
from spectre.models.checkpoint import Checkpoint
from spectre.planner.steady import HeadStartPool
from spectre.protocol.messages import Sampling
from spectre.settings import Settings

BATCH, CONTEXT, STEPS = 64, 512, 32
# Random weights would never end a string or a number, so each is bounded.
_PERSON = {
    "name": {"type": "string", "maxLength": 60},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
}
_RECORD = {"properties": _PERSON, "required": list(_PERSON), "additionalProperties": False}
_SCHEMA = {
    "type": "array",
    "items": {"type": "object", **_RECORD},
    "minItems": 20,
    "x-guidance": {"whitespace_pattern": " ?"},
}
WAYS = {
    "greedy": {},
    "top-k 20, top-p 0.95": {"sampling": Sampling(0.6, 20, 0.95)},
    "a JSON schema": {"grammar": f"start: %json {json.dumps(_SCHEMA)}"},
}


def with_made_up_words(checkpoint: Checkpoint) -> Checkpoint:
    """A mask costs more with a larger vocabulary, so this one is as large as the model's."""
    rng, size = random.Random(0), checkpoint.config.vocab_size - 1
    words = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(words) < size:
        letters = rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))
        words[rng.choice(["", "Ġ"]) + "".join(letters)] = None
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    return dataclasses.replace(checkpoint, tokenizer=tokenizer, eos=frozenset([size]))


class SampledSteps:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, runner: Runner) -> None:
        plain, worded = dataclasses.replace(settings, policy="off"), with_made_up_words(checkpoint)
        self._engine = assemble(plain, worded, runner, make_pool=HeadStartPool)
        self._ids = itertools.count()

    def step_ms(self, way: str) -> float:
        """On the wall clock, since the device may have to wait for a grammar's masks."""
        engine, ids = self._engine, list(itertools.islice(self._ids, BATCH))
        engine.pool.give_head_start(BATCH)
        for each in ids:
            prompt = list(range(each, each + CONTEXT))
            engine.handle(Submit(each, prompt, 8 * STEPS, ignore_eos=True, **WAYS[way]))
        unstarted = set(ids)
        while unstarted:
            engine.step()
            unstarted -= {output.id for output in engine.report().outputs}
        began, tokens = time.perf_counter(), 0
        while tokens < BATCH * STEPS:
            engine.step()
            for output in engine.report().outputs:
                if output.finish:
                    raise RuntimeError(f"An answer ended early: {output.finish} {output.error}")
                tokens += len(output.tokens)
        seconds = time.perf_counter() - began
        for each in ids:
            engine.handle(Abort(each))
        while not engine.idle:
            engine.step()
        engine.report()
        return 1000 * seconds * BATCH / tokens
