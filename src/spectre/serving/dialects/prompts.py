"""From a body in any dialect to the neutral request, and from that to what the engine takes."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

from spectre.engine.commands import Penalties, Ready, Submit, ThinkingBudget
from spectre.models.checkpoint import Checkpoint
from spectre.protocol.messages import Sampling
from spectre.protocol.noise import noise_key
from spectre.serving.dialects.generation_config import model_defaults
from spectre.serving.dialects.schemas import Generation
from spectre.serving.generation import neutral
from spectre.serving.generation.constraints.grammars import Grammars
from spectre.serving.generation.encoder import Encoder
from spectre.serving.generation.reasoning import Thinking, thinking_after, thinking_within
from spectre.serving.generation.templates import ChatTemplate
from spectre.serving.generation.text import Stops
from spectre.serving.generation.transcript import PreparedRequest
from spectre.serving.generation.vocabulary import Vocabulary
from spectre.settings import Settings


class Prompter:
    """Safe to call from several threads."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, engine: Ready) -> None:
        self._window, self._vocab_size = engine.window, engine.vocab_size
        self._defaults = model_defaults(settings, checkpoint)
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self.encoder = Encoder(self.vocabulary, engine)
        self._template = ChatTemplate(checkpoint.tokenizer)
        self._splits = settings.split_reasoning and self._template.thinks
        self._tags = self._template.thought_tags
        self.grammars = Grammars(self.vocabulary.added, self._template.calls, self._tags)

    def prepare(self, body: Generation, new_id: Callable[[], int]) -> PreparedRequest:
        """The two steps below at once. A server tries new schemas between them."""
        return self.prepare_neutral(self.to_neutral(body), new_id, key_number=0)

    def to_neutral(self, body: Generation) -> neutral.Request:
        """What the body leaves unset comes from the model's defaults."""
        unset = {k: v for k, v in self._defaults.fields.items() if k not in body.model_fields_set}
        if "max_tokens" in unset:  # what the request asks for outranks the model's default
            unset["max_tokens"] = max(unset["max_tokens"], body.min_tokens)
        request = body.model_copy(update=unset).to_neutral()
        return replace(request, stop=request.stop or self._defaults.stop)

    def prepare_neutral(
        self, request: neutral.Request, new_id: Callable[[], int], key_number: int
    ) -> PreparedRequest:
        """`key_number` says which of the server's API keys the request came with."""
        self.encoder.check_ids(request.logit_bias, "logit_bias")
        self.encoder.check_ids(request.stop_token_ids, "stop_token_ids")
        thinking, shown_tags = Thinking.OVER, {}
        if isinstance(chat := request.prompt, neutral.Chat):
            text = self._template.render(chat)
            thinking = self._thinking(chat, text)
            if chat.tools.allowed or self._template.thinks:
                shown_tags = self.vocabulary.special_tags
            # A chat template writes the special tokens itself.
            texts = neutral.Texts([text], add_special_tokens=False, param=chat.param)
        else:
            texts = chat
        prompts = self.encoder.prompts(texts, request)
        grammar = self.grammars.write(request, thinking if self._splits else Thinking.OVER)
        budget = self._budget(request, thinking)
        specials = self.vocabulary.specials.items() if request.stop else ()
        hidden = {text: token for text, token in specials if token not in shown_tags}
        return PreparedRequest(
            request,
            self._submits(request, prompts, grammar, budget, new_id, key_number),
            self.vocabulary,
            thinking,
            self._tags if self._splits and isinstance(chat, neutral.Chat) else None,
            self._template.calls,
            Stops.of(request.stop, hidden),
            shown_tags,
        )

    def tokenize(self, prompt: neutral.Chat | str, special: bool) -> Iterator[list[int]]:
        """In parts, since no window bounds this text."""
        text = prompt if isinstance(prompt, str) else self._template.render(prompt)
        return self.vocabulary.encode_in_parts(text, special)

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

    def _submits(
        self,
        request: neutral.Request,
        prompts: list[list[int]],
        grammar: str | None,
        budget: ThinkingBudget | None,
        new_id: Callable[[], int],
        key_number: int,
    ) -> list[Submit]:
        prediction = self.encoder.prediction(request.prediction, len(prompts) * request.n)
        salt = hashlib.sha256(request.cache_salt.encode()).digest() if request.cache_salt else b""
        most = self._window if request.max_tokens is None else max(request.max_tokens, 1)
        bias = request.logit_bias | dict.fromkeys(self._defaults.suppressed, -math.inf)
        top_k = request.top_k if 0 < request.top_k < self._vocab_size else 0
        submits: list[Submit] = []
        for prompt in prompts:
            seed = secrets.randbits(64) if request.seed is None else request.seed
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
                    score_prompt=request.scores_prompts and choice == 0,
                    group=submits[0].id if submits else request_id,
                    thinking_budget=budget,
                    prediction=prediction,
                    cache_salt=salt,
                    tenant=b"%d:%s" % (key_number, salt),
                )
                submits.append(submit)
        return submits
