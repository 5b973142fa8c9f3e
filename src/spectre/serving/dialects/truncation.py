"""`truncate_prompt_tokens`: keeps the end of each prompt that is too long."""

from collections import deque
from dataclasses import replace

from spectre.serving.generation import neutral
from spectre.serving.generation.vocabulary import Vocabulary


def truncated(texts: neutral.Texts, most: int, vocabulary: Vocabulary) -> neutral.Texts:
    """A text that is cut becomes token ids. One that fits stays text, so its echo is as given."""
    sample = vocabulary.backend.encode("a", add_special_tokens=texts.add_special_tokens)
    own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    # As in vLLM, a text keeps the special tokens that the tokenizer puts before it, such as BOS.
    start: list[int] = sample.ids[: min(own[0], most - 1)]

    def cut(prompt: str | list[int]) -> str | list[int]:
        if not isinstance(prompt, str):
            return prompt[-most:]
        # In parts, because tokenising megabytes at once would take a gigabyte.
        last: deque[int] = deque(maxlen=most + 1)
        for part in vocabulary.encode_in_parts(prompt, texts.add_special_tokens):
            last += part
        return prompt if len(last) <= most else start + list(last)[len(start) + 1 :]

    return replace(texts, prompts=list(map(cut, texts.prompts)))
