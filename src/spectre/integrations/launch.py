"""`spectre serve --engine vllm|sglang`: from Spectre's settings to the engine's command line."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from spectre.errors import SetupError
from spectre.integrations import sglang, vllm
from spectre.integrations.options import OPTIONS, changed, options_of
from spectre.integrations.versions import check_version
from spectre.settings import Settings, flag

# Each engine's flag for a setting. A switch is passed when the setting is not at its default.
EQUIVALENTS = {
    "vllm": {
        "api_key": "--api-key",
        "dtype": "--dtype",
        "enable_prefix_caching": "--no-enable-prefix-caching",
        "enforce_eager": "--enforce-eager",
        "generation_defaults": "--generation-config vllm",
        "gpu_memory_utilization": "--gpu-memory-utilization",
        "kv_cache_memory_bytes": "--kv-cache-memory-bytes",
        "max_model_len": "--max-model-len",
        "max_num_batched_tokens": "--max-num-batched-tokens",
        "max_num_queued_reqs": "--max-num-queued-reqs",
        "max_num_queued_tokens": "--max-num-queued-tokens",
        "max_num_seqs": "--max-num-seqs",
        "served_model_name": "--served-model-name",
        "shutdown_timeout": "--shutdown-timeout",
    },
    "sglang": {
        "api_key": "--api-key",
        "device": "--device",
        "dtype": "--dtype",
        "enable_prefix_caching": "--disable-radix-cache",
        "enforce_eager": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
        "generation_defaults": "--sampling-defaults openai",
        "gpu_memory_utilization": "--mem-fraction-static",
        "max_model_len": "--context-length",
        "max_num_batched_tokens": "--chunked-prefill-size",
        "max_num_seqs": "--max-running-requests",
        "served_model_name": "--served-model-name",
    },
}
_OURS = {"engine", "host", "port", "num_speculative_tokens", *OPTIONS}
_INSTEAD = {
    "lend": "lend a running server with `spectre bridge`",
    "draft_model": "start the small model with --lend, and pass --drafter",
}
_SPECULATIVE = ("--speculative-config", "-sc", "--spec-", "--speculative-algo", "--scheduler-cls")


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def command_for(settings: Settings, engine_flags: Sequence[str]) -> Command:
    engine, environment = settings.engine, {}
    arguments = [engine, "serve", settings.model, "--host", settings.host]
    arguments += ["--port", str(settings.port), *_equivalents(settings)]
    if settings.borrows:
        for given in engine_flags:
            if given.replace("_", "-").startswith(_SPECULATIVE):
                raise SetupError(f"{given.partition('=')[0]} cannot be used with --drafter")
        if engine == "vllm":
            config = {
                "method": vllm.METHOD,
                "num_speculative_tokens": settings.depth,
                "speculator_options": options_of(settings),
            }
            arguments += ["--speculative-config", json.dumps(config), *vllm.FLAGS]
        else:
            environment[sglang.OPTIONS_VARIABLE] = json.dumps(options_of(settings))
            arguments += ["--speculative-algorithm", sglang.ALGORITHM]
            if depth := settings.num_speculative_tokens:
                arguments += ["--speculative-num-draft-tokens", str(depth + 1)]
    if engine == "sglang":
        arguments.append("--enable-metrics")
    return Command([*arguments, *engine_flags], environment)


def _equivalents(settings: Settings) -> list[str]:
    arguments, known = [], EQUIVALENTS[settings.engine]
    for name, value in changed(settings).items():
        if name in _OURS:
            continue
        if name not in known:
            instead = _INSTEAD.get(name, f"pass {settings.engine}'s own flags after `--`")
            raise SetupError(f"--engine {settings.engine} cannot honour {flag(name)}: {instead}")
        if settings.engine == "sglang" and isinstance(value, tuple) and len(value) > 1:
            raise SetupError(f"--engine sglang takes only one {flag(name)}")
        arguments += [*known[name].split(), *_words(value)]
    return arguments


def _words(value: object) -> list[str]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, bool):
        return []
    return [f"{value:g}" if isinstance(value, float) else str(value)]


def launch(settings: Settings, engine_flags: Sequence[str]) -> None:
    """This process becomes the engine's, so signals and the exit status are the engine's own."""
    command = command_for(settings, engine_flags)
    check_version(settings.engine)
    (script,) = metadata.entry_points(group="console_scripts", name=settings.engine)
    sys.argv = command.arguments
    os.environ.update(command.environment)
    # It decides when first imported whether processes share metrics, and the engine must say.
    for name in [name for name in sys.modules if name.partition(".")[0] == "prometheus_client"]:
        del sys.modules[name]
    if settings.engine == "vllm" and settings.borrows:
        # vLLM's /metrics shows its other processes' only through this folder; SGLang makes its own.
        with tempfile.TemporaryDirectory(prefix="spectre-metrics-") as folder:
            os.environ.setdefault("PROMETHEUS_MULTIPROC_DIR", folder)
            script.load()()
    else:
        script.load()()
