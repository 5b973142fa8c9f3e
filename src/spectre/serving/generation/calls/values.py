"""Says which types a schema allows for a value, however the schema is composed."""

from collections.abc import Sequence
from typing import Any

Path = Sequence[str | int]  # the keys and indices that lead to a value within the arguments
_TYPE_NAMES = {
    str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object",
}  # fmt: skip
ALL_TYPES = frozenset([*_TYPE_NAMES.values(), "null"])
# References can form a loop. After this many parts of a schema, the rest are not looked at.
_MOST_PARTS = 128


def type_of(value: object) -> str:
    """As JSON schemas name it, but an integer is a number."""
    return _TYPE_NAMES.get(type(value), "null")


def types_of(part: object, schema: dict[str, Any], path: Path = ()) -> frozenset[str]:
    """The types of the value at `path` within `part`, which is itself within `schema`."""
    allowance = iter(range(_MOST_PARTS))

    def stated(part: object, depth: int) -> set[str]:
        """Empty if this part says nothing of the value."""
        if not isinstance(part, dict) or next(allowance, None) is None:
            return set()
        if depth == len(path):
            demands = [_own_types(part)]
        else:
            demands = [either(_children(part, path[depth]), depth + 1)]
        if "$ref" in part:
            demands.append(stated(referred_to(part["$ref"], schema), depth))
        demands += [stated(each, depth) for each in listed(part.get("allOf"))]
        demands += [either(listed(part.get(union)), depth) for union in ("anyOf", "oneOf")]
        # A condition adds to the properties that are stated, and seldom overrules them.
        conditional = either([part.get("then"), part.get("else")], depth)
        demands = list(filter(None, demands)) or [conditional]
        types = set.intersection(*demands)
        return types | {"null"} if types and depth == len(path) and part.get("nullable") else types

    def either(parts: list[Any], depth: int) -> set[str]:
        each = [stated(part, depth) for part in parts if part is not None]
        # A branch that lacks the property is passed over. One that has it with no type allows all.
        return set() if depth == len(path) and not all(each) else set().union(*each)

    return frozenset(stated(part, 0)) or ALL_TYPES


def _own_types(part: dict[str, Any]) -> set[str]:
    if isinstance(values := [part["const"]] if "const" in part else part.get("enum"), list):
        return set(map(type_of, values))
    names = [part["type"]] if isinstance(part.get("type"), str) else listed(part.get("type"))
    return {str(name).lower().replace("integer", "number") for name in names} & ALL_TYPES


def _children(part: dict[str, Any], step: str | int) -> list[Any]:
    """The schemas of which one describes an item or a property."""
    if isinstance(step, int):
        leading = part.get("prefixItems", part.get("items"))
        return listed(leading)[step : step + 1] or [part.get("items")]
    if isinstance(named := part.get("properties"), dict) and step in named:
        return [named[step]]
    # A client's pattern could take any time to match, so each is taken to apply.
    patterned = part.get("patternProperties")
    others = [*patterned.values()] if isinstance(patterned, dict) else []
    return [*others[:_MOST_PARTS], part.get("additionalProperties") or None]


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def referred_to(reference: object, schema: dict[str, Any]) -> object:
    """None unless it is a JSON pointer within `schema`, such as #/$defs/City."""
    start, *path = str(reference).split("/")
    part: object = schema if start == "#" else None
    for name in path:
        if isinstance(part, list):
            part = {str(index): each for index, each in enumerate(part)}
        key = name.replace("~1", "/").replace("~0", "~")
        part = part.get(key) if isinstance(part, dict) else None
    return part
