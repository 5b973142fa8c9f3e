"""The response of Anthropic's /v1/messages."""

from typing import Any

import msgspec
from pydantic_core import from_json

from spectre.serving.dialects import thoughts
from spectre.serving.dialects.schemas import MessagesRequest
from spectre.serving.dialects.shapes.writer import BlockWriter, Json, new_id
from spectre.serving.errors import ApiError
from spectre.serving.generation.calls.parser import CallPart
from spectre.serving.generation.events import Event, Reasoning, Usage
from spectre.serving.generation.transcript import PreparedRequest, Transcript

# For each type of block: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    def __init__(
        self, body: MessagesRequest, prepared: PreparedRequest, model: str, request_id: str
    ) -> None:
        super().__init__(body.stream)
        self._max_tokens = prepared.request.max_tokens
        self._hides_thoughts = body.thinking.display == "omitted"
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant"}
        self._head["model"] = model
        self._blocks: list[Json] = []
        self._pieces: list[str] = []  # of the last block
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def end(self, usage: Usage) -> bytes:
        if not self._streams:
            return msgspec.json.encode(self._message(usage))
        self._send({"type": "message_delta", "delta": self._stop, "usage": _usage_of(usage)})
        self._send({"type": "message_stop"})
        return self._take_unsent()

    def fail(self, error: ApiError) -> bytes:
        self._send(error.anthropic_body())
        return self._take_unsent()

    def _message(self, usage: Usage) -> Json:
        return {**self._head, "content": self._blocks, **self._stop, "usage": _usage_of(usage)}

    def _start(self, usage: Usage) -> None:
        self._send({"type": "message_start", "message": self._message(usage)})

    def _open_block(self, event: Event) -> None:
        block: Json = {"type": "text", "text": ""}
        if isinstance(event, CallPart):
            block = {"type": "tool_use", "id": new_id("toolu"), "name": event.name, "input": {}}
        elif isinstance(event, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        self._blocks.append(block)
        self._pieces = []
        self._send_of_block("content_block_start", content_block=block)

    def _extend_block(self, text: str) -> None:
        self._pieces.append(text)
        kind, field = _DELTAS[self._blocks[-1]["type"]]
        # A hidden thought still sends its deltas, empty, so that no client takes it for a stall.
        shown = "" if self._hides_thoughts and kind == "thinking_delta" else text
        self._send_of_block("content_block_delta", delta={"type": kind, field: shown})

    def _close_block(self, *, is_whole: bool) -> None:
        block, text = self._blocks[-1], "".join(self._pieces)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            block["input"] = from_json(text or "{}", allow_partial=True)  # it may be cut short
        else:
            # Clients send the signature back, so that is where a hidden thought travels.
            shown, hidden = ("", text) if self._hides_thoughts else (text, "")
            block.update(thinking=shown, signature=thoughts.pack(hidden))
            signed = {"type": "signature_delta", "signature": block["signature"]}
            self._send_of_block("content_block_delta", delta=signed)
        self._send_of_block("content_block_stop")

    def _send_of_block(self, kind: str, **fields: Any) -> None:
        self._send({"type": kind, "index": len(self._blocks) - 1, **fields})

    def _finish(self, transcript: Transcript) -> None:
        if transcript.finish == "tool_calls":
            self._stop["stop_reason"] = "tool_use"
        elif transcript.finish == "length":
            # A request that sets no limit has the window as its limit.
            limit_was_reached = self._max_tokens in (None, 0, transcript.submit.max_tokens)
            reason = "max_tokens" if limit_was_reached else "model_context_window_exceeded"
            self._stop["stop_reason"] = reason
        elif transcript.stop_string:
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": transcript.stop_string}
        else:
            self._stop["stop_reason"] = "end_turn"


def _usage_of(usage: Usage) -> Json:
    """Anthropic's input_tokens leaves out those that were read from the cache."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
