"""Decides what each entry means to the chosen engine."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from spectre.cli.inputs.entries import FIELDS, Entry
from spectre.cli.inputs.merge import Given
from spectre.cli.inputs.stored import converted, is_json_list
from spectre.cli.inputs.vllm_table import NO_EFFECT, REFUSED, ROWS, Row
from spectre.cli.inputs.vllm_values import Meaning
from spectre.errors import CommandLineError, SetupError
from spectre.settings import Settings, check_secret, flag

VLLM_KEY = "VLLM_API_KEY"


@dataclass
class Leftovers:
    """What was given, and has no place in `Settings`."""

    given: Given
    vllm_flags: list[str] = field(default_factory=list)  # to pass on, with --engine vllm
    warnings: list[str] = field(default_factory=list)
    need_vllm: list[str] = field(default_factory=list)  # each a flag, and why


def interpret(
    given: Given, variables: Mapping[str, str] = os.environ
) -> tuple[Settings, Leftovers]:
    engine = "spectre"
    if chosen := given.entries.get("engine"):
        with _reading(chosen):
            engine = _typed("engine", chosen.value, chosen.where)
    values: dict[str, Any] = {}
    leftovers = Leftovers(given)
    for entry in given.entries.values():
        with _reading(entry):
            meaning = _meaning(entry, engine)
            for name, value in meaning.settings.items() if meaning else ():
                values[name] = _typed(name, value, entry.where)
        if meaning is not None:
            leftovers.warnings += [meaning.warning] if meaning.warning else []
        elif engine == "vllm":
            leftovers.vllm_flags += entry.words()
        elif engine == "spectre":
            leftovers.need_vllm.append(_why_vllm(entry))
        else:
            raise SetupError(
                f"--engine {engine} cannot honour {flag(entry.name)}: "
                f"pass {engine}'s own flags after `--`"
            )
    return _settings_of(values, variables), leftovers


@contextmanager
def _reading(entry: Entry) -> Iterator[None]:
    """Makes an error the command line's, if a flag gave the entry."""
    try:
        yield
    except SetupError as error:
        if entry.where.startswith("-"):
            raise CommandLineError(str(error)) from None
        raise


def _meaning(entry: Entry, engine: str) -> Meaning | None:
    """None if the entry is for vLLM to read."""
    row, name = ROWS.get(entry.name), entry.name
    if name == "quantization" and engine != "spectre":  # another engine knows many more methods
        return None
    if name in FIELDS:
        if row is None or row.translate is None:
            limited = row is not None and row.accepted and entry.value not in row.accepted
            return None if limited else Meaning({name: entry.value})
        meaning = row.translate(name, str(entry.value))
        # Spectre's default is as much as fits, but vLLM has to be asked for that.
        as_much_as_fits = meaning == Meaning({"max_model_len": None})
        return None if as_much_as_fits and engine == "vllm" else meaning
    assert row is not None
    if engine != "spectre" and not row.removed:
        return None
    if entry.value in row.accepted:
        return Meaning({})
    if row.translate:
        return row.translate(name, str(entry.value))
    if row.otherwise is NO_EFFECT:
        whose = "any more" if row.removed else "on Spectre's engine"
        return Meaning({}, _with_note(f"{entry.where} has no effect {whose}", row))
    if row.otherwise is REFUSED:
        raise SetupError(_with_note(f"{entry.where} is no longer a flag of vLLM", row))
    return None


def _with_note(text: str, row: Row) -> str:
    return f"{text}. {row.note}" if row.note else text


def _why_vllm(entry: Entry) -> str:
    note = ROWS[entry.name].note
    if entry.name in FIELDS and (within := FIELDS[entry.name].metadata["within"]):
        note = f"Spectre's engine takes {within[1]:,} at most"
    return f"{flag(entry.name)} ({note})" if note else flag(entry.name)


def _typed(name: str, value: Any, where: str) -> Any:
    if isinstance(value, list):
        value = [each for text in value for each in _items(name, text, where)]
    return converted(FIELDS[name].type, value, where)


def _items(name: str, text: str, where: str) -> list[Any]:
    try:
        return list(json.loads(text)) if is_json_list(name, text) else [text]
    except ValueError:
        raise SetupError(f"""{where}: not a JSON list. Quote it, as in '["*"]'""") from None


def _settings_of(values: dict[str, Any], variables: Mapping[str, str]) -> Settings:
    if not values.get("model"):
        raise SetupError("Name a model: `spectre serve MODEL`, or `model:` in the --config file")
    # As in vLLM, its variable holds one key, and counts only if no other is given.
    if not values.get("api_key") and (key := variables.get(VLLM_KEY)) is not None:
        check_secret(key, VLLM_KEY)
        values = values | {"api_key": (key,)}
    if values.get("api_key") == ():
        raise SetupError(
            "api-key is empty in the config file. Give a key, or remove the line to serve with none"
        )
    return Settings(**values, given=frozenset(values))
