"""--help in a terminal of 80 columns."""

import pytest
import typer
from typer.testing import CliRunner

from spectre.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_written_whole_under_its_groups_title(name):
    text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not option.hidden:
            group = text.partition(f"\n{option.rich_help_panel or 'Options'}:\n")[2]
            assert {*option.opts, *option.secondary_opts} <= set(group.replace(",", " ").split())
