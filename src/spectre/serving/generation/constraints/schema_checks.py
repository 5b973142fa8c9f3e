"""Decides how much of each JSON schema can be enforced, before the engine sees it."""

import hashlib
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Any

from spectre.serving import limits
from spectre.serving.generation.constraints.argument_rules import object_rule, parameters_rule
from spectre.serving.generation.constraints.trials import CannotEnforceError, Trials
from spectre.serving.generation.neutral import Schema

REMEMBERED = 4096  # sets of schemas, each as a hash and a verdict
# With free whitespace, a small model can spend its whole answer on blanks.
_WHITESPACE = " ?"
# The parser tracks about as much for one object of a union as for this many optional properties.
_PROPERTIES_PER_BRANCH = 3
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_SUBSCHEMAS = (*_UNIONS, "items", "prefixItems", "additionalItems", "additionalProperties")


class _Enforced(Enum):
    ALL = auto()
    ALL_BUT_PATTERNS = auto()
    ONLY_TYPE = auto()


class SchemaChecker:
    """Safe to call from several threads, none of which waits for another's schemas."""

    def __init__(self, trials: Trials) -> None:
        self._try = trials.compile
        self._verdicts: dict[tuple[bytes, bytes], list[_Enforced] | str] = {}
        self._lock = threading.Lock()

    def knows(self, schemas: Sequence[Schema], tenant: bytes = b"") -> bool:
        """Whether `rules` would return without compiling."""
        return not schemas or (tenant, _digest(schemas)) in self._verdicts

    def rules(self, schemas: Sequence[Schema], tenant: bytes = b"") -> list[str]:
        """The llguidance rule for each schema."""
        if not schemas:
            return []
        # A verdict that was found at once would tell one tenant that another has these schemas.
        digest = tenant, _digest(schemas)
        if (verdict := self._verdicts.get(digest)) is None:
            verdict = self._judge(schemas)
            with self._lock:
                self._verdicts[digest] = verdict
                if len(self._verdicts) > REMEMBERED:
                    del self._verdicts[next(iter(self._verdicts))]
        if isinstance(verdict, str):
            raise CannotEnforceError(verdict)
        return list(map(_rule, schemas, verdict))

    def _judge(self, schemas: Sequence[Schema]) -> list[_Enforced] | str:
        """How much of each schema to enforce, or why a strict one cannot be."""
        for schema in schemas:
            if schema.strict and (problem := _problem_of_width(schema.definition)):
                return problem
        least = [_Enforced.ALL if schema.strict else _Enforced.ONLY_TYPE for schema in schemas]
        most = [_Enforced.ONLY_TYPE if _may_overflow(s) else _Enforced.ALL for s in schemas]
        least_problem, most_problem = self._try([_grammar(schemas, least), _grammar(schemas, most)])
        if least_problem or not most_problem:
            return least_problem or most
        each_best = self._best_alone(schemas, most)
        [problem] = self._try([_grammar(schemas, each_best)])
        return least if problem else each_best

    def _best_alone(self, schemas: Sequence[Schema], most: list[_Enforced]) -> list[_Enforced]:
        """Lowers each schema that is not strict until it compiles by itself."""
        best = list(most)
        for tried, lower in (
            (_Enforced.ALL, _Enforced.ALL_BUT_PATTERNS),
            (_Enforced.ALL_BUT_PATTERNS, _Enforced.ONLY_TYPE),
        ):
            places = [
                at for at, each in enumerate(schemas) if best[at] is tried and not each.strict
            ]
            problems = self._try([_grammar([schemas[at]], [tried]) for at in places])
            for at, problem in zip(places, problems, strict=True):
                best[at] = lower if problem else tried
        return best


def _digest(schemas: Sequence[Schema]) -> bytes:
    return hashlib.sha256(json.dumps(schemas).encode()).digest()


def _grammar(schemas: Sequence[Schema], enforced: Sequence[_Enforced]) -> str:
    """Each schema follows a number of its own, as each tool's arguments follow its name."""
    rules = map(_rule, schemas, enforced)
    start = " | ".join(f'"{at}:" {rule}' for at, rule in enumerate(rules))
    return f"start: {start}"


def _rule(schema: Schema, enforced: _Enforced) -> str:
    definition = schema.definition
    if enforced is _Enforced.ONLY_TYPE:
        kind = definition.get("type")
        definition = {"type": kind if kind in ("array", "string") else "object"}
    elif enforced is _Enforced.ALL_BUT_PATTERNS:
        definition = _without_patterns(definition)
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not schema.strict}

    def json_rule(part: dict[str, Any]) -> str:
        return "%json " + json.dumps({"x-guidance": options, **part})

    if schema.arguments is None:
        return json_rule(definition)
    return (parameters_rule if schema.arguments == "xml" else object_rule)(definition, json_rule)


def _without_patterns(definition: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = json.loads(json.dumps(definition))
    for part in _parts(copy):
        part.pop("pattern", None)
        if part.pop("patternProperties", None):
            part.pop("additionalProperties", None)  # it would now forbid the names that matched
    return copy


def _parts(definition: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A schema, and every schema within it."""
    pending = [definition]
    while pending:
        yield (part := pending.pop())
        pending += _children(part, _SUBSCHEMAS)
        for keyword in _NAMED_SUBSCHEMAS:
            if isinstance(named := part.get(keyword), dict):
                pending += _children(named, named)


def _children(parent: dict[str, Any], keys: Iterable[str]) -> list[dict[str, Any]]:
    values = [parent[key] for key in keys if key in parent]
    listed = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return [each for each in listed if isinstance(each, dict)]


def _optional_in_a_row(part: dict[str, Any]) -> int:
    """The parser must be ready for all of these at once, since any of them may come next."""
    properties, required = part.get("properties"), part.get("required")
    if not isinstance(properties, dict):
        return 0
    names = set(map(str, required)) if isinstance(required, list) else set()
    runs = groupby(properties, names.__contains__)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=0)


def _problem_of_width(definition: dict[str, Any]) -> str:
    if (most := max(map(_optional_in_a_row, _parts(definition)))) <= limits.OPTIONAL_PROPERTIES:
        return ""
    return (
        f"an object has {most} optional properties in a row, and the limit is "
        f"{limits.OPTIONAL_PROPERTIES}. Make some required, or nest them in smaller objects"
    )


def _may_overflow(schema: Schema) -> bool:
    """Whether a schema that is not strict could compile, and then be too wide for the parser."""

    def width(part: dict[str, Any]) -> int:
        branches = _children(part, _UNIONS)
        objects = sum("properties" in branch or "$ref" in branch for branch in branches)
        optional = sum(map(_optional_in_a_row, [part, *branches]))
        return optional + objects * _PROPERTIES_PER_BRANCH

    if schema.strict:
        return False
    return max(map(width, _parts(schema.definition))) > limits.OPTIONAL_PROPERTIES
