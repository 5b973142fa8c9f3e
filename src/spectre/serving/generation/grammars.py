"""Writes the llguidance grammar for a response format or tool calls, and thought before them."""

import json
from collections.abc import Mapping
from typing import Any

from spectre.serving import limits
from spectre.serving.dialects.schemas import ChatRequest, Function, Generation, NamedTool
from spectre.serving.errors import ApiError
from spectre.serving.generation import reasoning
from spectre.serving.generation.calls import CallFormat
from spectre.serving.generation.reasoning import Thinking

_ANY = "/(?s:.*)/"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
# With free whitespace, a small model can spend its whole answer on blanks.
_TIGHT = {"whitespace_pattern": " ?"}


class Grammars:
    def __init__(self, added_tokens: Mapping[str, int], calls: CallFormat) -> None:
        self._added, self._calls = added_tokens, calls

    def write(self, body: Generation, thinking: Thinking) -> str | None:
        """None if the answer is free."""
        answer, rules = _response(body), []
        if isinstance(body, ChatRequest) and (functions := callable_functions(body)):
            forced = body.tool_choice != "auto"
            if forced or answer or any(function.strict for function in functions):
                rules = self._call_rules(functions, body.parallel_tool_calls)
                if forced or answer:
                    answer = "calls" if forced else f"calls | {answer}"
                else:
                    answer = self._text_or_calls(rules)
        if answer is None:
            return None
        for param in ("ignore_eos", "min_tokens"):
            if getattr(body, param):
                raise ApiError.about(param, "a schema or a tool decides where the answer ends")
        start = "answer"
        if thinking is not Thinking.OVER:
            rules += [self._up_to("thought", reasoning.CLOSE)]
            start = f"thought /\\n{{1,2}}/? {start}"
        if thinking is Thinking.POSSIBLE:
            start = f"answer | {self._tag(reasoning.OPEN)} {start}"
        return "\n".join([f"start: {start}", f"answer: {answer}", *rules])

    def _tag(self, text: str) -> str:
        """llguidance matches an added token only by its id, never as text."""
        return f"<[{self._added[text]}]>" if text in self._added else json.dumps(text)

    def _up_to(self, rule: str, tag: str) -> str:
        return f"{rule}{'' if tag in self._added else '[lazy]'}: {_ANY} {self._tag(tag)}"

    def _call_rules(self, functions: list[Function], parallel: bool) -> list[str]:
        form, rules = self._calls, []
        for index, function in enumerate(functions):
            head = f'{{"name": "{function.name}", "{form.arguments}": '
            schema = {"type": "object", **(function.parameters or _NO_ARGUMENTS)}
            arguments = _json(schema, lenient=not function.strict)
            rules.append(f'call{index}: {json.dumps(head, ensure_ascii=False)} {arguments} "}}"')
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
        if not form.opener:
            marker = f"{self._tag('<|python_tag|>')}? " * ("<|python_tag|>" in self._added)
            return [*rules, f"calls: {marker}call"]
        opener, closer = self._tag(form.opener), self._tag(form.closer)
        more = f' ("\\n" {opener} opened)*' * parallel
        rules += [f'opened: "\\n" call "\\n" {closer}', f"rest: opened{more}"]
        return [*rules, f"calls: {opener} rest"]

    def _text_or_calls(self, rules: list[str]) -> str:
        if not self._calls.opener:
            return r"calls | /[^{\s](?s:.*)/"
        rules.append(self._up_to("preamble", self._calls.opener))
        return f"{_ANY} | preamble rest"


def callable_functions(body: ChatRequest) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError.about("tools", "two have the same name")
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each.name == choice.function.name]
    if choice not in ("auto", "none") and not functions:
        raise ApiError.about("tool_choice", "tools has no such function")
    return [] if choice == "none" else functions


def _response(body: Generation) -> str | None:
    wanted, param = body.response_format, "response_format"
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise ApiError.about(f"{param}.json_schema", "Field required")
    rule = _json(wanted.json_schema.definition if wanted.json_schema else {"type": "object"})
    if len(rule) > limits.SCHEMA_BYTES:
        raise ApiError.about(param, f"the schema is over {limits.SCHEMA_BYTES} bytes")
    return rule


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    """A lenient schema may have keywords that llguidance cannot enforce."""
    return "%json " + json.dumps({"x-guidance": {**_TIGHT, "lenient": lenient}, **schema})
