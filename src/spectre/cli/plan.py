"""`spectre plan`."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from spectre.cli.options import DrafterPrice, TargetGpus, TargetPrice, number, printable, show_table
from spectre.cli.progress import showing_progress
from spectre.errors import SetupError
from spectre.settings import PolicyName

if TYPE_CHECKING:
    from spectre.planner.results import Arrangement, Plan

DEMAND, FLEET = "Size a fleet", "Or arrange the GPUs that you have"
MAX_TOKENS = 1 << 21  # in one target's requests, which bounds a simulation's time and memory
DEFAULT_ROUND_TRIP_MS = 0.2  # as within a data centre
TRUSTED_STRETCH = 2  # how many times its largest batch a profile is extrapolated with no warning
SECONDS = 50  # for the simulations, so that the answer comes within a minute
KINDS = {"none": "none", "private": "one-GPU", "dedicated": "dedicated", "shared": "shared"}


def plan(
    context: typer.Context,
    profile: Annotated[
        str, typer.Argument(help="A profile that `spectre bench` saved, or a bundled one.")
    ] = "qwen3-32b-h200",
    demand: Annotated[
        float | None,
        number("Requests a second to the whole fleet, at its peak.", 1e-3, 1e6, DEMAND),
    ] = None,
    tpot_ms: Annotated[
        float | None,
        number("The most that the mean time per output token may be.", 0.01, 1e5, DEMAND),
    ] = None,
    gpus: Annotated[int | None, number("In the fleet. Default: 64.", 1, 100_000, FLEET)] = None,
    concurrency: Annotated[
        int | None,
        number("Requests running on each target. Default: 32. With --demand, the most.", 1, 1024),
    ] = None,
    prompt_tokens: Annotated[int, number("In each request.", 1, 32_768)] = 384,
    output_tokens: Annotated[int, number("In each answer.", 2, 8192)] = 256,
    native_rate: Annotated[
        float | None,
        number(
            "Requests a second of each drafter's own users. Default: 8; 0 with --demand.", 0, 1000
        ),
    ] = None,
    round_trip_ms: Annotated[
        list[float] | None, number("To the drafter. Repeat to compare. Default: 0.2.", 0, 1000)
    ] = None,
    policy: Annotated[str, typer.Option(help="The targets', as NAME or NAME:DRAFTS.")] = "auto",
    target_gpus: TargetGpus = 1,
    target_price: TargetPrice = 1.0,
    drafter_price: DrafterPrice = 0.1,
    out: Annotated[Path | None, typer.Option(help="A file for the plan, as JSON.")] = None,
    show: Annotated[
        Path | None, typer.Option(help="Show a saved plan, and simulate nothing.")
    ] = None,
) -> None:
    """Predict how many GPUs meet a demand and a latency target, with drafters and without."""
    deadline = time.monotonic() + SECONDS
    from spectre.bench.pair import parse_policy
    from spectre.planner.load import Load
    from spectre.planner.prices import Prices
    from spectre.planner.profile import load_profile
    from spectre.planner.results import Demand, Plan
    from spectre.planner.stored import read_stored, write_stored

    if show:
        sources = map(context.get_parameter_source, context.params.keys() - {"show"})
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise SetupError("--show takes no other flag: it shows the plan as it was saved")
        return _show(read_stored(show, Plan, "a plan"))
    measured, (name, depth) = load_profile(profile), parse_policy(policy)
    if (demand is None) != (tpot_ms is None):
        raise SetupError("--demand and --tpot-ms go together: give both")
    if demand and gpus:
        raise SetupError("Give either --demand, to find how many GPUs it takes, or --gpus")
    if not demand and (gpus := gpus or 64) < target_gpus:
        raise SetupError(f"--gpus {gpus} is too few for a target that takes {target_gpus}")
    fitting, trusted = (
        MAX_TOKENS // (prompt_tokens + output_tokens),
        TRUSTED_STRETCH * measured.largest_batch,
    )
    if (concurrency := concurrency or (min(trusted, fitting, 1024) if demand else 32)) > fitting:
        raise SetupError(f"--concurrency times a request's tokens may be {MAX_TOKENS:,} at most")
    if out and not out.parent.is_dir():
        raise SetupError(f"--out: there is no folder {out.parent}")
    if native_rate is None:
        native_rate = 0 if demand else 8
    load = Load(
        concurrency, prompt_tokens, output_tokens, native_rate, 0, cast(PolicyName, name), depth
    )
    prices = Prices(target_price, drafter_price, target_gpus)
    trips = [ms / 1000 for ms in dict.fromkeys(round_trip_ms or [DEFAULT_ROUND_TRIP_MS])]
    wanted = Demand(demand, tpot_ms / 1000) if demand and tpot_ms else None
    with showing_progress() as progress, _without_logs():
        progress.say("Starting the simulation")
        from spectre.planner.plan import Planner

        found = Planner(
            measured, load, trips, prices, gpus or 0, wanted, deadline, progress.say
        ).plan()
    _show(found)
    busiest = max((each.concurrency or 0 for each in found.arrangements), default=0)
    if busiest > trusted:
        largest = measured.largest_batch
        print(f"Warning: the profile saw {largest} requests at a time at most", file=sys.stderr)
    if out:
        write_stored(out, found)
    return None


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """The simulated servers log as real ones do, which would bury the result."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _show(found: "Plan") -> None:
    print(*found.advice(), sep="\n")
    print(f"Simulated, from: {printable(found.profile) or 'a profile that was not recorded'}")
    print(f"Each request has {found.load.prompt} tokens in and {found.load.answer} out.")
    for trip, arrangements in found.by_round_trip().items():
        if rows := [_row(each, found) for each in arrangements]:
            cells = [list(row.values()) for row in rows]
            show_table(f"A round trip of {1000 * trip:g} ms", [list(rows[0]), *cells])
    if not found.demand:
        print("Benefit is dollars in 1000 s for each GPU.")
    elif any(each.concurrency == found.load.concurrency for each in found.arrangements):
        print(
            f"No target was given more than {found.load.concurrency} requests at a time. "
            "--concurrency changes that."
        )


def _row(each: "Arrangement", found: "Plan") -> dict[str, str]:
    row = {
        "drafter": KINDS[each.kind],
        "targets\neach": str(each.targets_each) if each.drafters else "–",
        "targets+\ndrafters": f"{each.targets}+{each.drafters}",
    }
    if found.demand:
        row["GPUs"] = f"{each.gpus:,g}"
        row["batch"] = str(each.concurrency)
        row["TPOT,\nms"] = f"{1000 * (each.token_seconds or 0):.1f}"
        row["most\nrequests/s"] = f"{each.target_throughput / found.load.answer:,.1f}"
    else:
        row["speed-\nup"] = f"{each.speedup or 0:.2f}"
        row["fleet\ntokens/s"] = f"{each.target_throughput:,.0f}"
        row["benefit:\nlending/not"] = f"{each.benefit:.3f}/{each.benefit_unlinked:.3f}"
    row["lent\ntime"] = "–" if each.drafter_busy is None else f"{each.drafter_busy:.0%}"
    if found.load.native_rate:
        token, first = each.native_token, each.native_first_token
        known = token is not None and first is not None
        row["native ms:\nTPOT/TTFT"] = (
            f"{1000 * (token or 0):.1f}/{1000 * (first or 0):.0f}" if known else "–"
        )
    return row
