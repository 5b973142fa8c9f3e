"""The body of /v1/responses, and of /v1/responses/input_tokens."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StrictBool

from spectre.serving import limits
from spectre.serving.dialects.schemas.fields import Body, Positive, Stops, by_type
from spectre.serving.dialects.schemas.generation import (
    ANY_OBJECT,
    VERBOSITY_NOTES,
    Generation,
    JsonSchema,
    Verbosity,
)
from spectre.serving.dialects.schemas.response_items import AdditionalTools, Items, Spoken
from spectre.serving.dialects.schemas.response_tools import (
    ChosenTool,
    ChosenTools,
    Declared,
    ToolChoice,
    ToolList,
    declared,
    full_name,
)
from spectre.serving.generation import neutral


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    verbosity: Verbosity = "medium"
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat | SchemaFormat)] = Field(
        default_factory=lambda: PlainFormat(type="text")
    )


class ReasoningOptions(Body):
    ignored = {"summary", "generate_summary"}  # the whole thought is returned
    harmless = {"mode": "standard"}
    effort: neutral.Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


def _can_include(what: str) -> str:
    """All else that can be included belongs to a hosted tool, so there is never any."""
    if what == "message.output_text.logprobs":
        raise ValueError("logprobs are not supported here. Use /v1/chat/completions")
    return what


class ResponsesRequest(Generation):
    # max_tool_calls limits only hosted tools.
    ignored = {"client_metadata", "max_tool_calls", "storage_routing", "stream_options"}
    harmless = {
        "background": False,
        "context_management": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }
    input: Items = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: StrictBool = True
    max_output_tokens: Positive | None = None
    stop: Stops = []
    tools: ToolList = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: StrictBool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[
        list[Annotated[str, AfterValidator(_can_include)]], Field(fail_fast=True)
    ] = []
    metadata: Annotated[dict[str, str], Field(max_length=limits.METADATA, fail_fast=True)] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def to_neutral(self) -> neutral.Request:
        """The store has already put earlier items into `input`, and resolved its references."""
        messages = [neutral.Message("system", [self.instructions])] if self.instructions else []
        for item in self.input:
            if isinstance(item, Spoken):
                item.add_to(messages)
        effort, context = self.reasoning.effort, self.reasoning.context
        if context == "current_turn":
            asked = [at for at, message in enumerate(messages) if message.role == "user"]
            for message in messages[: max(asked, default=0)]:
                message.reasoning = []
        preserved = {"preserve_thinking": True} if context == "all_turns" else {}
        chat = neutral.Chat(
            messages,
            self._tools(),
            preserved | self.chat_template_kwargs,
            thinks=effort != "none" if effort else None,
            effort=effort,
            notes=VERBOSITY_NOTES[self.text.verbosity],
            system_in_place=True,
            param="input",
        )
        most = self.max_output_tokens or self.max_tokens
        return self._request(chat, max_tokens=most, stop=self.stop, form=self._format())

    def declared_tools(self) -> list[Declared]:
        """A tool that an item adds takes the place of an earlier one with its name."""
        items = [item for item in self.input if isinstance(item, AdditionalTools)]
        added = {tool.function.name: tool for item in items for tool in declared(item.tools)}
        kept = [tool for tool in declared(self.tools) if tool.function.name not in added]
        return [*kept, *added.values()]

    def _tools(self) -> neutral.Tools:
        functions = [tool.function for tool in self.declared_tools()]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, ChosenTool):
            names = [full_name(choice.namespace, choice.name)]
            return neutral.Tools.choose(functions, "required", names, parallel=False)
        if isinstance(choice, ChosenTools):
            names = [full_name(tool.namespace, tool.name) for tool in choice.tools]
            return neutral.Tools.choose(functions, choice.mode, names, parallel=parallel)
        return neutral.Tools.choose(functions, choice, parallel=parallel)

    def _format(self) -> neutral.Format | None:
        if isinstance(wanted := self.text.format, SchemaFormat):
            return wanted.to_neutral("text.format")
        return neutral.Format(ANY_OBJECT, "text.format") if wanted.type == "json_object" else None
