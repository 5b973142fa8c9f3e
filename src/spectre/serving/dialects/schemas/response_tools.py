"""The tools of /v1/responses. The model sees each as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, StrictBool

from spectre.serving import limits
from spectre.serving.dialects.schemas.fields import Body, Name, by_type
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.formats import TEXT_ARGUMENT


class _OwnTool(Body):
    """A tool that the client runs. With no tool search here, none is ever held back."""

    ignored = {"defer_loading", "output_schema"}
    harmless = {"allowed_callers": ["direct"], "async": False}
    name: Name
    description: str | None = None


class FunctionTool(_OwnTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: StrictBool = False

    def to_neutral(self) -> neutral.Function:
        return neutral.Function(self.name, self.description, self.parameters, self.strict)


class FreeInput(Body):
    type: Literal["text"]


class GrammarInput(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(_OwnTool):
    type: Literal["custom"]
    format: Annotated[FreeInput | GrammarInput | None, by_type(FreeInput | GrammarInput)] = None

    def to_neutral(self) -> neutral.Function:
        text, grammar = {"type": "string"}, None
        if isinstance(self.format, GrammarInput) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif isinstance(self.format, GrammarInput):
            grammar = self.format.definition
            text["description"] = f"Text with no escapes, which must match this grammar:\n{grammar}"
        parameters = {
            "type": "object",
            "properties": {TEXT_ARGUMENT: text},
            "required": [TEXT_ARGUMENT],
            "additionalProperties": False,
        }
        return neutral.Function(self.name, self.description, parameters, "pattern" in text, grammar)


OwnTool = Annotated[FunctionTool | CustomTool, by_type(FunctionTool | CustomTool)]


class Namespace(Body):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[list[OwnTool], Field(max_length=limits.TOOLS, fail_fast=True)]


AnyTool = FunctionTool | CustomTool | Namespace


def _few_members(given: Any) -> Any:
    """Counted before they are parsed, since hundreds of full namespaces would take seconds."""
    tools = given if isinstance(given, list) else []
    groups = [tool.get("tools") for tool in tools if isinstance(tool, dict)]
    if sum(len(group) for group in groups if isinstance(group, list)) > limits.TOOLS:
        raise ValueError(f"the namespaces have over {limits.TOOLS} tools")
    return given


ToolList = Annotated[
    list[Annotated[AnyTool, by_type(AnyTool)]],
    Field(max_length=limits.TOOLS, fail_fast=True),
    BeforeValidator(_few_members),
]


class Declared(NamedTuple):
    """A tool as the model sees it, and as a call to it is reported."""

    function: neutral.Function
    name: str
    namespace: str | None
    is_custom: bool


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def declared(tools: Sequence[AnyTool]) -> Iterator[Declared]:
    for tool in tools:
        if not isinstance(tool, Namespace):
            yield Declared(tool.to_neutral(), tool.name, None, isinstance(tool, CustomTool))
            continue
        for place, member in enumerate(tool.tools):
            # The namespace's own description is shown once, with its first tool.
            notes = [tool.description if place == 0 else "", member.description]
            function = member.to_neutral()._replace(
                name=full_name(tool.name, member.name),
                description="\n".join(filter(None, notes)) or None,
            )
            yield Declared(function, member.name, tool.name, isinstance(member, CustomTool))


class ChosenTool(Body):
    # Some clients name a tool by giving its whole definition again.
    ignored = {"description", "parameters", "strict", "format"}
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        list[Annotated[ChosenTool, by_type(ChosenTool)]],
        Field(max_length=limits.TOOLS, fail_fast=True),
    ]


ToolChoice = Annotated[
    neutral.ToolMode | ChosenTool | ChosenTools,
    by_type(ChosenTool | ChosenTools, words=["auto", "none", "required"]),
]
