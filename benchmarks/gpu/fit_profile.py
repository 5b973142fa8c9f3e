"""Fits a profile to the runs of `decode headline`, as `spectre bench` would to its own."""

import argparse
import json
from pathlib import Path

import msgspec

from spectre.planner.fit import fit_profile
from spectre.speculation.journal import WARM_UP, Round


def _warm_up(curve: dict[str, float]) -> list[Round]:
    return [Round(WARM_UP, seconds=seconds, tokens=int(size)) for size, seconds in curve.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from `decode --out`")
    parser.add_argument("profile", type=Path, help="where to save it")
    parser.add_argument("--description", default="")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())["results"]
    runs, lent = [_warm_up(results["target"])], _warm_up(results["drafter"]["curve"])
    for run in (run for cell in results["cells"] for run in cell["runs"]):
        runs.append(msgspec.convert(run["rounds"], list[Round]))
        lent += msgspec.convert(run["lent"], list[Round])
    fit_profile(args.description, runs, lent).save(args.profile)


if __name__ == "__main__":
    main()
