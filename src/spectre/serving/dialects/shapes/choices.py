"""The responses of /v1/chat/completions and /v1/completions: choices, logprobs and usage."""

import time
from collections import Counter

import msgspec

from spectre.serving.dialects.schemas import ChatRequest
from spectre.serving.dialects.schemas.completions import ChoicesRequest
from spectre.serving.dialects.shapes.writer import Json, Writer, new_id
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.parser import CallPart
from spectre.serving.generation.events import Delta, Echo, Scored, Text, Usage
from spectre.serving.generation.transcript import PreparedRequest, Transcript
from spectre.serving.generation.vocabulary import Vocabulary

_DONE = b"data: [DONE]\n\n"


class ChoicesWriter(Writer):
    def __init__(
        self, body: ChoicesRequest, prepared: PreparedRequest, model: str, request_id: str
    ) -> None:
        self._streams, self._options = body.stream, body.stream_options
        self._shaper = ChoiceShaper(prepared)
        self._is_chat = is_chat = isinstance(body, ChatRequest)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request_id}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._whole_choices: list[msgspec.Raw] = []

    def write(self, transcript: Transcript, delta: Delta) -> bytes:
        choice = self._shaper.choice(transcript, delta)
        # A chat has one prompt, which is described beside its choices. A completion may have many.
        about_prompt = self._shaper.prompt_fields(transcript, delta)
        beside, within = (about_prompt, {}) if self._is_chat else ({}, about_prompt)
        if not self._streams:
            self._whole_choices.append(msgspec.Raw(msgspec.json.encode(choice | within)))
            self._envelope |= beside
            return b""
        chunk = {**self._envelope, "choices": [choice | within], **beside}
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage_of(transcript.usage)
        return _event(chunk)

    def end(self, usage: Usage) -> bytes:
        last = {**self._envelope, "choices": self._whole_choices, "usage": _usage_of(usage)}
        if not self._streams:
            return msgspec.json.encode(last)
        return _event(last) + _DONE if self._options.include_usage else _DONE

    def fail(self, error: ApiError) -> bytes:
        return _event(error.openai_body()) + _DONE


def _event(data: Json) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(data)


class ChoiceShaper:
    """Gives each choice of one request its JSON."""

    def __init__(self, prepared: PreparedRequest) -> None:
        self._is_chat = isinstance(prepared.request.prompt, neutral.Chat)
        self._streams, self._vocabulary = prepared.request.stream, prepared.vocabulary
        self._request = prepared.request
        # These two can be large, and a prompt's `n` choices share them.
        self._echo_logprobs: dict[Echo, Json] = {}
        self._prompt_logprobs: dict[Echo, msgspec.Raw] = {}
        # By choice. A token that has no text yet gets no chunk, so its id goes with the next one.
        self._ids_sent: Counter[int] = Counter()

    def choice(self, transcript: Transcript, delta: Delta) -> Json:
        choice: Json = {"index": transcript.index}
        if self._is_chat:
            choice["delta" if self._streams else "message"] = self._message(delta)
        else:
            choice["text"] = delta.joined(Text)
        choice["logprobs"] = None if transcript.submit.logprobs is None else self._logprobs(delta)
        choice["finish_reason"] = transcript.finish
        if self._request.returns_token_ids:
            choice["token_ids"] = transcript.tokens[self._ids_sent[transcript.index] :]
            self._ids_sent[transcript.index] = len(transcript.tokens)
        return choice

    def prompt_fields(self, transcript: Transcript, delta: Delta) -> Json:
        """vLLM's `prompt_token_ids` and `prompt_logprobs`, if they are wanted and due."""
        fields: Json = {}
        if self._request.returns_token_ids and delta.is_first:
            fields["prompt_token_ids"] = transcript.submit.prompt
        if (top := self._request.prompt_logprobs) is not None and (echo := delta.echo):
            if echo not in self._prompt_logprobs:
                self._prompt_logprobs[echo] = _prompt_logprobs(echo.scored, top, self._vocabulary)
            fields["prompt_logprobs"] = self._prompt_logprobs[echo]
        return fields

    def _message(self, delta: Delta) -> Json:
        text, thought, calls = "", "", []
        for event in delta.events:
            if isinstance(event, Text):
                text += "".join(event.pieces)
            elif isinstance(event, CallPart):
                calls.append(self._call(event))
            else:
                thought += "".join(event.pieces)
        message: Json = {"role": "assistant"} if delta.is_first else {}
        message["content"] = None if (calls or thought) and not (text or self._streams) else text
        if thought:  # vLLM's clients read the first name, and DeepSeek's the second
            message["reasoning"] = message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        return message

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._streams else {}
        function = {"arguments": "".join(part.arguments)}
        if part.name is None:
            return call | {"function": function}
        named = {"name": part.name, **function}
        return call | {"id": new_id("call"), "type": "function", "function": named}

    def _logprobs(self, delta: Delta) -> Json:
        if self._is_chat:
            return _chat_logprobs(delta.scored, self._vocabulary)
        top = self._request.logprobs
        logprobs = _completion_logprobs(delta.scored, top, self._vocabulary)
        if (echo := delta.echo) is None or not self._request.echoes:
            return logprobs
        if echo not in self._echo_logprobs:
            self._echo_logprobs[echo] = _completion_logprobs(echo.scored, top, self._vocabulary)
        return {name: echoed + logprobs[name] for name, echoed in self._echo_logprobs[echo].items()}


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


def _completion_logprobs(scored: list[Scored], count: int | None, vocabulary: Vocabulary) -> Json:
    tokens, tops = [vocabulary.spell(token)[0] for token, _, _ in scored], []
    for text, (_, _, score) in zip(tokens, scored, strict=True):
        top = None
        if score:
            texts = (vocabulary.spell(token)[0] for token in score.top_tokens[:count])
            top = dict(zip(texts, score.top_logprobs, strict=False)) | {text: score.logprob}
        tops.append(top)
    return {
        "tokens": tokens,
        "token_logprobs": [score.logprob if score else None for _, _, score in scored],
        "top_logprobs": tops,
        "text_offset": [offset for _, offset, _ in scored],
    }


def _prompt_logprobs(scored: list[Scored], count: int, vocabulary: Vocabulary) -> msgspec.Raw:
    """Encodes one place at a time, since Python's objects for them all would take far more room."""

    def entry(token: int, logprob: float, rank: int) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": vocabulary.spell(token)[0]}

    encoded = bytearray(b"[null")  # nothing predicts the first token
    for token, _, score in scored:
        if score:
            place = {token: entry(token, score.logprob, score.rank)}
            for at, other in enumerate(score.top_tokens[:count]):
                place[other] = entry(other, score.top_logprobs[at], at + 1)
            encoded += b"," + msgspec.json.encode(place)
    encoded += b"]"
    return msgspec.Raw(encoded)


def _usage_of(usage: Usage) -> Json:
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
