"""Writes the rule for a function's arguments, as a JSON object or as XML parameters.

llguidance holds an object's properties to the schema's order. A model that begins with a later one
could then never give an earlier one, so these rules let the arguments come in any order.
"""

import json
from collections.abc import Callable
from typing import Any

from spectre.serving import limits
from spectre.serving.generation.calls.formats import PARAMETER_CLOSER, PARAMETER_OPENER
from spectre.serving.generation.calls.json_arguments import quoted
from spectre.serving.generation.calls.values import referred_to, types_of
from spectre.serving.generation.calls.xml_arguments import LONGEST_NAME

Json = dict[str, Any]
_VALUE_END = json.dumps(f"\n{PARAMETER_CLOSER}\n")
_TEXT_RULE = f"text[lazy]: /(?s:.*)/ {json.dumps(PARAMETER_CLOSER)}"
# A rule's parameter has a bit for each property that has been written, and is counted up to 63.
_MOST_PROPERTIES = 63
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "$schema"}  # these constrain nothing
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


def object_rule(schema: Json, json_rule: Callable[[Json], str]) -> str:
    properties = _separate_properties(schema)
    if not properties or schema.get("additionalProperties"):
        return json_rule(schema)
    members = [
        f'{json.dumps(quoted(name))} ":" " "? {json_rule(part)}'
        for name, part in properties.items()
    ]
    return '"{" ' + _in_any_order(members, schema, comma='"," " "?') + ' "}"'


def parameters_rule(schema: Json, json_rule: Callable[[Json], str]) -> str:
    """Bare text cannot be held to a length or a pattern. Such arguments are one JSON object."""
    return _as_parameters(schema, json_rule) or f'{object_rule(schema, json_rule)} "\\n"'


def _as_parameters(schema: Json, json_rule: Callable[[Json], str]) -> str | None:
    if (properties := _separate_properties(schema)) is None:
        return None
    if not properties:
        return '""' if schema.get("additionalProperties") is False else None
    members = []
    for name, part in properties.items():
        if ">" in name or "\n" in name or len(name) > LONGEST_NAME:
            return None
        if "string" not in types_of(part, schema):
            value = f"{json_rule(part)} {_VALUE_END}"
        elif not (value := _text_rule(schema["properties"][name], schema)):
            return None
        members.append(json.dumps(f"{PARAMETER_OPENER}{name}>\n") + f" {value}")
    return _in_any_order(members, schema)


def _separate_properties(schema: Json) -> dict[str, Json] | None:
    """A whole schema for each property. None if the object is more than the sum of those."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not schema.keys() <= _OBJECT_KEYWORDS | _NOTES or schema["type"] != "object":
        return None
    if not isinstance(properties, dict) or not isinstance(required, list):
        return None
    if not all(isinstance(name, str) and name in properties for name in required):
        return None
    if len(properties) > _MOST_PROPERTIES or not all(
        isinstance(p, dict) for p in properties.values()
    ):
        return None
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    # Each value gets a rule of its own, with a copy of the definitions and nothing else around it.
    if len(properties) * len(json.dumps(definitions)) > limits.TOOL_BYTES or _refers_out(schema):
        return None
    return {
        name: part | definitions if '"$ref": ' in json.dumps(part) else part
        for name, part in properties.items()
    }


def _in_any_order(members: list[str], schema: Json, comma: str = "") -> str:
    """Each property's rule at most once, and each required one for certain."""
    required = schema.get("required", [])
    whole = "true"
    for bit, name in enumerate(schema["properties"]):
        whole = f"and(bit_set({bit}), {whole})" if name in required else whole
    choices = [f"m{bit} after::set_bit({bit}) %if bit_clear({bit})" for bit in range(len(members))]
    rules = [
        "start: member::0x0" + ("" if required else ' | ""'),
        f"member::_: {' | '.join(choices)}",
        f'after::_: "" %if {whole} | {comma} member::_ %if bit_count_lt(_, {len(members)})',
        *(f"m{bit}: {member}" for bit, member in enumerate(members)),
        _TEXT_RULE,
    ]
    return "%lark {\n" + "\n".join(rules) + "\n}"


def _refers_out(schema: Json) -> bool:
    """Whether it has a reference to anything but a definition."""
    text = json.dumps(schema)
    return text.count('"$ref": ') > sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)


def _text_rule(part: object, schema: Json) -> str:
    """For any text, or one from a list, each perhaps with null. Empty for other schemas."""
    if (given := _constraints(part, schema)).keys() == {"anyOf"}:
        branches = given["anyOf"] if isinstance(given["anyOf"], list) else []
        others = [each for each in branches if each != {"type": "null"}]
        given = _constraints(others[0], schema) if len(others) == 1 else {}
    types = types_of(part, schema)
    if not given or not types <= {"string", "null"} or not given.keys() <= {"type", "enum"}:
        return ""
    if "enum" not in given:
        return 'text "\\n"'
    listed = given["enum"] if isinstance(given["enum"], list) else []
    texts = [each for each in listed if isinstance(each, str) and PARAMETER_CLOSER not in each]
    if "null" in types and (None in listed or "null" not in types_of(given, schema)):
        texts.append("null")
    return f"({' | '.join(map(json.dumps, texts))}) {_VALUE_END}" if texts else ""


def _constraints(part: object, schema: Json) -> Json:
    """What a part of a schema demands, with a reference to a definition followed once."""
    if isinstance(part, dict) and part.keys() - _NOTES == {"$ref"}:
        part = referred_to(part["$ref"], schema)
    if not isinstance(part, dict):
        return {}
    return {key: value for key, value in part.items() if key not in _NOTES}
