"""The body of Anthropic's /v1/messages, and of /v1/messages/count_tokens."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from spectre.serving import limits
from spectre.serving.dialects.schemas.fields import (
    Body,
    Count,
    Name,
    Parts,
    Stops,
    by_type,
)
from spectre.serving.dialects.schemas.generation import Generation
from spectre.serving.dialects.schemas.message_blocks import Turn, add_system_message
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral


class ClientTool(Body):
    ignored = {"cache_control", "eager_input_streaming"}  # arguments always stream as written
    harmless = {"allowed_callers": ["direct"]}
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    strict: StrictBool = False
    defer_loading: StrictBool = False

    def to_neutral(self) -> neutral.Function:
        examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return neutral.Function(self.name, description, self.input_schema, self.strict)


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: StrictBool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: str = "summarized"
    budget_tokens: Count | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: neutral.Effort | None = None
    format: OutputFormat | None = None


class KeepThinking(Body):
    """Claude Code sends this edit, which removes nothing."""

    harmless = {"keep": {"type": "all"}}
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] = "all"


class ContextManagement(Body):
    edits: Annotated[
        list[Annotated[KeepThinking, by_type(KeepThinking)]], Field(fail_fast=True)
    ] = []


class MessagesRequest(Generation):
    ignored = {"cache_control", "diagnostics", "inference_geo", "speed"}
    harmless = {"mcp_servers": []}
    prewarms_with_no_tokens = True
    messages: Annotated[list[Turn], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    system: Parts = []
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: Annotated[
        list[Annotated[ClientTool, by_type(ClientTool, usual="custom")]],
        Field(max_length=limits.TOOLS, fail_fast=True),
    ] = []
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def to_neutral(self) -> neutral.Request:
        messages = self._messages()
        continues = bool(messages) and messages[-1].role == "assistant"
        if continues and messages[-1].calls:
            raise ApiError.about("messages", "a tool_use needs a tool_result in the next turn")
        if continues and not any(messages[-1].content):  # there is nothing to go on from
            messages.pop()
            continues = False
        chat = neutral.Chat(
            messages,
            self._tools(),
            self.chat_template_kwargs,
            continues=continues,
            thinks=self.thinking.type in ("enabled", "adaptive"),
            effort=self.output_config.effort,
            thinking_budget=self.thinking.budget_tokens,
            system_in_place=True,
        )
        form = None
        if wanted := self.output_config.format:
            form = neutral.Format(neutral.Schema(wanted.definition, True), "output_config.format")
        return self._request(chat, max_tokens=self.max_tokens, stop=self.stop_sequences, form=form)

    def _messages(self) -> list[neutral.Message]:
        messages: list[neutral.Message] = []
        add_system_message(messages, [part.text for part in self.system])
        users = [index for index, turn in enumerate(self.messages) if turn.role == "user"]
        last_user = max(users, default=0)
        for index, turn in enumerate(self.messages):
            if (place := turn.misplaced_block()) is not None:
                problem = f"the {turn.role} has no {turn.content[place].type} blocks"
                raise ApiError.about(f"messages.{index}.content.{place}", problem)
            if turn.clear_at == "never" or index >= last_user:
                turn.add_to(messages)
        return messages

    def _tools(self) -> neutral.Tools:
        is_shown = {tool.name: not tool.defer_loading for tool in self.tools}
        for turn in self.messages:
            is_shown.update(turn.tool_changes())
        functions = [tool.to_neutral() for tool in self.tools if is_shown[tool.name]]
        choice = self.tool_choice
        if choice.type == "tool":
            if choice.name is None:
                raise ApiError.about("tool_choice.name", "Field required")
            return neutral.Tools.choose(functions, "required", [choice.name], parallel=False)
        mode: neutral.ToolMode = "required" if choice.type == "any" else choice.type
        return neutral.Tools.choose(functions, mode, parallel=not choice.disable_parallel_tool_use)
