"""Makes a command's flags, their help and their reference page from the fields of `Settings`."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import Field, fields
from itertools import groupby, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from spectre.cli.help import GroupedHelp
from spectre.cli.inputs import vllm_table
from spectre.cli.inputs.meaning import Leftovers, interpret
from spectre.cli.inputs.merge import gather
from spectre.settings import Settings, flag

_OPTIONS = [item for item in fields(Settings) if item.metadata]
_CONFIG_HELP = "A YAML file of settings. SPECTRE_* variables override it, and flags override both."
_ARGUMENTS = "spectre.arguments"


class SettingsCommand(GroupedHelp):
    """Keeps the command's words for `gather` to read. Typer only shows the help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        own = takewhile(lambda word: word != "--", args)
        wants_help = any(word.partition("=")[0] in ("--help", "-h") for word in own)
        return super().parse_args(ctx, ["--help"] if wants_help else [])


def _names(item: Field[Any]) -> str:
    name = flag(item.name)
    return f"{name}/--no-{name[2:]}" if item.default is True else name


def _parameter(item: Field[Any]) -> inspect.Parameter:
    kind: Any = list[str] if get_origin(item.type) is tuple else item.type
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


def with_settings(run: Callable[[Settings, Leftovers], None]) -> Callable[..., None]:
    """The result is to be registered as a `SettingsCommand`."""

    def command(context: typer.Context, **_: Any) -> None:
        run(*interpret(gather(context.meta[_ARGUMENTS])))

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
            if isinstance(default, tuple):
                default = _code(default)
            names = _code(_names(item).split("/"))
            lines.append(f"| {names} | {default} | {values} | {item.metadata['help']} |")
    return "\n".join([*lines, *_vllm_reference()]) + "\n"


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _vllm_reference() -> list[str]:
    lines = [
        "",
        "## vLLM's flags",
        "",
        "What each does on Spectre's engine. One that is not on this page needs vLLM.",
        "[Coming from vLLM](vllm.md) has the rules.",
        "",
        f"These are the same in both: {_code(map(flag, vllm_table.ALIKE))}.",
        "",
        f"{_code(map(flag, vllm_table.SPECULATIVE_KEYS))} set keys of `--speculative-config`.",
        "",
        "### Translated",
        "",
        "A value that Spectre's engine has no equivalent for needs vLLM.",
        "",
        "| flag | meaning |",
        "|---|---|",
        *(f"| {_code(row.flags.split())} | {row.note} |" for row in vllm_table.TRANSLATED),
    ]
    for title, rows in (
        ("Accepted where Spectre does the same", vllm_table.CHECKED),
        ("Accepted, or else only warned of", vllm_table.TUNING),
        ("From older releases of vLLM", vllm_table.REMOVED),
    ):
        lines += ["", f"### {title}", "", "| flag | accepted | otherwise | note |"]
        lines += ["|---|---|---|---|", *map(_vllm_row, rows)]
    return lines


def _vllm_row(row: vllm_table.Row) -> str:
    shown: dict[str | bool, str] = {True: "on", False: "off"}
    accepted = ", ".join(shown.get(value, f"`{value}`") for value in row.accepted)
    otherwise = "" if set(row.accepted) == set(shown) else row.otherwise.value
    return f"| {_code(row.flags.split())} | {accepted} | {otherwise} | {row.note} |"
