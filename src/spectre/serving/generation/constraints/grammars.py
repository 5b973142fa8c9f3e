"""Writes the llguidance grammar for a format or tool calls, and thought before them."""

import json
import re
from collections.abc import Mapping, Sequence

from spectre.serving import limits
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.formats import CALL_TAGS, MISTRAL_LIST, QWEN_XML, CallFormat
from spectre.serving.generation.calls.json_arguments import quoted
from spectre.serving.generation.constraints.pattern_checks import PatternChecker
from spectre.serving.generation.constraints.schema_checks import SchemaChecker
from spectre.serving.generation.constraints.trials import CannotEnforceError, Trials
from spectre.serving.generation.neutral import Pattern, Schema
from spectre.serving.generation.reasoning import Thinking, ThoughtTags
from spectre.serving.generation.templates import describe_tools

_ANY = "/(?s:.*)/"
_LLAMA_MARKER = "<|python_tag|>"  # Llama may write this before a call
# A line break is a lexeme of its own, so that it can also begin the next line of a tool's text.
_LEXEMES = re.compile(f"({'|'.join(map(re.escape, CALL_TAGS))}|^\n)")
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
        """The rule for each of `_schemas`, and then for each of `_patterns`."""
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
        texts = [each.name for each in functions if each.grammar is not None]
        others = [each.name for each in functions if each.grammar is None]
        first_text = len(checked) - len(texts)
        answers = checked[len(others) : first_text]
        if functions:
            arguments = dict(zip(others, checked, strict=False))
            grammars = dict(zip(texts, checked[first_text:], strict=True))
            rules = self._call_rules(arguments, grammars, request.tools.parallel)
            if request.tools.required:
                answers = ["calls"]
            else:
                answers = ["calls", *answers] if answers else self._text_or_calls()
        start, prompt, tags = "answer", request.prompt, self._thought_tags
        forbids_thought = isinstance(prompt, neutral.Chat) and prompt.forbids_thought
        if forbids_thought and thinking is Thinking.POSSIBLE:
            thinking = Thinking.OVER
        if thinking is not Thinking.OVER:
            rules.append(self._thought_rule())
            start = "thought /\\n{1,2}/? answer"
            # A thought may run straight into calls. An opener that is plain text can be part of a
            # thought, so there the model must still close it.
            if functions and self._calls.opener in self._added:
                start = f"({start} | preamble rest)"
        if thinking is Thinking.POSSIBLE:
            start = f"answer | {self._literal(tags.opener)} {json.dumps(tags.label)} {start}"
        return "\n".join([f"start: {start}", f"answer: {' | '.join(answers)}", *rules])

    def _literal(self, text: str) -> str:
        """llguidance matches an added token only by its id, never as text."""
        pieces = filter(None, _LEXEMES.split(text))
        rules = (
            f"<[{self._added[each]}]>" if each in self._added and len(each) > 1 else quoted(each)
            for each in pieces
        )
        return " ".join(rules) or '""'

    def _up_to(self, rule: str, tag: str) -> str:
        if tag in self._added:
            return f"{rule}: {_ANY} {self._literal(tag)}"
        return f"{rule}[lazy]: {_ANY} {quoted(tag)}"

    def _thought_rule(self) -> str:
        """A thought may speak of a call's tags. A call has a line break after its opener."""
        form, closer = self._calls, self._thought_tags.closer
        if not form.gap or not self._added.keys() >= {form.opener, form.closer, closer}:
            return self._up_to("thought", closer)
        opens, closes = self._literal(form.opener), self._literal(form.closer)
        first = f"{opens} /[^\\n](?s:.*)/? | {closes} {_ANY}"
        mentions = f"({first}) (({opens} | {closes}) {_ANY})*"
        return f"thought: {_ANY} ({mentions})? {self._literal(closer)}"

    def _call_rules(
        self, arguments: Mapping[str, str], grammars: Mapping[str, str], parallel: bool
    ) -> list[str]:
        """By each function's name, the rule for its arguments or else for its one text."""
        form, literal = self._calls, self._literal
        # `named` is the rest of a call from its name on, and `closed` what follows that call.
        tail, ending = literal(form.tail), literal(form.text_ending)
        calls = [
            f"{quoted(name)} {literal(form.after_name)} {rule} {tail} closed"
            for name, rule in arguments.items()
        ]
        # A tool's grammar may allow any text, so only the end of the answer is sure to end it.
        calls += [
            f"{quoted(name)} {literal(form.after_name + form.before_text)} {rule} ({ending})?"
            for name, rule in grammars.items()
        ]
        rules = [f"call{index}: {call}" for index, call in enumerate(calls)]
        rules.append("named: " + " | ".join(f"call{index}" for index in range(len(calls))))
        rules.append(f"call: {literal(form.before_name)} named")
        if not form.opener:
            marker = f"{literal(_LLAMA_MARKER)}? " if _LLAMA_MARKER in self._added else ""
            return [*rules, f"calls: {marker}call", 'closed: ""']
        opener, closer, gap = literal(form.opener), literal(form.closer), quoted(form.gap)
        if form is MISTRAL_LIST:
            rest, closed = '" "? "[" call', closer + ' | ", " call' * parallel
        else:
            rest, closed = f"{gap} call", f"{gap} {closer}" + f" ({gap} calls)?" * parallel
        rules += [f"calls: {opener} rest", f"rest: {rest}", f"closed: {closed}"]
        rules.append(f"unopened[lazy]: /(?s:.*\\n)?\\s*/ {quoted(QWEN_XML.before_name)}")
        return [*rules, self._up_to("preamble", form.opener)]

    def _text_or_calls(self) -> list[str]:
        if not self._calls.opener:
            return ["calls", r"/[^{\s](?s:.*)/"]
        # The parser takes an XML call that has no opener, so that must keep to its schema too.
        return [_ANY, "preamble rest", *["unopened named"] * (self._calls is QWEN_XML)]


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
    strict = any(each.strict or each.grammar is not None for each in tools.allowed)
    return tools.allowed if narrowed or request.format or strict else ()


