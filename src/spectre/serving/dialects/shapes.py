"""The JSON of OpenAI's choices, logprobs and usage."""

import uuid
from typing import Any

from spectre.serving.dialects.prompts import PreparedRequest
from spectre.serving.dialects.schemas import ChatRequest
from spectre.serving.generation.calls import CallPart
from spectre.serving.generation.transcript import Delta, Scored, Transcript, Usage
from spectre.serving.generation.vocabulary import Vocabulary

Json = dict[str, Any]


def choice_of(
    prepared: PreparedRequest, transcript: Transcript, delta: Delta, *, first: bool = True
) -> Json:
    choice: Json = {"index": transcript.index}
    chat, streamed = isinstance(prepared.body, ChatRequest), prepared.body.stream
    if chat:
        choice["delta" if streamed else "message"] = _message(delta, streamed, first)
    else:
        choice["text"] = delta.text
    choice["logprobs"] = None
    if transcript.submit.logprobs is not None:
        logprobs_of = _chat_logprobs if chat else completion_logprobs
        logprobs = logprobs_of(delta.scored, prepared.vocabulary)
        if delta.echo and (echoed := delta.echo.logprobs):
            logprobs = {column: echoed[column] + values for column, values in logprobs.items()}
        choice["logprobs"] = logprobs
    choice["finish_reason"] = transcript.finish
    return choice


def _message(delta: Delta, streamed: bool, first: bool) -> Json:
    message: Json = {"role": "assistant"} if first else {}
    only_calls_or_reasoning = (delta.calls or delta.reasoning) and not delta.text
    message["content"] = None if only_calls_or_reasoning and not streamed else delta.text
    if delta.reasoning:  # vLLM's clients read the first name, and DeepSeek's the second
        message["reasoning"] = message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = [_call(part, streamed) for part in delta.calls]
    return message


def _call(part: CallPart, streamed: bool) -> Json:
    call: Json = {"index": part.index} if streamed else {}
    function = {"arguments": "".join(part.arguments)}
    if part.name is None:
        return call | {"function": function}
    named = {"name": part.name, **function}
    return call | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": named}


def _chat_logprobs(scored: list[Scored], vocabulary: Vocabulary) -> Json:
    def entry(token: int, logprob: float) -> Json:
        text, raw = vocabulary.spell(token)
        return {"token": text, "logprob": logprob, "bytes": raw}

    content = [
        entry(token, score.logprob)
        | {"top_logprobs": list(map(entry, score.top_tokens, score.top_logprobs))}
        for token, _, score in scored
        if score
    ]
    return {"content": content}


def completion_logprobs(scored: list[Scored], vocabulary: Vocabulary) -> Json:
    tokens, tops = [vocabulary.spell(token)[0] for token, _, _ in scored], []
    for text, (_, _, score) in zip(tokens, scored, strict=True):
        top = None
        if score:
            texts = (vocabulary.spell(token)[0] for token in score.top_tokens)
            top = dict(zip(texts, score.top_logprobs, strict=True)) | {text: score.logprob}
        tops.append(top)
    return {
        "tokens": tokens,
        "token_logprobs": [score.logprob if score else None for _, _, score in scored],
        "top_logprobs": tops,
        "text_offset": [offset for _, offset, _ in scored],
    }


def usage_of(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning,
            "accepted_prediction_tokens": usage.accepted,
            "rejected_prediction_tokens": usage.rejected,
        },
    }
