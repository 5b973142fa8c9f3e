"""Rewrites a tool's schema for a template that reads only its simplest keywords, as Gemma 4's does.

Only the prompt gets the result. Calls are still read by, and held to, the client's own schema.
"""

import json
from typing import Any

from spectre.serving.generation.allowance import check_allowance
from spectre.serving.generation.calls.values import listed, referred_to, types_of

Json = dict[str, Any]
_UNIONS = ("anyOf", "oneOf")
# These are resolved here, or tell a model nothing.
_DROPPED = {"$ref", "allOf", "$defs", "definitions", "$schema", "title"}
# References can multiply a schema without bound. So those that are followed may add only this
# many times its own size, and none is followed from deeper than this.
_GROWTH, _DEEPEST = 8, 32


def plain_function(function: Json) -> Json:
    if not (schema := function.get("parameters")):
        return function
    plain = _plain(_Inliner(schema).inline(schema, (), 0) | {"type": "object"})
    # The template shows no description of the parameters as a whole.
    notes = filter(None, [function.get("description"), plain.pop("description", None)])
    return function | {"description": "\n".join(map(str, notes)), "parameters": plain}


def _plain(part: Json) -> Json:
    """Each keyword that the template would drop is added to the description."""
    check_allowance()
    others, plain = dict(part), dict[str, Any]()
    types = types_of(part, {}) - {"null"}
    if "const" in others:
        others["enum"] = [others.pop("const")]
    if isinstance(others.get("type"), str):
        plain["type"] = others.pop("type")
    elif len(types) == 1 or "properties" in part:
        plain["type"] = min(types) if len(types) == 1 else "object"
    if plain.get("type") == "string" and isinstance(others.get("enum"), list):
        plain["enum"] = others.pop("enum")
    if others.pop("nullable", False):
        plain["nullable"] = True
    if isinstance(others.get("properties"), dict):
        plain["properties"] = {key: _plain(each) for key, each in others.pop("properties").items()}
        plain["required"] = list(map(str, listed(others.pop("required", None))))
    if isinstance(others.get("items"), dict):
        plain["items"] = _plain(others.pop("items"))
    if others.get("additionalProperties") is False:
        del others["additionalProperties"]
    notes = [others.pop("description", None), others and json.dumps(others, ensure_ascii=False)]
    description = " ".join(map(str, filter(None, notes)))
    return plain | {"description": description} if description else plain


class _Inliner:
    """Puts in place of each part one schema, made of all that it refers to or is composed of."""

    def __init__(self, schema: Json) -> None:
        self._schema, self._room = schema, _GROWTH * len(json.dumps(schema))

    def inline(self, part: object, within: tuple[str, ...], depth: int) -> Json:
        """`within` has the references that led here, so that a loop is followed only once."""
        check_allowance()
        if not isinstance(part, dict):
            return {}

        def inner(each: object) -> Json:
            return self.inline(each, within, depth + 1)

        own = {key: value for key, value in part.items() if key not in _DROPPED}
        bases = list(map(inner, listed(part.get("allOf"))))
        if "$ref" in part:
            bases.append(self._follow(str(part["$ref"]), within, depth))
        for union in filter(part.__contains__, _UNIONS):
            own[union] = list(map(inner, listed(part[union])))
            # Most unions are of one value and null.
            if len(others := [each for each in own[union] if each != {"type": "null"}]) == 1:
                bases += others
                own["nullable"] = len(own.pop(union)) > 1
        if isinstance(properties := part.get("properties"), dict):
            own["properties"] = {name: inner(each) for name, each in properties.items()}
        for keyword in ("items", "additionalProperties"):
            if isinstance(part.get(keyword), dict):
                own[keyword] = inner(part[keyword])
        return _merged([*bases, own])

    def _follow(self, reference: str, within: tuple[str, ...], depth: int) -> Json:
        if reference in within or depth >= _DEEPEST or self._room <= 0:
            return {"type": "object"}
        target = referred_to(reference, self._schema)
        self._room -= len(json.dumps(target))
        return self.inline(target, (*within, reference), depth + 1)


def _merged(parts: list[Json]) -> Json:
    merged = {key: value for part in parts for key, value in part.items()}
    if named := [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]:
        merged["properties"] = {name: value for each in named for name, value in each.items()}
    if required := [name for part in parts for name in listed(part.get("required"))]:
        merged["required"] = required
    return merged