def _schemas(request: neutral.Request, calls: CallFormat) -> list[Schema]:
    """Those of the functions that have no grammar, and then the format's."""
    syntax: neutral.ArgumentSyntax = "xml" if calls is QWEN_XML else "json"
    functions = _constrained_functions(request)
    schemas = [
        Schema({"type": "object", **(each.parameters or _NO_ARGUMENTS)}, each.strict, syntax)
        for each in functions
        if each.grammar is None
    ]
    if functions:
        describe_tools(request.tools.shown)  # refuses tools over the limit, before any compiling
    if request.format and isinstance(schema := request.format.rule, Schema):
        _check_size(len(json.dumps(schema.definition)), "schema", request.format.param)
        schemas.append(schema)
    return schemas


def _patterns(request: neutral.Request) -> list[Pattern]:
    """The format's, and then the functions' grammars."""
    grammars = [each.grammar for each in request.tools.allowed if each.grammar is not None]
    if len(grammars) > limits.TOOL_GRAMMARS:
        raise ApiError.about("tools", f"over {limits.TOOL_GRAMMARS} of them have a grammar")
    _check_size(sum(len(text.encode()) for text in grammars), "text of the grammars", "tools")
    patterns = [Pattern("grammar", [text]) for text in grammars]
    if request.format and isinstance(pattern := request.format.rule, Pattern):
        size = sum(len(text.encode()) for text in pattern.texts)
        _check_size(size, pattern.syntax, request.format.param)
        patterns.insert(0, pattern)
    return patterns


def _check_size(size: int, what: str, param: str) -> None:
    if size > limits.SCHEMA_BYTES:
        raise ApiError.about(param, f"the {what} is over {limits.SCHEMA_BYTES} bytes")
