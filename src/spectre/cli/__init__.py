"""The `spectre` command. Heavy imports wait inside each command, so that --help is quick."""

import io
import sys
from typing import Annotated

import typer

from spectre import __version__
from spectre.cli.api_keys import without_keys
from spectre.cli.bench import BenchCommand, bench
from spectre.cli.bridge import bridge
from spectre.cli.demo import demo
from spectre.cli.flags import SettingsCommand
from spectre.cli.help import GroupedHelp
from spectre.cli.keygen import keygen
from spectre.cli.plan import plan
from spectre.cli.run_batch import RunBatchCommand, run_batch
from spectre.cli.serve import serve
from spectre.cli.status import status
from spectre.errors import CommandLineError, SetupError
from spectre.logs import configure_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # see help.py
)
app.command(cls=SettingsCommand)(serve)
app.command(cls=RunBatchCommand)(run_batch)
app.command()(demo)
app.command(cls=BenchCommand)(bench)
app.command(cls=GroupedHelp)(plan)
app.command()(status)
# The parser's own error for an extra word would print it, and it may be a key.
app.command(context_settings={"allow_extra_args": True})(bridge)
app.command()(keygen)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Serve a language model, with a small one drafting for it over the network."""


def main() -> None:
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # tables and answers go beyond ASCII
    try:
        app(prog_name="spectre")
    except SetupError as error:
        print(f"Error: {without_keys(str(error), sys.argv)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, CommandLineError) else 1)
