"""Writes the llguidance grammar for a response format or tool calls, and thought before them."""

import json
from collections.abc import Mapping
from typing import Any

from spectre.serving import limits
from spectre.serving.dialects.schemas import (
    ChatRequest,
    Function,
    Generation,
    NamedTool,
    ResponseFormat,
)
from spectre.serving.errors import ApiError
from spectre.serving.generation import reasoning
from spectre.serving.generation.calls import CallFormat
from spectre.serving.generation.reasoning import Thinking
from spectre.serving.generation.schema_checks import Schema, SchemaChecker, SchemaError
from spectre.serving.generation.templates import describe_tools

_ANY = "/(?s:.*)/"
_LLAMA_MARKER = "<|python_tag|>"  # Llama may write this before a call
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Grammars:
    def __init__(self, added_tokens: Mapping[str, int], calls: CallFormat) -> None:
        self._added, self._calls = added_tokens, calls
        self._checker = SchemaChecker()

    def close(self) -> None:
        self._checker.close()

    def needs_check(self, body: Generation) -> bool:
        """Whether `write` would have to compile schemas on trial, which can take seconds."""
        return not self._checker.knows(_schemas(body))

    def check(self, body: Generation) -> list[str]:
        """The rule for each constrained function's arguments, then that for the response."""
        try:
            return self._checker.rules(_schemas(body))
        except SchemaError as error:
            raise grammar_error(body, str(error)) from None

    def write(self, body: Generation, thinking: Thinking) -> str | None:
        """None if the answer is free."""
        if not (checked := self.check(body)):
            return None
        for param in ("ignore_eos", "min_tokens"):
            if getattr(body, param):
                raise ApiError.about(param, "a schema or a tool decides where the answer ends")
        functions, rules = _constrained_functions(body), []
        answers = checked[len(functions) :]
        if isinstance(body, ChatRequest) and functions:
            arguments = dict(zip((each.name for each in functions), checked, strict=False))
            rules = self._call_rules(arguments, body.parallel_tool_calls)
            if body.tool_choice != "auto":
                answers = ["calls"]
            else:
                answers = ["calls", *answers] if answers else self._text_or_calls()
        start = "answer"
        if thinking is not Thinking.OVER:
            rules.append(self._up_to("thought", reasoning.CLOSE))
            start = "thought /\\n{1,2}/? answer"
            # A thought may run straight into calls. An opener that is plain text can be part of a
            # thought, so there the model must still close it.
            if functions and self._calls.opener in self._added:
                start = f"({start} | preamble rest)"
        if thinking is Thinking.POSSIBLE:
            start = f"answer | {self._tag(reasoning.OPEN)} {start}"
        return "\n".join([f"start: {start}", f"answer: {' | '.join(answers)}", *rules])

    def _tag(self, text: str) -> str:
        """llguidance matches an added token only by its id, never as text."""
        return f"<[{self._added[text]}]>" if text in self._added else json.dumps(text)

    def _up_to(self, rule: str, tag: str) -> str:
        return f"{rule}{'' if tag in self._added else '[lazy]'}: {_ANY} {self._tag(tag)}"

    def _call_rules(self, arguments: Mapping[str, str], parallel: bool) -> list[str]:
        """`arguments` has the rule for each function, by its name."""
        form, rules = self._calls, []
        for index, (name, rule) in enumerate(arguments.items()):
            head = json.dumps(f'{{"name": "{name}", "{form.arguments}": ', ensure_ascii=False)
            rules.append(f'call{index}: {head} {rule} "}}"')
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(arguments))))
        if not form.opener:
            marker = f"{self._tag(_LLAMA_MARKER)}? " if _LLAMA_MARKER in self._added else ""
            return [*rules, f"calls: {marker}call"]
        opener, closer = self._tag(form.opener), self._tag(form.closer)
        more = f' ("\\n" {opener} opened)*' if parallel else ""
        rules += [f'opened: "\\n" call "\\n" {closer}', f"rest: opened{more}"]
        return [*rules, f"calls: {opener} rest", self._up_to("preamble", form.opener)]

    def _text_or_calls(self) -> list[str]:
        if not self._calls.opener:
            return ["calls", r"/[^{\s](?s:.*)/"]
        return [_ANY, "preamble rest"]


def callable_functions(body: Generation) -> list[Function]:
    if not isinstance(body, ChatRequest):
        return []
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError.about("tools", "two have the same name")
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each.name == choice.function.name]
    if choice not in ("auto", "none") and not functions:
        raise ApiError.about("tool_choice", "tools has no such function")
    return [] if choice == "none" else functions


def grammar_error(body: Generation, problem: str) -> ApiError:
    if not _has_format(body):
        return ApiError.about("tools", problem)
    if callable_functions(body):
        return ApiError(f"response_format or tools: {problem}", "response_format")
    return ApiError.about("response_format", problem)


def _has_format(body: Generation) -> bool:
    return body.response_format is not None and body.response_format.type != "text"


def _constrained_functions(body: Generation) -> list[Function]:
    """The functions whose calls the grammar describes: all that can be called, or none."""
    functions = callable_functions(body)
    forced = isinstance(body, ChatRequest) and body.tool_choice != "auto"
    constrained = forced or _has_format(body) or any(function.strict for function in functions)
    return functions if constrained else []


def _schemas(body: Generation) -> list[Schema]:
    schemas = [
        Schema({"type": "object", **(function.parameters or _NO_ARGUMENTS)}, function.strict)
        for function in _constrained_functions(body)
    ]
    if schemas and isinstance(body, ChatRequest):
        describe_tools(body.tools)  # refuses tools that are over the limit, before any compiling
    if body.response_format and _has_format(body):
        schemas.append(Schema(_response_schema(body.response_format), strict=True))
    return schemas


def _response_schema(wanted: ResponseFormat) -> dict[str, Any]:
    if wanted.json_schema is None:
        if wanted.type == "json_schema":
            raise ApiError.about("response_format.json_schema", "Field required")
        return {"type": "object"}
    if len(json.dumps(wanted.json_schema.definition)) > limits.SCHEMA_BYTES:
        raise ApiError.about("response_format", f"the schema is over {limits.SCHEMA_BYTES} bytes")
    return wanted.json_schema.definition
