"""Reads the settings in a YAML file and in the environment."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from spectre.cli.inputs.entries import FIELDS, LISTS, SWITCHES, Entry, Value
from spectre.cli.inputs.names import Spelling, find, spellings, takes_of, unknown
from spectre.errors import SetupError

PREFIX = "SPECTRE_"
CONFIG_VARIABLE = f"{PREFIX}CONFIG"
VERSION = "1"
# Kubernetes describes every Service in variables, and a Service may well be named spectre-*.
_SERVICE_LINK = re.compile(
    r"\w*_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)


def variable_of(name: str) -> str:
    return PREFIX + name.upper()


def read_environment() -> list[Entry]:
    names, entries = {variable_of(name): name for name in FIELDS}, []
    for variable, text in os.environ.items():
        if not variable.startswith(PREFIX) or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        if name := names.get(variable):
            spelling = Spelling(name, takes_of(name))
            splits = spelling.takes in LISTS and not is_json_list(name, text)
            value = [part.strip() for part in text.split(",")] if splits else text
            entries.append(entry_of(spelling, value, variable))
        elif variable != CONFIG_VARIABLE:
            raise SetupError(unknown("The environment", variable, [*names, CONFIG_VARIABLE]))
    return entries


def is_json_list(name: str, text: str) -> bool:
    """vLLM takes the lists of CORS as JSON."""
    return FIELDS[name].metadata.get("group") == "CORS" and text.lstrip().startswith("[")


def read_file(path: Path) -> list[Entry]:
    entries: dict[tuple[str, str], Entry] = {}
    for key_node, node in _mapping(path):
        where, key = _line(path, key_node), str(_text(path, key_node))
        if key == "version":
            if _text(path, node) != VERSION:
                raise SetupError(f"{where}: this release reads only version {VERSION}")
            continue
        if (spelling := find(f"--{key}")) is None:
            known = [text[2:] for text in spellings() if text[1] == "-"]
            raise SetupError(unknown(where, key, known))
        earlier = entries.get(place := (spelling.name, spelling.inside))
        if earlier and earlier.value != []:
            raise SetupError(f"{where}: {key} is set twice")
        value = _value(path, spelling, node)
        if value is None or value == []:
            if spelling.name != "api_key":
                continue
            value = []  # other settings may be left blank, but this would open the server
        entry = entry_of(spelling, value, f"{where}: {key}")
        # As in vLLM, `no-NAME: false` asks for nothing.
        if not (key.startswith(("no-", "no_")) and entry.value is True):
            entries[place] = entry
    return list(entries.values())


def entry_of(spelling: Spelling, value: Value, where: str) -> Entry:
    if spelling.takes in SWITCHES:
        value = converted(bool, value, where)
    elif spelling.takes in LISTS:
        value = [value] if isinstance(value, str) else value
    elif not isinstance(value, str):
        raise SetupError(f"{where}: Input should be one string or number, not a list")
    return spelling.entry(value, where)


def converted(kind: Any, value: Any, where: str) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise SetupError(f"{where}: {error.errors()[0]['msg']}") from None


def _mapping(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The parser quotes what it found, which may be a key.
        problem = (error.problem or "").replace(r"character '\t'", "a tab")
        problem = re.sub(r"""['"].*['"]""", "…", problem)
        raise SetupError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"Cannot read the config file {path}: {error}") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold settings, one a line, such as `port: 8000`")
    return list(root.value)


def _value(path: Path, spelling: Spelling, node: yaml.Node) -> Value | None:
    if isinstance(node, yaml.MappingNode) and spelling.holds_object:
        try:
            return json.dumps(yaml.SafeLoader("").construct_document(node))
        except (yaml.YAMLError, TypeError, ValueError):
            raise SetupError(f"{_line(path, node)}: this must hold only what JSON can") from None
    if isinstance(node, yaml.SequenceNode):
        return [_text(path, item) or "" for item in node.value]
    return _text(path, node)


def _text(path: Path, node: yaml.Node) -> str | None:
    """Scalars stay text, because YAML would read `policy: off` as false, and a key 0123 as 83."""
    if not isinstance(node, yaml.ScalarNode):
        raise SetupError(f"{_line(path, node)}: settings do not nest")
    return None if node.tag.endswith(":null") else str(node.value)


def _line(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
