"""The body of /v1/chat/completions, and those of /tokenize and /detokenize."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, model_validator

from spectre.serving import limits
from spectre.serving.dialects.schemas.completions import ChoicesRequest
from spectre.serving.dialects.schemas.fields import (
    Body,
    Count,
    Name,
    Parts,
    Positive,
    TopCount,
    by_type,
    without_media,
)
from spectre.serving.dialects.schemas.generation import VERBOSITY_NOTES, ModelRequest, Verbosity
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral


class FunctionCall(Body):
    ignored = {"parsed_arguments"}
    name: str
    arguments: str = ""


class ToolCall(Body):
    ignored = {"index", "provider_specific_fields"}
    type: Literal["function"] = "function"
    id: str | None = None
    function: FunctionCall


class Message(Body):
    # What the openai package, LangChain and LiteLLM leave on a message that is sent back.
    ignored = {
        "annotations", "cache_control", "id", "parsed", "provider_specific_fields",
        "reasoning_items", "status", "thinking_blocks", "type",
    }  # fmt: skip
    harmless = {"images": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _result_as_text(cls, given: Any) -> Any:
        is_result = isinstance(given, dict) and given.get("role") == "tool"
        return given | {"content": without_media(given.get("content"))} if is_result else given

    def to_neutral(self, index: int) -> neutral.Message:
        thought = self.reasoning or self.reasoning_content
        if self.role != "assistant" and (self.tool_calls or thought):
            param = "tool_calls" if self.tool_calls else "reasoning"
            raise ApiError.about(f"messages.{index}.{param}", "only the assistant has this")
        # Clients send an empty answer back with no content.
        if self.content is None and self.role != "assistant":
            raise ApiError.about(f"messages.{index}.content", "Field required")
        texts = [part.text for part in self.content or ()]
        return neutral.Message(
            "system" if self.role == "developer" else self.role,
            [*texts, self.refusal] if self.refusal else texts,
            [thought] if thought else [],
            [neutral.Call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool = False

    def to_neutral(self) -> neutral.Function:
        return neutral.Function(self.name, self.description, self.parameters, self.strict)


class Tool(Body):
    ignored = {"cache_control"}
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    # Some clients name a tool by giving its whole definition again.
    ignored = {"description", "parameters", "strict"}
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(max_length=limits.TOOLS, fail_fast=True)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    neutral.ToolMode | NamedTool | AllowedToolsChoice,
    by_type(NamedTool | AllowedToolsChoice, words=["auto", "none", "required"]),
]
Messages = Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]


class Conversation(Body):
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: StrictBool = True
    continue_final_message: StrictBool = False
    reasoning_effort: neutral.Effort | None = None
    thinking_token_budget: Count | None = None
    verbosity: Verbosity = "medium"

    def _functions(self) -> list[neutral.Function]:
        return [tool.function.to_neutral() for tool in self.tools]

    def _chat(self, messages: list[Message], tools: neutral.Tools) -> neutral.Chat:
        asks_for_new_turn = "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_new_turn and self.add_generation_prompt:
            raise ApiError.about("continue_final_message", "add_generation_prompt must be false")
        return neutral.Chat(
            [message.to_neutral(index) for index, message in enumerate(messages)],
            tools,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            continues=self.continue_final_message,
            thinks=self.reasoning_effort != "none" if self.reasoning_effort else None,
            effort=self.reasoning_effort,
            thinking_budget=self.thinking_token_budget,
            notes=VERBOSITY_NOTES[self.verbosity],
        )


class ChatRequest(ChoicesRequest, Conversation):
    harmless = {"add_special_tokens": False}
    messages: Messages
    max_completion_tokens: Positive | None = None
    logprobs: StrictBool = False
    top_logprobs: TopCount = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: StrictBool = True

    def to_neutral(self) -> neutral.Request:
        if self.top_logprobs and not self.logprobs:
            raise ApiError.about("top_logprobs", "it needs logprobs to be true")
        return self._choices_request(
            self._chat(self.messages, self._tools()),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _tools(self) -> neutral.Tools:
        functions, choice, parallel = self._functions(), self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            names = [choice.function.name]
            return neutral.Tools.choose(functions, "required", names, parallel=False)
        if isinstance(choice, AllowedToolsChoice):
            allowed = choice.allowed_tools
            names = [tool.function.name for tool in allowed.tools]
            return neutral.Tools.choose(functions, allowed.mode, names, parallel=parallel)
        return neutral.Tools.choose(functions, choice, parallel=parallel)


class TokenizeRequest(ModelRequest, Conversation):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: StrictBool | None = None
    return_token_strs: StrictBool = False

    def to_prompt(self) -> tuple[neutral.Chat | str, bool]:
        """What to tokenise, and whether to add special tokens. A chat template writes its own."""
        if self.messages is not None and self.prompt is None:
            chat = self._chat(self.messages, neutral.Tools(shown=self._functions()))
            return chat, bool(self.add_special_tokens)
        if self.prompt is None or self.messages is not None:
            raise ApiError.about("prompt", "give either this or messages")
        for name in ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort"):
            if getattr(self, name):
                raise ApiError.about(name, "this goes with messages")
        return self.prompt, self.add_special_tokens is not False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[list[Count], Field(fail_fast=True)]
