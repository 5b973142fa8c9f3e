"""`spectre bench`."""

import asyncio
import re
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from spectre import __version__
from spectre.cli.api_keys import POSSIBLE_KEYS, KeyedCommand
from spectre.cli.inputs.command_line import read_command_line
from spectre.cli.options import DrafterPrice, TargetGpus, TargetPrice, number, show_table
from spectre.errors import CommandLineError, SetupError
from spectre.settings import flag

if TYPE_CHECKING:
    from spectre.bench.benchmark import Benchmark

PAIR, LOAD = "Or start a pair", "Load"
POLICIES, LOOKUP_POLICIES = ["off", "hybrid", "auto"], ["off", "auto"]
# Settings that a pair's servers get from `bench`, so one among their flags would be lost.
_SET_FOR_BOTH = ("model", "host", "port", "operator_key")
_SET_FOR_TARGET = (*_SET_FOR_BOTH, "draft_model", "policy", "num_speculative_tokens")
_SET_FOR_DRAFTER = (*_SET_FOR_BOTH, "lend")
INTERRUPTED = 128 + signal.SIGINT  # the exit status that a shell gives for Ctrl-C


class BenchCommand(KeyedCommand):
    """Refuses a repeated flag that takes one value. The parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                raise CommandLineError(f"{option.opts[0]} can be given only once")
        return super().parse_args(ctx, args)


def _text(text: str, panel: str | None = None, **more: Any) -> object:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def bench(
    context: typer.Context,
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            help="Servers to compare, each as URL or NAME=URL. The first is the baseline."
        ),
    ] = None,
    served_model_name: Annotated[str | None, _text("Default: the first that each lists.")] = None,
    api_key: Annotated[str | None, _text("Sent to each server.", envvar="SPECTRE_API_KEY")] = None,
    out: Annotated[Path, _text("A folder for the page, the JSON and the profile.")] = Path(
        "spectre-bench"
    ),
    model: Annotated[str | None, _text("The target.", PAIR)] = None,
    draft_model: Annotated[str | None, _text("The drafter, if there is one.", PAIR)] = None,
    policy: Annotated[
        list[str] | None, _text("NAME or NAME:DRAFTS. Repeat. Default: off, hybrid, auto.", PAIR)
    ] = None,
    private: Annotated[
        bool,
        typer.Option("--private", help="Run the drafter inside the target.", rich_help_panel=PAIR),
    ] = False,
    target_flags: Annotated[str, _text("More flags of `spectre serve`, quoted.", PAIR)] = "",
    drafter_flags: Annotated[str, _text("The same for the drafter.", PAIR)] = "",
    prompts: Annotated[
        Path | None, _text("JSON, JSONL, CSV, a trace, an OpenAI batch, or a prompt a line.", LOAD)
    ] = None,
    workload: Annotated[
        Literal["chat", "editing", "predicted-editing", "agent"] | None,
        _text("Built-in prompts, in place of a file. Default: chat.", LOAD),
    ] = None,
    concurrency: Annotated[
        list[int] | None, number("Requests at a time. Repeat. Default: 1.", 1, 10_000, LOAD)
    ] = None,
    rate: Annotated[
        list[float] | None, number("Poisson arrivals a second. Repeat.", 1e-3, 1e4, LOAD)
    ] = None,
    replay: Annotated[
        float | None,
        number("Follow the file's timestamps, this many times as fast.", 1e-3, 1e9, LOAD),
    ] = None,
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None,
        _text("Of the file's timestamps. Default: s; ms in Mooncake's traces.", LOAD),
    ] = None,
    requests: Annotated[
        int | None, number("In a run. Default: 16 or more, by the load.", 1, 1_000_000, LOAD)
    ] = None,
    max_tokens: Annotated[
        int, number("In an answer, unless the file says.", 1, 1 << 20, LOAD)
    ] = 128,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Answer at full length.", rich_help_panel=LOAD)
    ] = False,
    temperature: Annotated[float, number("Of every request.", 0, 100, LOAD)] = 0.0,
    repeats: Annotated[int, number("Of each run, interleaved.", 1, 100, LOAD)] = 3,
    native_rate: Annotated[
        float, number("Requests a second to the drafter meanwhile.", 0, 1e4, LOAD)
    ] = 0.0,
    native_url: Annotated[str | None, _text("The drafter's server, beside URLs.", LOAD)] = None,
    target_price: TargetPrice = 1.0,
    drafter_price: DrafterPrice = 0.1,
    target_gpus: TargetGpus = 1,
    drafter_gpus: Annotated[
        int, number("The drafter's; 0 if it shares the target's.", 0, 1024, "Benefit")
    ] = 1,
) -> None:
    """Measure whether speculation pays for your models and your traffic."""
    from spectre.bench.benchmark import Benchmark
    from spectre.bench.load import Arrivals
    from spectre.bench.pair import Pair, parse_policy, split_flags, without_secrets
    from spectre.bench.prompts import read_prompts
    from spectre.bench.workloads import built_in
    from spectre.planner.prices import Prices

    if not all(map(_names_a_server, context.meta[POSSIBLE_KEYS])):
        raise SetupError(
            "--api-key takes one key, and a word after it names no known host. "
            "If it is a server, write it as http://HOST:PORT"
        )
    if bool(urls) == bool(model or draft_model) or (draft_model and not model):
        raise SetupError("Give either the URLs of servers, or --model and perhaps --draft-model")
    if prompts and workload:
        raise SetupError("Give either --prompts or --workload")
    if model and not draft_model and (private or drafter_flags):
        raise SetupError("--private and --drafter-flags need --draft-model")
    if private and drafter_flags:
        raise SetupError("With --private the drafter has no server to take --drafter-flags")
    if api_key and not re.fullmatch(r"[ -~]+", api_key):
        raise SetupError("--api-key must be printable ASCII")
    if urls and (policy or private or target_flags or drafter_flags):
        raise SetupError("--policy, --private and the servers' flags need --model, not URLs")
    needless_url = native_url and not (urls and native_rate)
    has_drafter_server = native_url if urls else draft_model and not private
    if needless_url or (native_rate and not has_drafter_server):
        raise SetupError(
            "--native-rate needs a drafter's server: --native-url beside URLs, "
            "or a pair that is not --private"
        )
    policies = list(dict.fromkeys(policy or (POLICIES if draft_model else LOOKUP_POLICIES)))
    for each in policies:
        parse_policy(each)
    loads = [Arrivals("concurrency", each) for each in concurrency or ()]
    loads += [Arrivals("rate", each) for each in rate or ()]
    loads += [Arrivals("replay", replay)] if replay else []
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if ignore_eos:
        options["ignore_eos"] = True
    pair = None
    if model:
        _refuse_own_settings("--target-flags", split_flags(target_flags), _SET_FOR_TARGET)
        _refuse_own_settings("--drafter-flags", split_flags(drafter_flags), _SET_FOR_DRAFTER)
        pair = Pair(model, draft_model, private, target_flags, drafter_flags)
    benchmark = Benchmark(
        read_prompts(prompts, time_unit) if prompts else built_in(workload or "chat"),
        list(dict.fromkeys(loads)) or [Arrivals("concurrency", 1)],
        requests, options, repeats,
        Prices(target_price, drafter_price, target_gpus, 0 if private else drafter_gpus),
        _named(urls or []), pair, policies, native_rate, native_url, served_model_name, api_key,
    )  # fmt: skip
    setup = {"target": model, "drafter": draft_model, **benchmark.urls}
    setup |= {
        "target's flags": without_secrets(target_flags),
        "drafter's flags": without_secrets(drafter_flags),
    }
    setup["prompts"] = f"{len(benchmark.prompts)} from {prompts.name if prompts else 'Spectre'}"
    setup["workload"] = workload
    setup["requests"] = ", ".join(f"{name} {value}" for name, value in options.items())
    setup["native requests a second"] = f"{native_rate:g}" if native_rate else None
    setup["repeats"] = str(repeats)
    _run(benchmark, {name: value for name, value in setup.items() if value}, out)


def _refuse_own_settings(option: str, words: list[str], own: tuple[str, ...]) -> None:
    for entry in read_command_line(words).entries:
        if entry.name in own:
            raise SetupError(f"{option} cannot have {flag(entry.name)}, which `spectre bench` sets")


def _names_a_server(word: str) -> bool:
    """A URL needs no scheme or port, so only a look-up tells a bare host from a second key."""
    if "://" in word:
        return True
    [url] = _named([word]).values()
    try:
        return bool(socket.getaddrinfo(urlsplit(f"//{url}").hostname, None))
    except (OSError, ValueError):
        return False


def _named(urls: list[str]) -> dict[str, str]:
    named = {}
    for text in urls:
        match = re.fullmatch(r"([^=/]+)=(.+)", text)
        name, url = match.groups() if match else (text.split("://")[-1], text)
        if name in named:
            raise SetupError(f"Two servers are called {name!a}. Write each as NAME=URL")
        named[name] = url
    return named


def _run(benchmark: "Benchmark", setup: dict[str, str], out: Path) -> None:
    total, stopped = benchmark.total_requests, False
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "results.json").open("a").close()
    except OSError as error:
        raise SetupError(f"Cannot write to {out}: {error.strerror}") from None
    if seconds := benchmark.replay_seconds:
        # Said at once, because a trace that was read in the wrong unit shows in nothing else.
        print(f"Each replay of the trace takes {seconds:,.1f} s", file=sys.stderr)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    # SIGTERM is treated as Ctrl-C, so that the servers are stopped on the way out.
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total)
        try:
            asyncio.run(
                benchmark.run(
                    lambda text: bar.update(task, description=text), lambda: bar.advance(task)
                )
            )
        except KeyboardInterrupt:
            stopped = True
        finally:
            signal.signal(signal.SIGTERM, before)
            bar.stop()
            if benchmark.runs:
                _report(benchmark, setup, out)
            elif not (out / "results.json").stat().st_size:
                (out / "results.json").unlink()
    if stopped or any(run.target.failed for run in benchmark.runs):
        raise typer.Exit(INTERRUPTED if stopped else 1)


def _report(benchmark: "Benchmark", setup: dict[str, str], out: Path) -> None:
    import msgspec

    from spectre.bench.report import page, summary
    from spectre.bench.results import Results
    from spectre.planner.fit import fit_profile

    results = Results(1, __version__, setup, benchmark.prices, benchmark.runs)
    (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1))
    for load, rows in summary.tables(results.runs).items():
        show_table(f"\nRequests: {load}", rows)
    for error in summary.errors(results.runs):
        print(error, file=sys.stderr)
    (out / "report.html").write_text(page.render(results), "utf-8")
    print(f"Wrote {out / 'report.html'} and {out / 'results.json'}")
    if (pair := benchmark.pair) and pair.draft_model and not pair.private:
        try:
            profile = fit_profile(
                f"{pair.model} with {pair.draft_model}", benchmark.rounds, benchmark.lent
            )
        except SetupError as error:
            print(error, file=sys.stderr)
            return
        profile.save(out / "profile.json")
        print(f"To plan a fleet from it: spectre plan {out / 'profile.json'}")
