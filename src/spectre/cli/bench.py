"""`spectre bench`."""

import re
import shlex
import socket
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

from spectre.cli.api_keys import POSSIBLE_KEYS, KeyedCommand
from spectre.cli.inputs.command_line import read_command_line
from spectre.cli.inputs.entries import Entry, Takes
from spectre.cli.inputs.meaning import interpret
from spectre.cli.inputs.merge import Given
from spectre.cli.inputs.stored import read_file
from spectre.cli.options import DrafterPrice, TargetGpus, TargetPrice, number
from spectre.errors import CommandLineError, SetupError
from spectre.settings import Settings, flag

PAIR, LOG, LOAD = "Or start the servers", "Or score a log", "Load"
POLICIES = ["hybrid", "auto"]
LOG_DRAFTS, LOG_RECORDS = [3, 8], 100
# Settings that a pair's servers get from `bench`, so one among their flags would be lost.
_SET_FOR_BOTH = ("model", "host", "port", "operator_key")
_SET_FOR_TARGET = (*_SET_FOR_BOTH, "draft_model", "policy", "num_speculative_tokens")
_SET_FOR_DRAFTER = (*_SET_FOR_BOTH, "lend")
_ONLY_FOR_A_LOG = ("log", "drafts", "step_times", "target_step_ms")
_ALSO_FOR_A_LOG = ("model", "draft_model", "target_flags", "drafter_flags", "requests", "out")
_GIVEN = "spectre.given"


