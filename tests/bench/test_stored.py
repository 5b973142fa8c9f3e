"""Files that version 1 (commit 1db5a7d) wrote still open, whole."""

import json
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from spectre.bench.report import page
from spectre.bench.results import Results, load_results
from spectre.cli import app
from spectre.errors import SetupError
from spectre.planner.profile import Profile
from spectre.planner.results import Plan
from spectre.planner.stored import read_stored

STORED = Path(__file__).with_name("version_1")


def holds(opened, saved):
    if isinstance(saved, dict):
        return all(key in opened and holds(opened[key], value) for key, value in saved.items())
    if isinstance(saved, list):
        return len(opened) == len(saved) and all(map(holds, opened, saved))
    return opened == saved


@pytest.mark.parametrize(
    ("name", "kind"), [("results", Results), ("profile", Profile), ("plan", Plan)]
)
def test_every_value_is_kept(name, kind):
    path = STORED / f"{name}.json"
    opened = json.loads(msgspec.json.encode(read_stored(path, kind, name)))
    assert holds(opened, json.loads(path.read_text()))


def test_old_results_get_a_verdict_and_a_page():
    shown = CliRunner().invoke(app, ["bench", "--show", str(STORED)]).output.splitlines()
    assert shown[0].startswith("Nothing is clearly faster than off: hybrid has 0.6")
    assert shown[1:3] == ["Hardware: not recorded", "Date: not recorded"]
    assert page.render(load_results(STORED)).count("<svg") == 2


def test_an_old_plan_is_shown():
    shown = CliRunner().invoke(app, ["plan", "--show", str(STORED / "plan.json")]).output
    assert "the benefit is highest with 2 targets with no drafter" in shown
    assert "0.431/0.434" in shown


@pytest.mark.parametrize(
    ("command", "name", "cause"),
    [
        ("bench --show", "plan.json", "is not a results file of version 1"),
        ("plan --show", "results.json", "is not a plan of version 1"),
        ("plan", "plan.json", "is not a profile of version 1"),
        ("bench --show", "absent.json", "No such file"),
    ],
)
def test_a_file_of_another_kind_is_refused(command, name, cause):
    error = CliRunner().invoke(app, [*command.split(), str(STORED / name)]).exception
    assert isinstance(error, SetupError)
    assert cause in str(error)
