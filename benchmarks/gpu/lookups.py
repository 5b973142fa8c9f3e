"""Lookups with no drafter, through the whole engine: synthetic on a GPU, or --emulated on none.

One load replays recorded edits. In the other no token repeats, so nothing ever matches.
"""

import argparse
from collections.abc import Callable
from functools import partial

from benchmarks.rigs.common import spread
from benchmarks.rigs.edits import EditLoad, Edits
from benchmarks.rigs.emulated import EmulatedPair
from benchmarks.rigs.gpu import Synthetic
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload, run
from spectre.engine.engine import Engine
from spectre.engine.process.loop import quiet_collector
from spectre.planner.profile import load_profile
from spectre.planner.steady import Figures, figures

# So that each repeat begins with other edits.
REQUESTS_APART = 11


def compare(name: str, plain: Engine, looking: Engine, measure: Callable, repeats: int) -> None:
    runs: list[list[Figures]] = []
    for repeat in range(repeats):
        first = repeat * REQUESTS_APART
        runs.append([figures(measure(engine, first=first)) for engine in (plain, looking)])
    print(
        f"{name}: with prefill {spread((b.overall / a.overall for a, b in runs), 3)},",
        f"decoding {spread((b.decode / a.decode for a, b in runs), 3)};",
        f"tokens a round {spread(b.length for _, b in runs)};",
        f"plain {spread((a.overall for a, _ in runs), 0)} tokens/s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--target", choices=SHAPES, default="32B")
    parser.add_argument("--emulated", metavar="PROFILE", help="pace the target by this profile")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256, help="of edits, for each request")
    args = parser.parse_args()
    edits = Edits()
    trace = edits.trace
    if args.emulated:
        target = EmulatedPair(load_profile(args.emulated), trace)
    else:
        target = Synthetic(trace, args.target, None)
    engine = partial(target.engine, {}, private=False)
    for batch in args.batches:
        work = Workload(batch)
        plain, unmatched = engine(policy="off"), engine(lookup=True)
        with edits.shown_to_lookups():
            editing = engine(lookup=True)
        quiet_collector()
        measure = partial(run, trace=trace, work=work, drafting=False)
        tokens = args.tokens * max(batch, 4)
        replay = partial(measure, tokens=tokens, make_load=partial(EditLoad, edits))
        compare(f"batch {batch}, edits", plain, editing, replay, args.repeats)
        no_match = partial(measure, tokens=args.tokens * batch * 3 // 4)
        compare(f"batch {batch}, no match", plain, unmatched, no_match, args.repeats)
        for each in (plain, unmatched, editing):
            each.close()


if __name__ == "__main__":
    main()
