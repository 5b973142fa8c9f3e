"""Tokenises a request's texts, and refuses those past a limit before they have cost much."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from spectre.engine.commands import Ready
from spectre.serving import limits
from spectre.serving.errors import ApiError, TooLongError
from spectre.serving.generation import neutral
from spectre.serving.generation.vocabulary import SLICE, Vocabulary

# Prose takes about this many bytes a token. A text that is longer than the window at that rate is
# counted in slices first, because tokenising 8 MB whole takes seconds and a gigabyte.
USUAL_TOKEN_BYTES = 4
# Texts of more bytes than this in all take too long to tokenise just to be refused.
ESTIMATED_BYTES = 512 << 10


def _token_limits(request: neutral.Request, param: str) -> Iterator[tuple[int, str, str]]:
    """Each limit on the tokens of all prompts, with the field to blame and the words for it."""
    entries = 1 + (request.logprobs or 0) if request.scores_prompts else 1
    factor = " times (1 + logprobs)" if entries > 1 else ""
    problem = f"prompt tokens times n{factor} is over {limits.TOKENS}"
    yield limits.TOKENS // (request.n * entries), "n" if request.n > 1 else param, problem
    if request.prompt_logprobs is not None:
        # Each entry is held by both processes, and takes about 80 bytes of the response.
        most = limits.PROMPT_LOGPROBS // (request.n * (1 + request.prompt_logprobs))
        problem = "prompt tokens times n times (1 + prompt_logprobs)"
        yield most, "prompt_logprobs", f"{problem} is over {limits.PROMPT_LOGPROBS}"


class Encoder:
    def __init__(self, vocabulary: Vocabulary, engine: Ready) -> None:
        self._vocabulary = vocabulary
        self._window, self._vocab_size = engine.window, engine.vocab_size

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        lowest, highest = min(tokens, default=0), max(tokens, default=0)
        if lowest < 0 or highest >= self._vocab_size:
            wrong = lowest if lowest < 0 else highest
            raise ApiError.about(param, f"ids run from 0 to {self._vocab_size - 1}, not {wrong}")

    def prompts(self, texts: neutral.Texts, request: neutral.Request) -> list[list[int]]:
        """Refuses a batch as soon as it passes a limit, without tokenising the rest."""
        if len(texts.prompts) * request.n > limits.CHOICES:
            raise ApiError.about("n", f"prompts times n is over {limits.CHOICES}")
        most, param, problem = min(_token_limits(request, texts.param))
        too_many = partial(ApiError.about, param, problem)
        if len(texts.prompts) > 1 and self._clearly_over(texts.prompts, most):
            raise too_many()
        encoded, size = [], 0
        for prompt in texts.prompts:
            encoded.append(self._encode(prompt, texts.param, texts.add_special_tokens))
            size += len(encoded[-1])
            if size > most:
                raise too_many()
        return encoded

    def prediction(self, text: str | None, choices: int) -> list[int]:
        tokens = self._encode(text, "prediction", special=False) if text else []
        if len(tokens) * choices > limits.TOKENS:
            raise ApiError.about(
                "prediction", f"its tokens times the choices is over {limits.TOKENS}"
            )
        return tokens

    def _clearly_over(self, prompts: Sequence[str | list[int]], most: int) -> bool:
        """Whether a quick estimate shows more than `most` tokens. Counting them takes seconds."""
        left = most - sum(len(prompt) for prompt in prompts if not isinstance(prompt, str))
        text = b"".join(prompt.encode() for prompt in prompts if isinstance(prompt, str))
        return len(text) > max(left, ESTIMATED_BYTES) and self._vocabulary.low_estimate(text) > left

    def _encode(self, prompt: str | list[int], param: str, special: bool) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt.encode()) > max(SLICE, self._window * USUAL_TOKEN_BYTES):
                fewest = self._vocabulary.fewest_tokens(prompt, enough=self._window)
                if fewest >= self._window:
                    raise TooLongError(param, fewest, self._window, counted_in_full=False)
            prompt = self._vocabulary.encode(prompt, special)
        if len(prompt) >= self._window:
            raise TooLongError(param, len(prompt), self._window, counted_in_full=True)
        if not prompt:
            raise ApiError.about(param, "it has no tokens")
        self.check_ids(prompt, param)
        return prompt
