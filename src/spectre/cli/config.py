"""Settings from a YAML file, the environment and the flags, each overriding the one before."""

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from spectre.errors import SetupError
from spectre.settings import Settings, check_api_key

PREFIX = "SPECTRE_"
VERSION = "1"
VLLM_KEY = "VLLM_API_KEY"
_FIELDS = {item.name: item for item in fields(Settings) if item.name != "given"}
# Kubernetes describes every Service in variables, and a Service may well be named spectre-*.
_SERVICE_LINK = re.compile(
    r"\w*_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)


def stored_values(config: Path | None) -> dict[str, Any]:
    """What the file and the environment set, by the name of its field."""
    config = config or (Path(path) if (path := os.environ.get(f"{PREFIX}CONFIG")) else None)
    return (_from_file(config) if config else {}) | _from_environment()


def settings_of(values: dict[str, Any]) -> Settings:
    if not values.get("model"):
        raise SetupError("Name a model: `spectre serve MODEL`, or `model:` in the --config file")
    # As in vLLM, its variable holds one key, and counts only if no other is given.
    if not values.get("api_key") and (key := os.environ.get(VLLM_KEY)) is not None:
        check_api_key(key, VLLM_KEY)
        values = values | {"api_key": (key,)}
    if values.get("api_key") == ():
        raise SetupError(
            "api-key is empty in the config file. Give a key, or remove the line to serve with none"
        )
    return Settings(**values, given=frozenset(values))


def _from_environment() -> dict[str, Any]:
    names, values = {PREFIX + name.upper(): name for name in _FIELDS}, {}
    for variable, text in os.environ.items():
        if not variable.startswith(PREFIX) or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        if name := names.get(variable):
            listed = [part.strip() for part in text.split(",")]
            values[name] = _convert(name, listed if _repeats(name) else text, variable)
        elif variable != f"{PREFIX}CONFIG":
            raise _unknown("The environment", variable, [*names, f"{PREFIX}CONFIG"])
    return values


def _from_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for line, key, value in _entries(path):
        where, name = f"{path}, line {line}", key.replace("-", "_")
        if values.get(name, ()) != ():
            raise SetupError(f"{where}: {key} is set twice")
        if name == "version":
            if value != VERSION:
                raise SetupError(f"{where}: this release reads only version {VERSION}")
        elif name not in _FIELDS:
            raise _unknown(where, key, [known.replace("_", "-") for known in _FIELDS])
        elif name == "api_key" and value is None:
            values[name] = ()  # other settings may be left blank, but this would open the server
        elif value is not None:
            listed = [value] if _repeats(name) and isinstance(value, str) else value
            values[name] = _convert(name, listed, f"{where}: {key}")
    return values


def _entries(path: Path) -> list[tuple[int, str, Any]]:
    """Scalars stay text, because YAML would read `policy: off` as false, and a key 0123 as 83."""
    import yaml

    def plain(node: yaml.Node, nested: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode) and not nested:
            return [plain(item, nested=True) for item in node.value]
        raise SetupError(f"{path}, line {node.start_mark.line + 1}: settings do not nest")

    try:
        root = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The parser quotes what it found, which may be a key.
        problem = re.sub(r"""['"].*['"]""", "…", error.problem or "")
        raise SetupError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"Cannot read the config file {path}: {error}") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold settings, one a line, such as `port: 8000`")
    return [(key.start_mark.line + 1, str(plain(key)), plain(value)) for key, value in root.value]


def _repeats(name: str) -> bool:
    return bool(_FIELDS[name].default == ())


def _convert(name: str, value: Any, where: str) -> Any:
    from pydantic import TypeAdapter, ValidationError

    kind: Any = _FIELDS[name].type
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise SetupError(f"{where}: {error.errors()[0]['msg']}") from None


def _unknown(where: str, key: str, known: Iterable[str]) -> SetupError:
    key = re.split(r"[\s:=]", key)[0]  # after a mistyped separator comes a value, perhaps a key
    close = difflib.get_close_matches(key, list(known), 1)
    hint = f"Did you mean {close[0]}?" if close else "`spectre serve --help` lists them."
    return SetupError(f"{where}: {key!r} is not a setting. {hint}")
