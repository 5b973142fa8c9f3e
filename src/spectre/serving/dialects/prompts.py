"""From a body in any dialect to the neutral request, and from that to what the engine takes."""

import hashlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from spectre.engine.commands import Penalties, Ready, Submit, ThinkingBudget
from spectre.errors import SetupError
from spectre.models.checkpoint import Checkpoint
from spectre.protocol.messages import Sampling
from spectre.protocol.noise import noise_key
from spectre.serving import limits
from spectre.serving.dialects.generation_config import model_defaults
from spectre.serving.dialects.schemas import Generation
from spectre.serving.dialects.truncation import truncated
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.allowance import Allowance, TooLong, TooSlow
from spectre.serving.generation.constraints.grammars import Grammars
from spectre.serving.generation.encoder import Encoder
from spectre.serving.generation.reasoning import Thinking, thinking_after, thinking_within
from spectre.serving.generation.templates import ChatTemplate
from spectre.serving.generation.text import Stops
from spectre.serving.generation.transcript import PreparedRequest
from spectre.serving.generation.vocabulary import Vocabulary
from spectre.settings import Settings


def _tenant(account_id: bytes, cache_salt: str | None) -> bytes:
    """Requests share caches only if they have both the same API key and the same salt."""
    if cache_salt is None:
        return account_id
    return hashlib.sha256(account_id + cache_salt.encode()).digest()


def _prompt_top(request: neutral.Request) -> int | None:
    """How many of the likeliest tokens to score at each place of a prompt. None scores nothing."""
    wanted = [request.prompt_logprobs, request.logprobs if request.echoes else None]
    return max((count for count in wanted if count is not None), default=None)


def _probed_template(checkpoint: Checkpoint) -> ChatTemplate:
    """Probing runs the template, so it has the bounds of a request's rendering."""
    try:
        return Allowance(limits.RENDER_SECONDS).run(lambda: ChatTemplate(checkpoint.tokenizer))
    except (TooSlow, TooLong):
        raise SetupError(
            f"The chat template of {checkpoint.name} takes too long, or makes too much text, "
            "on conversations of a few words. Correct it"
        ) from None


