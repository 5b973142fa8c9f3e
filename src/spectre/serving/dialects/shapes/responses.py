"""The response of /v1/responses."""

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec

from spectre.serving.dialects import thoughts
from spectre.serving.dialects.schemas import ResponsesRequest
from spectre.serving.dialects.shapes.custom_input import CustomInput
from spectre.serving.dialects.shapes.writer import BlockWriter, Json, new_id
from spectre.serving.dialects.store import ResponseStore, Stored, item_id
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.parser import CallPart
from spectre.serving.generation.events import Event, Reasoning, Text, Usage
from spectre.serving.generation.transcript import PreparedRequest, Transcript

# For each type of item: how its id begins, its events' name, and the field that holds its text.
_ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "reasoning", "store", "text", "tool_choice", "tools",
}  # fmt: skip
_REPEATED = ("instructions", "text", "tools")  # of those, the ones that the store keeps only once


class ResponsesWriter(BlockWriter):
    """`inputs` are the request's own items, which are stored with the response."""

    def __init__(
        self,
        body: ResponsesRequest,
        prepared: PreparedRequest,
        model: str,
        store: ResponseStore,
        inputs: Sequence[bytes],
    ) -> None:
        super().__init__(body.stream)
        self._store, self._inputs = store if body.store else None, inputs
        self._previous_id, self._cache_salt = body.previous_response_id, body.cache_salt
        self._prewarms = prepared.request.prewarm
        self._packs_thoughts = "reasoning.encrypted_content" in body.include
        self._tools = {tool.function.name: tool for tool in body.declared_tools()}
        # The id is the only proof of a right to the response, so a client cannot choose it.
        self._id = f"resp_{uuid.uuid4().hex}"
        self._items: list[Json] = []
        self._response = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            **_settings_of(body, prepared.request),
        }
        self._numbers = itertools.count()
        # These three are about the last item.
        self._place: Json = {}
        self._pieces: list[str] = []
        self._custom_input: CustomInput | None = None

    def end(self, usage: Usage) -> bytes:
        self._response["usage"] = _usage_of(usage)
        response = msgspec.json.encode(self._response)
        # Stored before it is sent, since the client's next request may come at once.
        if self._store:
            self._store.add(self._id, self._stored())
        self._announce(f"response.{self._response['status']}", response=msgspec.Raw(response))
        return self._take_unsent() if self._streams else response

    def fail(self, error: ApiError) -> bytes:
        """The openai package raises on the first of these events, and Codex reads the second."""
        details = error.openai_body()["error"]
        problem = {key: details[key] for key in ("code", "message", "param")}
        self._announce("error", **problem, error=details)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response.update(status="failed", error={"code": code, "message": details["message"]})
        self._announce("response.failed", response=self._response)
        return self._take_unsent()

    def _stored(self) -> Stored:
        encode, own = msgspec.json.encode, dict(self._response)
        repeated = [encode({name: own.pop(name)})[1:-1] for name in _REPEATED]
        outputs = [encode(item) for item in self._items]
        return Stored(
            self._previous_id, self._inputs, outputs, encode(own), repeated, self._cache_salt
        )

    def _announce(self, kind: str, **fields: Any) -> None:
        self._send({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _start(self, usage: Usage) -> None:
        self._announce("response.created", response=self._response)
        self._announce("response.in_progress", response=self._response)

    def _open_block(self, event: Event) -> None:
        item, index = self._item_for(event), len(self._items)
        item.update(id=item_id(_ITEMS[item["type"]][0], self._id, index), status="in_progress")
        self._items.append(item)
        self._announce("response.output_item.added", output_index=index, item=item)
        self._place, self._pieces = {"item_id": item["id"], "output_index": index}, []
        self._custom_input = CustomInput() if item["type"] == "custom_tool_call" else None
        if "content" in item:
            self._place["content_index"] = 0
            self._announce("response.content_part.added", **self._place, part=_part(item, ""))

    def _item_for(self, event: Event) -> Json:
        if isinstance(event, Reasoning):
            return {"type": "reasoning", "summary": [], "content": []}
        if not isinstance(event, CallPart):
            return {"type": "message", "role": "assistant", "content": []}
        tool = self._tools[event.name or ""]
        kind = "custom_tool_call" if tool.is_custom else "function_call"
        item = {"type": kind, "call_id": new_id("call"), "name": tool.name, _ITEMS[kind][2]: ""}
        return item | {"namespace": tool.namespace} if tool.namespace else item

    def _extend_block(self, text: str) -> None:
        self._add_text(self._custom_input.add(text) if self._custom_input else text)

    def _add_text(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._announce_text("delta", delta=text)

    def _announce_text(self, stage: str, **fields: Any) -> None:
        kind = self._items[-1]["type"]
        if kind == "message":
            fields["logprobs"] = []
        self._announce(f"{_ITEMS[kind][1]}.{stage}", **self._place, **fields)

    def _close_block(self, *, is_whole: bool) -> None:
        if self._custom_input:
            self._add_text(self._custom_input.flush())
        item, text = self._items[-1], "".join(self._pieces)
        field = _ITEMS[item["type"]][2]
        if item["type"] == "function_call":
            self._announce_text("done", arguments=text, name=item["name"])
        else:
            self._announce_text("done", **{field: text})
        if "content" in item:
            item["content"] = [_part(item, text)]
            self._announce("response.content_part.done", **self._place, part=item["content"][0])
        else:
            item[field] = text
        if item["type"] == "reasoning" and self._packs_thoughts:
            item["encrypted_content"] = thoughts.pack(text)
        item["status"] = "completed" if is_whole else "incomplete"
        self._announce("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, transcript: Transcript) -> None:
        if transcript.finish == "length" and not self._prewarms:
            details = {"reason": "max_output_tokens"}
            self._response.update(status="incomplete", incomplete_details=details)
            return
        # An agent that gets neither a message nor a call asks again, and would do so for ever.
        if all(item["type"] == "reasoning" for item in self._items) and not self._prewarms:
            self._open_block(Text([]))
            self._close_block(is_whole=True)
        self._response.update(status="completed", completed_at=int(time.time()))


def _part(item: Json, text: str) -> Json:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _settings_of(body: ResponsesRequest, request: neutral.Request) -> Json:
    """A response repeats these. Tools can be large, so each value is encoded only once."""
    given = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
    settings = dict.fromkeys(sorted(_ECHOED)) | given
    settings |= {"temperature": request.temperature, "top_p": request.top_p}
    settings |= {"background": False, "truncation": "disabled"}
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in settings.items()}


def _usage_of(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
