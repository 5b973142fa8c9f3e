"""`spectre plan`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from rich.console import Console

from spectre.cli.options import DrafterPrice, TargetGpus, TargetPrice, number, show_table
from spectre.errors import SetupError
from spectre.settings import PolicyName

if TYPE_CHECKING:
    from spectre.planner.plan import Arrangement

MAX_TOKENS = 1 << 21  # in one target's requests, which bounds a simulation's time and memory
DEFAULT_ROUND_TRIP_MS = 0.2  # as within a data centre
TRUSTED_STRETCH = 2  # how many times its largest batch a profile is extrapolated with no warning
HEADER = (
    "drafter", "targets\neach", "fleet:\ntargets+\ndrafters", "speed-\nup",
    "fleet\ntokens/s", "lent\ntime",
    "native ms:\neach/first\ntoken", "benefit:\nlending/\nnot",
)  # fmt: skip


def plan(
    profile: Annotated[
        str, typer.Argument(help="A profile that `spectre bench` saved, or a bundled one.")
    ] = "qwen3-32b-h200",
    concurrency: Annotated[int, number("Requests running on each target.", 1, 1024)] = 32,
    prompt_tokens: Annotated[int, number("In each request.", 1, 32_768)] = 384,
    output_tokens: Annotated[int, number("In each answer.", 2, 8192)] = 256,
    native_rate: Annotated[
        float, number("Requests a second of each drafter's own users.", 0, 1000)
    ] = 8,
    round_trip_ms: Annotated[
        list[float] | None, number("To the drafter. Repeat to compare. Default: 0.2.", 0, 1000)
    ] = None,
    policy: Annotated[str, typer.Option(help="The targets', as NAME or NAME:DRAFTS.")] = "auto",
    gpus: Annotated[int, number("In the fleet.", 1, 100_000, "Benefit")] = 64,
    target_gpus: TargetGpus = 1,
    target_price: TargetPrice = 1.0,
    drafter_price: DrafterPrice = 0.1,
    out: Annotated[Path | None, typer.Option(help="A file for the results, as JSON.")] = None,
) -> None:
    """Predict how many targets one drafter can carry, and how far away it may be."""
    import msgspec

    from spectre.bench.pair import parse_policy
    from spectre.planner.prices import Prices
    from spectre.planner.profile import load_profile

    measured, (name, depth) = load_profile(profile), parse_policy(policy)
    if gpus < target_gpus:
        raise SetupError(f"--gpus {gpus} is too few for a target that takes {target_gpus}")
    if concurrency * (prompt_tokens + output_tokens) > MAX_TOKENS:
        raise SetupError(f"--concurrency times a request's tokens may be {MAX_TOKENS:,} at most")
    if out and not out.parent.is_dir():
        raise SetupError(f"--out: there is no folder {out.parent}")
    from spectre.planner.fleet import Load
    from spectre.planner.plan import advice, arrangements

    load = Load(
        concurrency, prompt_tokens, output_tokens, native_rate, 0, cast(PolicyName, name), depth
    )
    prices = Prices(target_price, drafter_price, target_gpus)
    trips = [ms / 1000 for ms in dict.fromkeys(round_trip_ms or [DEFAULT_ROUND_TRIP_MS])]
    found = []
    with Console(stderr=True).status("Simulating") as status, _without_logs():
        for each in arrangements(measured, load, trips, prices, gpus):
            found.append(each)
            status.update(f"Simulating: {len(found)} arrangements done")
    print("Simulated, from:", "".join(c for c in measured.description if c.isprintable()))
    for trip in trips:
        rows = [_row(each) for each in found if each.round_trip in (None, trip)]
        show_table(f"\nA round trip of {1000 * trip:g} ms", [HEADER, *rows])
    print("Benefit is dollars in 1000 s for each GPU.", *advice(found), sep="\n")
    if concurrency > TRUSTED_STRETCH * measured.largest_batch:
        largest = measured.largest_batch
        print(f"Warning: the profile saw {largest} requests at a time at most", file=sys.stderr)
    if out:
        saved = {"version": 1, "load": load, "prices": prices, "arrangements": found}
        try:
            out.write_bytes(msgspec.json.format(msgspec.json.encode(saved)))
        except OSError as error:
            raise SetupError(f"Cannot write {out}: {error.strerror}") from None


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """The simulated servers log as real ones do, which would bury the result."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _row(each: "Arrangement") -> list[str]:
    token, first = each.native_token, each.native_first_token
    return [
        each.kind,
        str(each.targets_each) if each.drafters else "–",
        f"{each.targets}+{each.drafters}",
        f"{each.speedup:.2f}",
        f"{each.target_throughput:,.0f}",
        "–" if each.drafter_busy is None else f"{each.drafter_busy:.0%}",
        "–" if token is None or first is None else f"{1000 * token:.1f}/{1000 * first:.0f}",
        f"{each.benefit:.3f}/{each.benefit_unlinked:.3f}",
    ]
