"""What `bench` and `plan` both take, and how both show a table."""

import math
from collections.abc import Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

FILE_COLUMNS = 250  # so that a table in a file or a pipe is not folded


def finite(value: float | list[float] | None) -> float | list[float] | None:
    """Typer's own check of a range accepts NaN, because every comparison with it is false."""
    numbers = value if isinstance(value, list) else [value or 0]
    if not all(map(math.isfinite, numbers)):
        raise typer.BadParameter("it must be a finite number")
    return value


def number(text: str, low: float, high: float, panel: str | None = None) -> object:
    return typer.Option(help=text, min=low, max=high, callback=finite, rich_help_panel=panel)


TargetPrice = Annotated[
    float, number("Dollars for a million of the target's output tokens.", 0, 1e6, "Benefit")
]
DrafterPrice = Annotated[float, number("The same for the drafter's own users.", 0, 1e6, "Benefit")]
TargetGpus = Annotated[int, number("GPUs that a target takes.", 1, 1024, "Benefit")]


def printable(text: str) -> str:
    """Text from a file or a server, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else " " for char in text)


def show_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header. No cell is read as markup, and none is cut short."""
    print(f"\n{printable(title)}")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for at, name in enumerate(rows[0]):
        header = Text("\n".join(map(printable, name.split("\n"))))
        table.add_column(header, justify="right" if at else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, map(printable, row)))
    console = Console()
    if not console.is_terminal:
        console = Console(width=FILE_COLUMNS)
    console.print(table)
