"""The turns of a /v1/messages conversation, and the blocks of their content."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool

from spectre.serving.dialects import thoughts
from spectre.serving.dialects.schemas.fields import (
    Body,
    Parts,
    TextPart,
    by_type,
    text_or_parts,
    without_media,
)
from spectre.serving.generation import neutral

# Claude Code begins its system prompt with a line that differs from one request to the next.
# It is meant for Anthropic's accounts, and in a prompt it would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class _Block(Body):
    ignored = {"cache_control", "caller", "index", "toolset_name"}


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(_Block):
    ignored = {"data"}  # only Anthropic can read it
    type: Literal["redacted_thinking"]


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReference(_Block):
    """A client's search has found this tool, so the model is shown it from now on."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now use the tool {self.tool_name}."


class SearchResult(_Block):
    ignored = {"citations"}
    type: Literal["search_result"]
    title: str
    source: str
    content: Parts

    @property
    def text(self) -> str:
        return "\n".join([f"{self.title} ({self.source})", *(part.text for part in self.content)])


_ResultPart = TextPart | ToolReference | SearchResult
ResultPart = Annotated[_ResultPart, by_type(_ResultPart)]
ResultParts = Annotated[list[ResultPart], Field(fail_fast=True), text_or_parts(ResultPart)]


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ResultParts, BeforeValidator(without_media)] = []
    is_error: StrictBool = False
    status: Literal["completed", "failed"] = "completed"

    def to_neutral(self) -> neutral.Message:
        # A chat template has no flag for a failure, so it is said in words.
        failed = self.is_error or self.status == "failed"
        texts = ["The tool failed."] * failed + [part.text for part in self.content]
        return neutral.Message("tool", texts, call_id=self.tool_use_id)


class ChangedTool(Body):
    type: Literal["tool_reference"]
    name: str


class ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ChangedTool, by_type(ChangedTool)]


_UserBlock = TextPart | ToolResultBlock
_AssistantBlock = TextPart | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock
_SystemBlock = TextPart | ToolChange
_BLOCKS_OF_ROLE = {"user": _UserBlock, "assistant": _AssistantBlock, "system": _SystemBlock}
AnyBlock = _UserBlock | _AssistantBlock | _SystemBlock
Block = Annotated[AnyBlock, by_type(AnyBlock)]


class Turn(Body):
    # The rest of a reply, for a client that sends the whole of one back.
    ignored = {
        "container", "diagnostics", "id", "model", "stop_details", "stop_reason", "stop_sequence",
        "type", "usage",
    }  # fmt: skip
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), text_or_parts(Block)]
    clear_at: Literal["never", "next_user_message"] = "never"

    def misplaced_block(self) -> int | None:
        """The place of the first block that this role cannot have."""
        allowed = _BLOCKS_OF_ROLE[self.role]
        return next((at for at, b in enumerate(self.content) if not isinstance(b, allowed)), None)

    def tool_changes(self) -> Iterator[tuple[str, bool]]:
        """The name of each tool that this turn adds or removes, and whether it is then shown."""
        for block in self.content:
            if isinstance(block, ToolChange):
                yield block.tool.name, block.type == "tool_addition"
            elif isinstance(block, ToolResultBlock):
                found = [part for part in block.content if isinstance(part, ToolReference)]
                yield from ((part.tool_name, True) for part in found)

    def add_to(self, messages: list[neutral.Message]) -> None:
        """As at Anthropic, turns of one role in a row are one turn."""
        texts = [block.text for block in self.content if isinstance(block, TextPart)]
        if self.role == "system":
            add_system_message(messages, texts)
        elif self.role == "assistant":
            self._add_answer(neutral.assistant_message(messages), texts)
        else:
            messages += [b.to_neutral() for b in self.content if isinstance(b, ToolResultBlock)]
            if texts and messages and messages[-1].role == "user":
                messages[-1].content += texts
            elif texts:
                messages.append(neutral.Message("user", texts))

    def _add_answer(self, message: neutral.Message, texts: list[str]) -> None:
        message.content += texts
        for block in self.content:
            if isinstance(block, ToolUseBlock):
                arguments = json.dumps(block.input, ensure_ascii=False)
                message.calls.append(neutral.Call(block.id, block.name, arguments))
            elif isinstance(block, ThinkingBlock):
                message.reasoning.append(block.thinking or thoughts.unpack(block.signature))


def add_system_message(messages: list[neutral.Message], texts: list[str]) -> None:
    cleaned = (
        text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts
    )
    if kept := list(filter(None, cleaned)):
        messages.append(neutral.Message("system", kept))