class Prompter:
    """Safe to call from several threads."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, engine: Ready) -> None:
        self._window, self._vocab_size = engine.window, engine.vocab_size
        self._defaults = model_defaults(settings, checkpoint)
        self._seeds = (
            random.SystemRandom() if settings.seed is None else random.Random(settings.seed)
        )
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self.encoder = Encoder(self.vocabulary, engine)
        self._template = _probed_template(checkpoint)
        self._splits = settings.split_reasoning and self._template.thinks
        self._tags = self._template.thought_tags
        self.grammars = Grammars(self.vocabulary.added, self._template.calls, self._tags)

    def prepare(self, body: Generation, new_id: Callable[[], int]) -> PreparedRequest:
        """The three steps below at once. A server tries new schemas and bounds the rendering."""
        request = self.to_neutral(body)
        text = self.render(request.prompt) if isinstance(request.prompt, neutral.Chat) else ""
        return self.prepare_neutral(request, text, new_id)

    def to_neutral(self, body: Generation, account_id: bytes = b"") -> neutral.Request:
        """What the body leaves unset comes from the model's defaults."""
        unset = {k: v for k, v in self._defaults.fields.items() if k not in body.model_fields_set}
        if "max_tokens" in unset:  # what the request asks for outranks the model's default
            unset["max_tokens"] = max(unset["max_tokens"], body.min_tokens)
        request = body.model_copy(update=unset).to_neutral()
        stop = request.stop or self._defaults.stop
        return replace(request, stop=stop, tenant=_tenant(account_id, body.cache_salt))

    def render(self, chat: neutral.Chat) -> str:
        return self._template.render(chat)

    def prepare_neutral(
        self, request: neutral.Request, text: str, new_id: Callable[[], int]
    ) -> PreparedRequest:
        """`text` is what `render` made of the request's chat, if it has one."""
        self.encoder.check_ids(request.logit_bias, "logit_bias")
        self.encoder.check_ids(request.stop_token_ids, "stop_token_ids")
        thinking, shown_tags = Thinking.OVER, {}
        if isinstance(chat := request.prompt, neutral.Chat):
            thinking = self._thinking(chat, text)
            if request.skips_special_tokens and (chat.tools.allowed or self._template.thinks):
                shown_tags = self.vocabulary.special_tags
            # A chat template writes the special tokens itself.
            texts = neutral.Texts([text], add_special_tokens=False, param=chat.param)
        else:
            texts = chat
        if most := request.most_prompt_tokens:
            texts = truncated(texts, self._window - 1 if most < 0 else most, self.vocabulary)
            request = replace(request, prompt=texts) if request.echoes else request
        prompts = self.encoder.prompts(texts, request)
        grammar = self.grammars.write(request, thinking if self._splits else Thinking.OVER)
        budget = self._budget(request, thinking)
        may_hide_a_stop = request.stop and request.skips_special_tokens
        specials = self.vocabulary.specials.items() if may_hide_a_stop else ()
        hidden = {text: token for text, token in specials if token not in shown_tags}
        return PreparedRequest(
            request,
            self._submits(request, prompts, grammar, budget, new_id),
            self.vocabulary,
            thinking,
            self._tags if self._splits and isinstance(chat, neutral.Chat) else None,
            self._template.calls,
            Stops.of(request.stop, hidden),
            shown_tags,
        )

    def _thinking(self, chat: neutral.Chat, text: str) -> Thinking:
        if not self._template.thinks:
            return Thinking.OVER
        if chat.continues:
            return thinking_within("\n".join(chat.messages[-1].content), self._tags)
        return thinking_after(text, self._tags)

    def _budget(self, request: neutral.Request, thinking: Thinking) -> ThinkingBudget | None:
        """None if it could not change the answer, since a budget costs a little in every step."""
        tokens = (
            request.prompt.thinking_budget if isinstance(request.prompt, neutral.Chat) else None
        )
        if tokens is None or thinking is Thinking.OVER:
            return None
        tags, vocabulary = self._tags, self.vocabulary
        opener = "" if thinking is Thinking.UNDER_WAY else tags.opener
        tokens += len(vocabulary.encode(tags.start, special=False)) if opener else 0
        if tokens + 1 >= (request.max_tokens or self._window):
            return None
        closing = vocabulary.encode(tags.closer, special=False)
        pieces = vocabulary.pieces_of(tags.opener) | vocabulary.pieces_of(tags.closer)
        return ThinkingBudget(tokens, opener, tags.closer, closing, pieces)

    def _bad_words(self, words: Sequence[str], budget: ThinkingBudget | None) -> list[list[int]]:
        """A word has other tokens at the start of a line than after a space, so both count."""
        bare = [word.lstrip() for word in words]
        if not all(bare):
            raise ApiError.about("bad_words", "a word cannot be only white space")
        texts = dict.fromkeys(space + word for word in bare for space in ("", " "))
        runs = [run for text in texts if (run := self.vocabulary.encode(text, special=False))]
        if sum(map(len, runs)) > limits.BAD_WORD_TOKENS:
            problem = f"they have over {limits.BAD_WORD_TOKENS} tokens, with a space and without"
            raise ApiError.about("bad_words", problem)
        self.encoder.check_ids([token for run in runs for token in run], "bad_words")
        if budget and any(run[-1] in budget.closing for run in runs):
            problem = f"one of them could keep the thinking budget from writing {budget.closer}"
            raise ApiError.about("bad_words", problem)
        return runs

    def _submits(
        self,
        request: neutral.Request,
        prompts: list[list[int]],
        grammar: str | None,
        budget: ThinkingBudget | None,
        new_id: Callable[[], int],
    ) -> list[Submit]:
        prediction = self.encoder.prediction(request.prediction, len(prompts) * request.n)
        most = self._window if request.max_tokens is None else max(request.max_tokens, 1)
        bias = request.logit_bias | dict.fromkeys(self._defaults.suppressed, -math.inf)
        top_k = request.top_k if 0 < request.top_k < self._vocab_size else 0
        bad_words = self._bad_words(request.bad_words, budget)
        submits: list[Submit] = []
        for prompt in prompts:
            seed = self._seeds.getrandbits(64) if request.seed is None else request.seed
            room = self._window - len(prompt)
            for choice in range(request.n):
                request_id, noise = new_id(), noise_key(seed, choice)
                submit = Submit(
                    request_id,
                    prompt,
                    min(most, room),
                    Sampling(request.temperature, top_k, request.top_p, request.min_p, noise),
                    request.ignore_eos,
                    bias,
                    grammar,
                    penalties=None if request.penalties == Penalties() else request.penalties,
                    min_tokens=min(request.min_tokens, room),
                    stop_tokens=request.stop_token_ids,
                    logprobs=request.logprobs,
                    # The other choices share these scores, and so can use the prefix cache.
                    prompt_logprobs=None if choice else _prompt_top(request),
                    rank_prompt=request.prompt_logprobs is not None,
                    group=submits[0].id if submits else request_id,
                    thinking_budget=budget,
                    prediction=prediction,
                    tenant=request.tenant,
                    priority=request.priority,
                    bad_words=bad_words,
                )
                submits.append(submit)
        return submits
