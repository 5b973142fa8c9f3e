"""The fields of a record that are sent as they are: its temperature, tools and format."""

import json
from typing import Any

from spectre.bench import tables

_NUMBERS = {"temperature": 100, "top_p": 1}  # each with its upper limit
_STRUCTURES = {
    "tools": list,
    "response_format": dict,
    "structured_outputs": dict,
    "chat_template_kwargs": dict,
}
_AS_GIVEN = ("tool_choice", "parallel_tool_calls", "reasoning_effort", "stop")


def options_of(fields: dict[str, Any]) -> dict[str, Any]:
    """They have the form that /v1/chat/completions takes, whichever API the record was for."""
    options = {name: fields[name] for name in _AS_GIVEN if name in fields}
    for name, most in _NUMBERS.items():
        if name in fields:
            options[name] = _number(fields[name], name, most)
    for name, kind in _STRUCTURES.items():
        if name in fields and (value := _structure(fields[name], name, kind)):
            options[name] = value
    if "tools" in options:
        options["tools"] = list(map(_as_function, options["tools"]))
    if isinstance(options.get("tool_choice"), dict):
        options["tool_choice"] = _as_function(options["tool_choice"])
    if "schema" in (form := options.get("response_format", {})) and form["type"] == "json_schema":
        details = {key: value for key, value in form.items() if key != "type"}
        options["response_format"] = {"type": "json_schema", "json_schema": details}
    return options


def _number(value: Any, name: str, most: float) -> float:
    number = tables.decimal(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number <= most:
        raise ValueError(f"its {name} is {ascii(value)[:60]}, and not a number from 0 to {most}")
    return number


def _structure(value: Any, name: str, kind: type) -> Any:
    """A CSV file holds it as JSON text, and so do many data sets."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"its {name} is not JSON") from None
    if name == "response_format" and isinstance(value, dict) and "type" not in value:
        raise ValueError("its response_format has no `type`")
    if not isinstance(value, kind):
        raise ValueError(f"its {name} is not a JSON {'list' if kind is list else 'object'}")
    return value


def _as_function(tool: Any) -> Any:
    """The Responses API and Anthropic's have a function's name beside its type, not under it."""
    if not isinstance(tool, dict) or "name" not in tool:
        return tool
    if tool.get("type", "function") not in ("function", "tool"):
        return tool
    names = {"input_schema": "parameters"}
    function = {names.get(key, key): value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
