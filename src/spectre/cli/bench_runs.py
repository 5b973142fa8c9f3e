"""What `spectre bench` does once its flags are checked: it measures, saves and shows."""

import asyncio
import contextlib
import logging
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import typer

from spectre import __version__
from spectre.bench.benchmark import Benchmark
from spectre.bench.pair import Pair
from spectre.bench.prompts import Prompt
from spectre.bench.report import page, summary, verdict
from spectre.bench.results import LOOKUPS, Results
from spectre.cli.options import printable, show_table
from spectre.cli.progress import showing_progress
from spectre.errors import SetupError
from spectre.planner.fit import fit_profile
from spectre.planner.prices import Prices
from spectre.planner.profile import Profile
from spectre.planner.stored import write_stored
from spectre.settings import Settings

log = logging.getLogger(__name__)

INTERRUPTED = 128 + signal.SIGINT  # the exit status that a shell gives for Ctrl-C
COLUMNS_AT_ONCE = 4  # of figures, which is what a terminal has room for


@contextlib.contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    """It fails now if the folder cannot be written, and not after an hour's work."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "results.json").open("a").close()
    except OSError as error:
        raise SetupError(f"Cannot write to {out}: {error.strerror}") from None
    # SIGTERM is treated as Ctrl-C, so that the servers are stopped on the way out.
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if not (out / "results.json").stat().st_size:
            (out / "results.json").unlink()


def measure(benchmark: Benchmark, setup: dict[str, str], hardware: str, out: Path) -> None:
    total, stopped = benchmark.total_requests, False
    if seconds := benchmark.replay_seconds:
        # Said at once, because a trace that was read in the wrong unit shows in nothing else.
        print(f"Each replay of the trace takes {seconds:,.1f} s", file=sys.stderr)
    with _writing_to(out):
        try:
            with showing_progress(total) as progress:
                asyncio.run(benchmark.run(progress.say, progress.advance))
        except KeyboardInterrupt:
            stopped = True
        finally:
            if benchmark.runs:
                _report_runs(benchmark, setup, hardware, out)
    if stopped or any(run.target.failed for run in benchmark.runs):
        raise typer.Exit(INTERRUPTED if stopped else 1)


def _report_runs(benchmark: Benchmark, setup: dict[str, str], hardware: str, out: Path) -> None:
    results = Results(1, __version__, setup, benchmark.prices, benchmark.runs, hardware=hardware)
    results.verdict, winner = verdict.of_runs(results.runs)
    if benchmark.variants:
        # Under `auto`, lookups pause while they do not pay, so they are the choice by default.
        pair, policy = benchmark.variants[-1].pair, "auto"
        for variant in benchmark.variants:
            if variant.name == winner:
                pair, policy = variant.pair, variant.policy
        assert pair
        results.commands = pair.commands(policy)
    _save(results, out)
    profiles = {}
    for name, recording in benchmark.recordings.items():
        try:
            description = f"{setup['target']} with {name}, on {hardware}"
            profiles[name] = fit_profile(description, recording.target, recording.drafter)
        except SetupError as error:
            log.warning("%s: %s", name, error)
    _save_profiles(profiles, [gain.drafter for gain in verdict.gains(results.runs)], out)


def score_log(
    prompts: list[Prompt],
    most: int,
    target: Settings,
    drafters: Sequence[Settings],
    depths: Sequence[int],
    times: Profile,
    setup: dict[str, str],
    out: Path,
) -> None:
    from spectre.bench import candidates, logged, scoring

    tokenizer, hello = candidates.tokenizer_of(target)
    exchanges = logged.exchanges(prompts, tokenizer, most)
    checkpoints = [candidates.drafter_for_a_log(each, hello) for each in drafters]
    names, guesses = candidates.short_names([each.model for each in drafters]), {}
    with _writing_to(out):
        with showing_progress(len(exchanges) * (1 + len(drafters))) as progress:
            progress.say("Scoring lookups")
            scores = [scoring.score_lookups(exchanges, hello, times.target, progress.advance)]
            for name, settings, checkpoint in zip(names, drafters, checkpoints, strict=True):
                progress.say(f"Scoring {name}")
                plain = replace(settings, policy="off", enable_prefix_caching=False)
                reading = scoring.read_answers(plain, checkpoint, exchanges, progress.advance)
                guesses[name] = asyncio.run(reading)
                scores += [scoring.score_drafter(name, guesses[name], each) for each in depths]
        tokens = sum(len(each.answer) for each in exchanges)
        setup |= {"scored": f"{len(exchanges)} answers, with {tokens:,} tokens"}
        setup |= {"step times": times.description}
        device = candidates.hardware((drafters or [target])[0].device)
        results = Results(1, __version__, setup, Prices(), [], scores, hardware=device)
        results.verdict, winner = verdict.of_scores(scores)
        flags = shlex.split(setup.get("target's flags", ""))
        flags += ["--draft-model", drafters[names.index(winner)].model] if winner else []
        results.commands = Pair(winner or LOOKUPS, target.model, flags).commands("auto")
        _save(results, out)
    profiles = {
        name: scoring.profile_of(f"{target.model} with {name}", own, times)
        for name, own in guesses.items()
    }
    ranked = sorted(scores, key=lambda each: -each.accepted_length)
    _save_profiles(profiles, [each.drafter for each in ranked], out)


def _save(results: Results, out: Path) -> None:
    results.date = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    write_stored(out / "results.json", results)
    show(results)
    (out / "report.html").write_text(page.render(results), "utf-8", "replace")
    print(f"Wrote {out / 'report.html'} and {out / 'results.json'}")


def _save_profiles(profiles: dict[str, Profile], best_first: list[str], out: Path) -> None:
    """profile.json is the best drafter's. With several, each also has a file of its own."""
    for name, profile in profiles.items() if len(profiles) > 1 else ():
        profile.save(out / f"profile-{re.sub(r'[^A-Za-z0-9.]+', '-', name)[-100:]}.json")
    if best := next((name for name in [*best_first, *profiles] if name in profiles), None):
        profiles[best].save(out / "profile.json")
        path = shlex.quote(str(out / "profile.json"))
        print(f"To plan a fleet with {printable(best)}: spectre plan {path}")


def show(results: Results) -> None:
    # Early releases saved no verdict.
    lines = [results.verdict or verdict.of_runs(results.runs).sentence]
    lines += [f"    {command}" for command in results.commands]
    lines += [f"{name.capitalize()}: {value}" for name, value in summary.heading(results).items()]
    lines += [f"Measured by: {command}"] if (command := results.setup.get("command")) else []
    print(*map(printable, lines), sep="\n")
    tables = {"Scored against the log": summary.scores(results.scores)} if results.scores else {}
    for load, compared in summary.by_load(results.runs).items():
        tables[f"Requests: {load}"] = summary.figures(compared)
        if by_category := summary.categories(compared):
            tables[f"By category, {load}: speed-up / acceptance length"] = by_category
    for title, rows in tables.items():
        for at in range(1, len(rows[0]), COLUMNS_AT_ONCE):
            show_table(title, [[row[0], *row[at : at + COLUMNS_AT_ONCE]] for row in rows])
    for line in summary.errors(results.runs) + summary.notes(results.runs):
        print(printable(line), file=sys.stderr)
