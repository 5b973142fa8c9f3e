"""Writes the llguidance grammar for a format or tool calls, and thought before them."""

import json
from collections.abc import Mapping, Sequence

from spectre.serving import limits
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.formats import QWEN_XML, CallFormat
from spectre.serving.generation.constraints.pattern_checks import PatternChecker
from spectre.serving.generation.constraints.schema_checks import SchemaChecker
from spectre.serving.generation.constraints.trials import CannotEnforceError, Trials
from spectre.serving.generation.constraints.xml_rules import TEXT_RULE
from spectre.serving.generation.neutral import Pattern, Schema
from spectre.serving.generation.reasoning import Thinking, ThoughtTags
from spectre.serving.generation.templates import describe_tools

_ANY = "/(?s:.*)/"
_LLAMA_MARKER = "<|python_tag|>"  # Llama may write this before a call
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Grammars:
    def __init__(
        self, added_tokens: Mapping[str, int], calls: CallFormat, thought_tags: ThoughtTags
    ) -> None:
        self._added, self._calls, self._thought_tags = added_tokens, calls, thought_tags
        self._trials = Trials()
        self._schemas, self._patterns = SchemaChecker(self._trials), PatternChecker(self._trials)

    def close(self) -> None:
        self._trials.close()

    def needs_check(self, request: neutral.Request) -> bool:
        """Whether `write` would have to compile on trial, which can take seconds."""
        if not self._schemas.knows(_schemas(request, self._calls), request.tenant):
            return True
        return not all(self._patterns.knows(each, request.tenant) for each in _patterns(request))

    def check(self, request: neutral.Request) -> list[str]:
        """The rule for each constrained function's arguments, then that for the format."""
        try:
            rules = self._schemas.rules(_schemas(request, self._calls), request.tenant)
            return rules + [
                self._patterns.rule(each, request.tenant) for each in _patterns(request)
            ]
        except CannotEnforceError as error:
            raise grammar_error(request, str(error)) from None

    def write(self, request: neutral.Request, thinking: Thinking) -> str | None:
        """None if the answer is free."""
        if not (checked := self.check(request)):
            return None
        for param in ("ignore_eos", "min_tokens"):
            if getattr(request, param):
                raise ApiError.about(param, "a schema or a tool decides where the answer ends")
        functions, rules = _constrained_functions(request), []
        answers = checked[len(functions) :]
        if functions:
            arguments = dict(zip((each.name for each in functions), checked, strict=False))
            rules = self._call_rules(arguments, request.tools.parallel)
            if request.tools.required:
                answers = ["calls"]
            else:
                answers = ["calls", *answers] if answers else self._text_or_calls()
        start, prompt, tags = "answer", request.prompt, self._thought_tags
        forbids_thought = isinstance(prompt, neutral.Chat) and prompt.forbids_thought
        if forbids_thought and thinking is Thinking.POSSIBLE:
            thinking = Thinking.OVER
        if thinking is not Thinking.OVER:
            rules.append(self._up_to("thought", tags.closer))
            start = "thought /\\n{1,2}/? answer"
            # A thought may run straight into calls. An opener that is plain text can be part of a
            # thought, so there the model must still close it.
            if functions and self._calls.opener in self._added:
                start = f"({start} | preamble rest)"
        if thinking is Thinking.POSSIBLE:
            start = f"answer | {self._tag(tags.opener)} {json.dumps(tags.label)} {start}"
        return "\n".join([f"start: {start}", f"answer: {' | '.join(answers)}", *rules])

    def _tag(self, text: str) -> str:
        """llguidance matches an added token only by its id, never as text."""
        return f"<[{self._added[text]}]>" if text in self._added else json.dumps(text)

    def _up_to(self, rule: str, tag: str) -> str:
        return f"{rule}{'' if tag in self._added else '[lazy]'}: {_ANY} {self._tag(tag)}"

    def _call_rules(self, arguments: Mapping[str, str], parallel: bool) -> list[str]:
        """`arguments` has the rule for each function, by its name."""
        form, rules = self._calls, [TEXT_RULE]
        for index, (name, rule) in enumerate(arguments.items()):
            head = json.dumps(form.head(name), ensure_ascii=False)
            rules.append(f"call{index}: {head} {rule} {json.dumps(form.tail)}")
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(arguments))))
        if not form.opener:
            marker = f"{self._tag(_LLAMA_MARKER)}? " if _LLAMA_MARKER in self._added else ""
            return [*rules, f"calls: {marker}call"]
        opener, closer, gap = self._tag(form.opener), self._tag(form.closer), json.dumps(form.gap)
        more = f" ({gap} {opener} opened)*" if parallel else ""
        rules += [f"opened: {gap} call {gap} {closer}", f"rest: opened{more}"]
        return [*rules, f"calls: {opener} rest", self._up_to("preamble", form.opener)]

    def _text_or_calls(self) -> list[str]:
        if not self._calls.opener:
            return ["calls", r"/[^{\s](?s:.*)/"]
        return [_ANY, "preamble rest"]


def grammar_error(request: neutral.Request, problem: str) -> ApiError:
    if request.format is None:
        return ApiError.about("tools", problem)
    if request.tools.allowed:
        return ApiError(f"{request.format.param} or tools: {problem}", request.format.param)
    return ApiError.about(request.format.param, problem)


def _constrained_functions(request: neutral.Request) -> Sequence[neutral.Function]:
    """The functions whose calls the grammar describes: all that can be called, or none."""
    tools = request.tools
    narrowed = tools.required or len(tools.allowed) < len(tools.shown)
    constrained = narrowed or request.format or any(each.strict for each in tools.allowed)
    return tools.allowed if constrained else ()


def _schemas(request: neutral.Request, calls: CallFormat) -> list[Schema]:
    as_xml = calls is QWEN_XML
    schemas = [
        Schema({"type": "object", **(each.parameters or _NO_ARGUMENTS)}, each.strict, as_xml)
        for each in _constrained_functions(request)
    ]
    if schemas:
        describe_tools(request.tools.shown)  # refuses tools over the limit, before any compiling
    if request.format and isinstance(schema := request.format.rule, Schema):
        _check_size(len(json.dumps(schema.definition)), "schema", request.format.param)
        schemas.append(schema)
    return schemas


def _patterns(request: neutral.Request) -> list[Pattern]:
    if request.format and isinstance(pattern := request.format.rule, Pattern):
        size = sum(len(text.encode()) for text in pattern.texts)
        _check_size(size, pattern.syntax, request.format.param)
        return [pattern]
    return []


def _check_size(size: int, what: str, param: str) -> None:
    if size > limits.SCHEMA_BYTES:
        raise ApiError.about(param, f"the {what} is over {limits.SCHEMA_BYTES} bytes")
