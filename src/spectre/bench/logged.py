"""Turns a log's prompts and answers into the tokens that its target read and wrote."""

import logging
import os
from typing import Any, NamedTuple

from pydantic import ValidationError

from spectre.bench.prompts import Prompt, by_turns
from spectre.errors import SetupError
from spectre.serving.dialects.schemas import ChatRequest
from spectre.serving.errors import ApiError
from spectre.serving.generation.neutral import Chat
from spectre.serving.generation.templates import ChatTemplate

log = logging.getLogger(__name__)


class Exchange(NamedTuple):
    prompt: list[int]
    answer: list[int]
    category: str


def exchanges(prompts: list[Prompt], tokenizer: Any, most: int) -> list[Exchange]:
    """At most so many. A record is left out, and counted in the log, if it cannot be used."""
    answered = [prompt for prompt in prompts if prompt.answer]
    if not answered:
        raise SetupError(
            "No record of --log has an answer. Give each an `answer`, or end its `messages` with "
            "the assistant's"
        )
    template, found, refusals = ChatTemplate(tokenizer), list[Exchange](), []
    sampled = 0
    for prompt in by_turns(answered):
        if len(found) == most:
            break
        try:
            texts = _texts(prompt, template, tokenizer.eos_token)
        except ValidationError as error:
            refusals.append(str(ApiError.invalid(error)))
        except ApiError as error:
            refusals.append(str(error))
        else:
            asked, answer = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
            if len(answer) > 1:  # the first token comes from the prefill, so it is never a draft
                found.append(Exchange(asked, answer, prompt.category))
                sampled += prompt.options.get("temperature", 0) > 0
    if not found:
        cause = f"{refusals[0]!a}" if refusals else "no answer has more than one token"
        raise SetupError(f"No record of --log can be scored: {cause}")
    if unanswered := len(prompts) - len(answered):
        log.warning("Left out %d of the log's records, which have no answer", unanswered)
    if refusals:
        log.warning(
            "Left out %d of the log's records, the first for %a", len(refusals), refusals[0]
        )
    if sampled:
        log.warning(
            "%d of the answers were sampled. A live drafter shares the target's noise, so it will "
            "do better on those than is scored here", sampled,
        )  # fmt: skip
    return found


def _texts(prompt: Prompt, template: ChatTemplate, eos: str | None) -> tuple[str, str]:
    def rendered(messages: list[Any], **fields: Any) -> str:
        body = prompt.options | {"messages": messages, **fields}
        chat = ChatRequest.model_validate(body).to_neutral().prompt
        assert isinstance(chat, Chat)
        return template.render(chat)

    asked, answer = rendered(prompt.messages), prompt.answer
    assert answer
    if not (answer.get("tool_calls") or answer.get("reasoning")):
        return asked, answer["content"]
    # Only the template knows how this model writes a call or a thought.
    whole = rendered([*prompt.messages, answer], add_generation_prompt=False)
    written = whole[len(os.path.commonprefix([asked, whole])) :]  # noqa: RUF071
    return asked, written.partition(eos)[0] if eos else written
