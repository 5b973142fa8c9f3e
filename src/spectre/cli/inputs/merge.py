"""Lays the file, the environment and the flags over each other, in that order."""

import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from spectre.cli.inputs.command_line import read_command_line, with_model
from spectre.cli.inputs.entries import FIELDS, Entry, Takes
from spectre.cli.inputs.stored import CONFIG_VARIABLE, read_environment, read_file
from spectre.cli.inputs.vllm_values import size
from spectre.settings import json_object


class Given(NamedTuple):
    entries: dict[str, Entry]  # by name. Each overrides those before it
    engine_words: list[str]  # those after `--`
    arguments: Sequence[str]  # from which it can all be gathered again


def gather(arguments: Sequence[str]) -> Given:
    line = read_command_line(arguments)
    config = line.config or os.environ.get(CONFIG_VARIABLE)
    entries: dict[str, Entry] = {}
    _lay_over(entries, read_file(Path(config)) if config else [])
    _lay_over(entries, read_environment())
    flags, engine_words = with_model(line, "model" in entries)
    _lay_over(entries, flags)
    return Given(entries, engine_words, arguments)


def _lay_over(entries: dict[str, Entry], source: Iterable[Entry]) -> None:
    seen = set()
    # Whole objects go first, so that a key that is set apart is kept wherever it stands.
    for entry in sorted(source, key=lambda entry: bool(entry.inside)):
        earlier = entries.pop(entry.name, None)
        adds = entry.name in seen and (entry.name in FIELDS or entry.takes is Takes.REPEATED)
        if entry.inside:
            entry = entry.with_value(_with_key(earlier, entry))
        elif adds and earlier and isinstance(earlier.value, list) and isinstance(entry.value, list):
            entry = entry.with_value(earlier.value + entry.value)
        entries[entry.name] = entry
        seen.add(entry.name)


def _with_key(whole: Entry | None, part: Entry) -> str:
    """The JSON object, after --NAME.a.b VALUE has set one key, or --NAME.a.b+ added to a list."""
    root = level = json_object(str(whole.value), whole.where) if whole else {}
    *path, key = part.inside.split(".")
    for step in path:
        if not isinstance(level.get(step), dict):
            level[step] = {}
        level = level[step]
    if key.endswith("+"):
        before = level.get(key := key[:-1])
        level[key] = (before if isinstance(before, list) else []) + str(part.value).split(",")
    else:
        level[key] = _json_value(str(part.value))
    return json.dumps(root)


def _json_value(text: str) -> Any:
    for read in (json.loads, size):
        with contextlib.suppress(ValueError):
            return read(text)
    return text
