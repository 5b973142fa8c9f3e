"""Settings for an engine with no server. `spectre.LLM` takes the flags as keywords."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from spectre.cli.inputs.entries import Value
from spectre.cli.inputs.meaning import interpret
from spectre.cli.inputs.merge import Given
from spectre.cli.inputs.names import find, spellings, unknown
from spectre.cli.inputs.stored import entry_of
from spectre.errors import SetupError
from spectre.settings import Settings, flag

log = logging.getLogger(__name__)


def settings_of(keywords: Mapping[str, Any]) -> Settings:
    entries = {}
    for name, value in keywords.items():
        if (spelling := find(flag(name))) is None:
            known = [text[2:].replace("-", "_") for text in spellings() if text[1] == "-"]
            raise SetupError(unknown("spectre.LLM", name, known))
        if value is not None and (written := _as_written(value)) != []:
            entries[spelling.name] = entry_of(spelling, written, name)
    return offline_settings(Given(entries, [], []), "spectre.LLM")


def offline_settings(given: Given, caller: str) -> Settings:
    if "model" not in given.entries:
        raise SetupError(f"{caller} needs a model")
    if given.engine_words:  # which are not shown, because one may be a key
        raise SetupError("Unexpected word after the model")
    settings, leftovers = interpret(given, variables={})
    if settings.engine != "spectre":
        raise SetupError(f"{caller} runs only Spectre's own engine")
    if leftovers.need_vllm:
        raise SetupError(f"Only vLLM can honour {', '.join(leftovers.need_vllm)}")
    for warning in leftovers.warnings:
        log.warning("%s", warning)
    return settings


def _as_written(value: Any) -> Value:
    """As the value would stand in a settings file."""
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    if isinstance(value, list | tuple):
        return list(map(str, value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
