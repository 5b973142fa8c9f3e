"""Profiles, as editors save them."""

import pytest

from spectre.errors import SetupError
from spectre.planner.profile import BUNDLED, load_profile

NAME = "qwen3-32b-h200"
TEXT = (BUNDLED / f"{NAME}.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_opens_in_any_encoding_of_json(tmp_path, encoding):
    (tmp_path / "profile.json").write_text(TEXT, encoding, newline="\r\n")
    profile = load_profile(str(tmp_path))
    assert profile == load_profile(NAME)
    assert 1 in profile.target.curve


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
@pytest.mark.parametrize("start", ['"confidence":[', '"rank":['])
def test_a_number_that_is_not_finite_is_refused(tmp_path, start, number):
    (tmp_path / "profile.json").write_text(TEXT.replace(start, f"{start}{number},"))
    with pytest.raises(SetupError, match=r"not a profile.*\[0\]"):
        load_profile(str(tmp_path))
