"""The items of a /v1/responses conversation. Each adds itself to the neutral messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from spectre.serving import limits
from spectre.serving.dialects import thoughts
from spectre.serving.dialects.schemas.fields import Body, by_type, text_or_parts, without_media
from spectre.serving.dialects.schemas.response_tools import ToolList, full_name
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.formats import TEXT_ARGUMENT


class ItemText(Body):
    ignored = {"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "id", "index"}
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Part = Annotated[ItemText | Refusal, by_type(ItemText | Refusal)]
Content = Annotated[list[Part], Field(fail_fast=True), text_or_parts(Part, "input_text")]


def _texts(content: Content) -> list[str]:
    return [part.text for part in content]


class _Item(Body):
    # What a response, or a client that read it, has put on an item that is sent back.
    ignored = {
        "async", "async_", "caller", "created_by", "id", "index", "parsed_arguments", "phase",
        "provider_data", "status",
    }  # fmt: skip


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, messages: list[neutral.Message]) -> None:
        if self.role == "assistant":
            neutral.assistant_message(messages).content += _texts(self.content)
        else:
            role: neutral.Role = "user" if self.role == "user" else "system"
            messages.append(neutral.Message(role, _texts(self.content)))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""

    def add_to(self, messages: list[neutral.Message]) -> None:
        packed = thoughts.unpack(self.encrypted_content)
        if texts := _texts(self.content) or ([packed] if packed else _texts(self.summary)):
            neutral.assistant_message(messages).reasoning += texts


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None

    def _add_call(self, messages: list[neutral.Message], arguments: str) -> None:
        call = neutral.Call(self.call_id, full_name(self.namespace, self.name), arguments)
        neutral.assistant_message(messages).calls.append(call)


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, messages: list[neutral.Message]) -> None:
        self._add_call(messages, self.arguments)


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, messages: list[neutral.Message]) -> None:
        self._add_call(messages, json.dumps({TEXT_ARGUMENT: self.input}, ensure_ascii=False))


class CallOutputItem(_Item):
    ignored = {"name", "namespace"}
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Annotated[Content, BeforeValidator(without_media)]

    def add_to(self, messages: list[neutral.Message]) -> None:
        messages.append(neutral.Message("tool", _texts(self.output), call_id=self.call_id))


class AdditionalTools(_Item):
    ignored = {"role"}
    type: Literal["additional_tools"]
    tools: ToolList


class ItemReference(Body):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"]
    id: str


Spoken = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
AnyItem = Spoken | AdditionalTools | ItemReference


def _typed_reference(given: Any) -> Any:
    """An item with no type is a message, unless it has nothing but an id."""
    is_reference = isinstance(given, dict) and given.keys() == {"id"}
    return given | {"type": "item_reference"} if is_reference else given


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[AnyItem, by_type(AnyItem, usual="message"), BeforeValidator(_typed_reference)]
Items = Annotated[
    list[Item],
    Field(max_length=limits.MESSAGES, fail_fast=True),
    BeforeValidator(_as_items, str | list[Item]),
]
