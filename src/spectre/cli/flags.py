"""Makes a command's flags, and their reference page, from the fields of `Settings`."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from spectre.cli.api_keys import MORE_KEYS, split_words
from spectre.cli.config import settings_of, stored_values
from spectre.settings import Settings, flag

_OPTIONS = [item for item in fields(Settings) if item.metadata]
_CONFIG_HELP = "A YAML file of settings. SPECTRE_* variables override it, and flags override both."


def _names(item: Field[Any]) -> str:
    name = flag(item.name)
    return f"{name}/--no-{name[2:]}" if item.default is True else name


def _parameter(item: Field[Any]) -> inspect.Parameter:
    kind: Any = list[str] if item.default == () else item.type
    option = typer.Option(
        _names(item),
        help=item.metadata["help"],
        rich_help_panel=item.metadata["group"],
        show_default=bool(item.default),
    )
    return inspect.Parameter(
        item.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=item.default,
        annotation=Annotated[kind, option],
    )


def with_settings(run: Callable[[Settings, list[str]], None]) -> Callable[..., None]:
    def command(
        context: typer.Context,
        model: str | None,
        engine_flags: list[str] | None,
        config: Path | None,
        **values: Any,
    ) -> None:
        flags: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
        }
        stored = stored_values(config)
        positional = [] if model is None else [model, *(engine_flags or [])]
        after_key = context.meta.get(MORE_KEYS, ())
        model, more_keys, rest = split_words(positional, after_key, "model" in stored)
        if model is not None:
            flags["model"] = model
        if more_keys:
            flags["api_key"] += tuple(more_keys)
        run(settings_of(stored | flags), rest)

    def keyword(name: str, annotation: Any) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, default=None, annotation=annotation)

    model = typer.Argument(help="A model on huggingface.co, or a folder.")
    rest = typer.Argument(help="After `--`: see --engine.")
    config = typer.Option(help=_CONFIG_HELP, rich_help_panel="Server")
    parameters = [
        keyword("context", typer.Context),
        keyword("model", Annotated[str | None, model]),
        keyword("engine_flags", Annotated[list[str] | None, rest]),
        keyword("config", Annotated[Path | None, config]),
        *map(_parameter, _OPTIONS),
    ]
    command.__name__, command.__doc__ = run.__name__, run.__doc__
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {}  # they would override the signature's
    return command


def reference() -> str:
    """docs/flags.md."""
    lines = ["# Flags of `spectre serve MODEL`", "", "Made from the settings by `make docs`."]
    lines += ["", f"`--config FILE`: {_CONFIG_HELP}", "[More](operation.md#settings)."]
    for group, items in groupby(_OPTIONS, lambda item: item.metadata["group"]):
        lines += [
            "",
            f"## {group}",
            "",
            "| flag | default | values | meaning |",
            "|---|---|---|---|",
        ]
        for item in items:
            values = ", ".join(get_args(item.type)) if get_origin(item.type) is Literal else ""
            if within := item.metadata["within"]:
                values = f"{within[0]:,} to {within[1]:,}"
            default = "on" if item.default is True else item.default or ""
            names = ", ".join(f"`{name}`" for name in _names(item).split("/"))
            lines.append(f"| {names} | {default} | {values} | {item.metadata['help']} |")
    return "\n".join(lines) + "\n"
