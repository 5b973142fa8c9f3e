"""Simulated: the SPECTRE paper's experiments and long contexts, as the tables of the docs."""

import argparse
import itertools
from collections.abc import Callable, Iterator

import msgspec

from benchmarks.rigs.steady import Workload
from benchmarks.rigs.traces import load_trace
from spectre.planner.fleet import UNBOUNDED, Effort, Load, simulate
from spectre.planner.profile import Profile, load_profile
from spectre.planner.steady import Figures

POLICIES = "ordinary", "parallel", "hybrid", "auto"
FAST_STEP_SECONDS = 0.005  # about what the 8B shape takes on one H200
LONG_ANSWER, PLAIN_EVENTS = 1024, 5000
SAMPLED_TRACE = "135m-360m-sampled"
Table = Iterator[list[object]]


def with_a_fast_target(profile: Profile) -> Profile:
    return msgspec.structs.replace(profile, target=profile.target.stretched(FAST_STEP_SECONDS))


def run(profile: Profile, work: Workload, policy: str, keep: object = "auto") -> Figures:
    answer = LONG_ANSWER if work.long else work.answer
    load = Load(work.batch, work.context - answer // 2, answer, policy=policy)
    # Plain decoding is the same at every place of the trace, so a few rounds of it will do.
    effort = Effort(events=PLAIN_EVENTS) if policy == "off" else UNBOUNDED
    return simulate(profile, load, 1, effort, keep=str(keep)).target


def over_plain(profile: Profile, work: Workload, cases: list[tuple[str, object]]) -> list[str]:
    """Each case is a policy and what its drafter sees. Figures with prefill follow in brackets."""
    plain, runs = run(profile, work, "off"), (run(profile, work, *case) for case in cases)
    return [f"{r.decode / plain.decode:.2f} ({r.overall / plain.overall:.2f})" for r in runs]


def throughput(profile: Profile) -> Table:
    yield ["context", "batch", *POLICIES]
    cases = [(policy, 1) for policy in POLICIES[:-1]] + [("auto", "auto")]
    for context in 512, 4500:
        for batch in 32, 64, 128:
            yield [context, batch, *over_plain(profile, Workload(batch, context), cases)]


def small_batches(profile: Profile) -> Table:
    trace = load_trace(SAMPLED_TRACE)
    ranks = {"rank": trace.rank.tolist(), "confidence": trace.confidence.tolist()}
    yield ["temperature", "batch", *POLICIES]
    for temperature, pair in (0, profile), (0.7, msgspec.structs.replace(profile, **ranks)):
        for batch in 1, 16:
            cases = [(policy, "auto") for policy in POLICIES]
            yield [temperature, batch, *over_plain(pair, Workload(batch), cases)]


def fast_target(profile: Profile) -> Table:
    yield ["kept", *POLICIES]
    for keep in 1, 0.1:
        cases = [(policy, keep) for policy in POLICIES]
        yield [keep, *over_plain(with_a_fast_target(profile), Workload(32, 8000), cases)]


def acceptance_length(profile: Profile) -> Table:
    yield ["batch", *POLICIES]
    for batch in 1, 32, 128:
        yield [batch, *(f"{run(profile, Workload(batch), each).length:.2f}" for each in POLICIES)]


def kept_length(profile: Profile) -> Table:
    keeps = 1, 2048, 8192, "auto"
    yield ["target", "context", "batch", *keeps]
    for name, pair in ("32B", profile), ("fast", with_a_fast_target(profile)):
        for context, batch in (8000, 1), (8000, 16), (32000, 1), (32000, 8):
            cases = [("auto", keep) for keep in keeps]
            yield [name, context, batch, *over_plain(pair, Workload(batch, context), cases)]


def slow_links(profile: Profile) -> Table:
    yield ["round trip", "batch", "auto", "with prefill"]
    for milliseconds, work in itertools.product((20, 50), map(Workload, (1, 32))):
        load = Load(work.batch, work.prompt, work.answer, round_trip=milliseconds / 1000)
        plain, found = run(profile, work, "off"), simulate(profile, load, 1).target
        ratios = found.decode / plain.decode, found.overall / plain.overall
        yield [f"{milliseconds} ms", work.batch, *(f"{each:.2f}" for each in ratios)]


TABLES: dict[str, Callable[[Profile], Table]] = {
    each.__name__.replace("_", "-"): each
    for each in (throughput, small_batches, fast_target, acceptance_length, kept_length, slow_links)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    args = parser.parse_args()
    profile = load_profile("qwen3-32b-h200")
    for name in args.tables:
        for cells in TABLES[name](profile):
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
