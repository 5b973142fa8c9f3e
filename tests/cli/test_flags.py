from pathlib import Path

import typer
from typer.testing import CliRunner

from spectre.cli.flags import reference, with_settings
from spectre.settings import Settings


def parsed(*arguments):
    app, seen = typer.Typer(), []
    app.command()(with_settings(seen.append))
    assert CliRunner().invoke(app, arguments).exit_code == 0
    return seen[0]


def test_flags_become_settings():
    assert parsed("m") == Settings("m", host="127.0.0.1", policy="auto")
    flags = "--drafter a --drafter b --no-enable-prefix-caching --num-speculative-tokens 5"
    assert parsed("m", *flags.split()) == Settings(
        "m", drafter=("a", "b"), enable_prefix_caching=False, num_speculative_tokens=5
    )


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "flags.md").read_text() == reference()
