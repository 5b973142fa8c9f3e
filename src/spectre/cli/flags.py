"""Makes a command's flags, and their reference page, from the fields of `Settings`."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from itertools import groupby
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from spectre.settings import Settings, flag

_OPTIONS = [item for item in fields(Settings) if item.metadata]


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
    def command(engine_flags: list[str] | None, **given: Any) -> None:
        run(Settings(**{**given, "drafter": tuple(given["drafter"] or ())}), engine_flags or [])

    model = inspect.Parameter(
        "model",
        inspect.Parameter.KEYWORD_ONLY,
        annotation=Annotated[str, typer.Argument(help="A model on huggingface.co, or a folder.")],
    )
    rest = inspect.Parameter(
        "engine_flags",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[list[str] | None, typer.Argument(help="After `--`: see --engine.")],
    )
    command.__name__, command.__doc__ = run.__name__, run.__doc__
    command.__signature__ = inspect.Signature([model, rest, *map(_parameter, _OPTIONS)])  # type: ignore[attr-defined]
    return command


def reference() -> str:
    """docs/flags.md."""
    lines = ["# Flags of `spectre serve MODEL`", "", "Made from the settings by `make docs`."]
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