class BenchCommand(KeyedCommand):
    """Refuses a repeated flag that takes one value. The parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                raise CommandLineError(f"{option.opts[0]} can be given only once")
        named = {option.name: values[option.name] for option in given}
        ctx.meta[_GIVEN] = {name: value for name, value in named.items() if _has_value(value)}
        return super().parse_args(ctx, args)


def _has_value(value: object) -> bool:
    return isinstance(value, str | list | tuple | bool) and value != ()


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
    server_api_key: Annotated[
        list[str] | None,
        _text(
            "NAME=KEY, for one server in place of --api-key. Repeat.",
            envvar="SPECTRE_SERVER_API_KEYS",
        ),
    ] = None,
    show: Annotated[Path | None, _text("Show saved results, and measure nothing.")] = None,
    out: Annotated[Path, _text("A folder for the page, the JSON and the profile.")] = Path(
        "spectre-bench"
    ),
    model: Annotated[str | None, _text("The target.", PAIR)] = None,
    draft_model: Annotated[
        list[str] | None, _text("A drafter or a draft head. Repeat to compare.", PAIR)
    ] = None,
    policy: Annotated[
        list[str] | None, _text("NAME or NAME:DRAFTS. Repeat. Default: hybrid and auto.", PAIR)
    ] = None,
    private: Annotated[
        bool,
        typer.Option("--private", help="Run each drafter inside the target.", rich_help_panel=PAIR),
    ] = False,
    target_flags: Annotated[str, _text("More flags of `spectre serve`, quoted.", PAIR)] = "",
    drafter_flags: Annotated[str, _text("The same for each drafter.", PAIR)] = "",
    log: Annotated[
        Path | None, _text("Prompts with their answers. The target is not run.", LOG)
    ] = None,
    drafts: Annotated[
        list[int] | None, number("In a round. Repeat. Default: 3 and 8.", 1, 16, LOG)
    ] = None,
    step_times: Annotated[
        str, _text("A profile, whose step times the new one takes.", LOG)
    ] = "qwen3-32b-h200",
    target_step_ms: Annotated[
        float | None, number("Scale those to your target's TPOT for one request.", 0.1, 10_000, LOG)
    ] = None,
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
        int | None,
        number("In a run. Default: 16 or more, by the load; 100 of a log.", 1, 1_000_000, LOAD),
    ] = None,
    max_tokens: Annotated[
        int, number("In an answer, unless the file says.", 1, 1 << 20, LOAD)
    ] = 128,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Answer at full length.", rich_help_panel=LOAD)
    ] = False,
    temperature: Annotated[
        float | None, number("Of every request. Default: each record's own, or 0.", 0, 100, LOAD)
    ] = None,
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
    """Measure whether speculation pays for your traffic, and with which drafter."""
    from spectre.bench.benchmark import NATIVE, Benchmark, variants_of
    from spectre.bench.load import Arrivals
    from spectre.bench.pair import parse_policy, split_flags, this_cpu, without_secrets
    from spectre.bench.prompts import read_prompts
    from spectre.bench.results import load_results
    from spectre.bench.workloads import built_in
    from spectre.cli import bench_runs
    from spectre.planner.prices import Prices
    from spectre.planner.profile import load_profile

    given, draft_models = context.meta[_GIVEN], list(dict.fromkeys(draft_model or ()))
    if not all(map(_names_a_server, context.meta[POSSIBLE_KEYS])):
        raise SetupError(
            "--api-key takes one key, and a word after it names no known host. "
            "If it is a server, write it as http://HOST:PORT"
        )
    if show:
        _refuse_unused(given.keys() - {"show"}, "with --show")
        return bench_runs.show(load_results(show))
    if log:
        _refuse_unused(given.keys() - {*_ONLY_FOR_A_LOG, *_ALSO_FOR_A_LOG}, "with --log")
        if not model:
            raise SetupError("--log needs --model, for the target's tokenizer and chat template")
    else:
        _refuse_unused(given.keys() & _ONLY_FOR_A_LOG, "without --log")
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
    for each in policy or ():
        parse_policy(each)
    target_words, drafter_words = split_flags(target_flags), split_flags(drafter_flags)
    _refuse_own_settings("--target-flags", target_words, _SET_FOR_TARGET)
    _refuse_own_settings("--drafter-flags", drafter_words, _SET_FOR_DRAFTER)
    servers = _named(urls or [])
    keys = _server_keys(server_api_key or [], [*servers, *[NATIVE] * bool(native_url)], given)
    setup = {"command": _command(given), "target": model or "", "drafter": ", ".join(draft_models)}
    setup |= servers | {"target's flags": without_secrets(target_flags)}
    setup |= {"drafter's flags": without_secrets(drafter_flags)}
    setup = {name: value for name, value in setup.items() if value}

    if log and model:
        times = load_profile(step_times)
        if target_step_ms:
            times.target = times.target.stretched(target_step_ms / 1000)
            times.description += f"; the target's scaled to {target_step_ms:g} ms"
        drafters = [_settings(each, drafter_words) for each in draft_models]
        return bench_runs.score_log(
            read_prompts(log, answers=True), requests or LOG_RECORDS,
            _settings(model, target_words), drafters, sorted(set(drafts or LOG_DRAFTS)),
            times, setup, out,
        )  # fmt: skip

    loads = [Arrivals("concurrency", each) for each in concurrency or ()]
    loads += [Arrivals("rate", each) for each in rate or ()]
    loads += [Arrivals("replay", replay)] if replay else []
    options: dict[str, Any] = {"max_tokens": max_tokens}
    options |= {"temperature": temperature} if temperature is not None else {}
    options |= {"ignore_eos": True} if ignore_eos else {}
    # With a seed, every drafter meets the same answers at any temperature.
    options |= {"seed": 0} if model else {}
    benchmark = Benchmark(
        read_prompts(prompts, time_unit) if prompts else built_in(workload or "chat"),
        list(dict.fromkeys(loads)) or [Arrivals("concurrency", 1)],
        requests, options, repeats,
        Prices(target_price, drafter_price, target_gpus, 0 if private else drafter_gpus),
        servers, [], native_rate, native_url, served_model_name, api_key, keys,
    )  # fmt: skip
    hardware = f"the servers' is not known. The requests came from {this_cpu()}"
    if model:
        from spectre.bench import candidates

        target = _settings(model, target_words)
        pairs = candidates.pairs_to_compare(
            target, draft_models, target_words, drafter_words, private=private
        )
        if (native_rate or drafter_flags) and not any(pair.remote_model for pair in pairs):
            raise SetupError("A draft head has no server to take --native-rate or --drafter-flags")
        # With no drafter, the policies are the lookups' own, and lookups need `auto`.
        policies = (policy or POLICIES) if len(pairs) > 1 else [*(policy or ()), "auto"]
        benchmark.variants = variants_of(pairs, list(dict.fromkeys(policies)))
        hardware = candidates.hardware(target.device)
    source = prompts.name if prompts else f"Spectre's {workload or 'chat'} workload"
    setup["prompts"] = f"{len(benchmark.prompts)} from {source}"
    setup["requests"] = ", ".join(f"{name} {value}" for name, value in options.items())
    setup["repeats"] = str(repeats)
    return bench_runs.measure(benchmark, setup, hardware, out)


def _refuse_unused(names: set[str], where: str) -> None:
    if names:
        what = "A URL" if (name := min(names)) == "urls" else flag(name)
        raise SetupError(f"{what} has no effect {where}")


def _refuse_own_settings(option: str, words: list[str], own: tuple[str, ...]) -> None:
    for entry in read_command_line(words).entries:
        if entry.name in own:
            raise SetupError(f"{option} cannot have {flag(entry.name)}, which `spectre bench` sets")


def _settings(model: str, words: list[str]) -> Settings:
    """As the server will read them, which gets none of this shell's SPECTRE_* variables."""
    line = read_command_line(words)
    entries = [*(read_file(Path(line.config)) if line.config else []), *line.entries]
    entries.append(Entry("model", Takes.WORD, model, "--model"))
    whole = {entry.name: entry for entry in entries if not entry.inside}
    return interpret(Given(whole, [], []), variables={})[0]


def _server_keys(pairs: list[str], names: list[str], given: dict[str, Any]) -> dict[str, str]:
    """No error here quotes its input, any part of which may be a key."""
    keys = {}
    for name, _, key in (pair.partition("=") for pair in pairs):
        # The variable may hold the keys of servers that this run leaves out.
        is_known = name in names or "server_api_key" not in given
        if not is_known or name in keys or not re.fullmatch(r"[ -~]+", key):
            raise SetupError(
                "--server-api-key takes NAME=KEY, once for a server, with a key in printable "
                f"ASCII. The servers' names are: {', '.join(map(ascii, names)) or 'none'}"
            )
        keys[name] = key
    return keys


def _command(given: dict[str, Any]) -> str:
    """The command line, with no key in it."""
    from spectre.bench.pair import without_secrets

    words = ["spectre", "bench", *given.get("urls", ())]
    for name, value in given.items():
        if name == "urls":
            continue
        for each in value if isinstance(value, list) else [value]:
            if name.endswith("api_key"):
                words += [flag(name), "***"]
            elif name.endswith("_flags"):
                words.append(f"{flag(name)}={without_secrets(each)}")
            else:
                words += [flag(name)] if each is True else [flag(name), each]
    return shlex.join(words)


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
