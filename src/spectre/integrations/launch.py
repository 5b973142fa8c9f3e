"""`spectre serve --engine vllm|sglang`: from Spectre's settings to the engine's command line."""

import json
import logging
import math
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

from spectre.errors import SetupError
from spectre.integrations import key_salts, sglang, vllm
from spectre.integrations.options import OPTIONS, chosen, options_of
from spectre.integrations.versions import check_installed
from spectre.settings import Settings, flag

log = logging.getLogger(__name__)


class JsonList(str):
    """An engine's flag that takes all of a setting's values as one JSON list."""


class Switch(NamedTuple):
    """An engine's flags for a setting that is true or false. One that it lacks is its default."""

    on: str = ""
    off: str = ""


EQUIVALENTS: dict[str, dict[str, str | Switch]] = {
    "vllm": {
        "allow_credentials": Switch("--allow-credentials", "--no-allow-credentials"),
        "allowed_headers": JsonList("--allowed-headers"),
        "allowed_methods": JsonList("--allowed-methods"),
        "allowed_origins": JsonList("--allowed-origins"),
        "api_key": "--api-key",
        "chat_template": "--chat-template",
        "default_chat_template_kwargs": "--default-chat-template-kwargs",
        "download_dir": "--download-dir",
        "dtype": "--dtype",
        "enable_prefix_caching": Switch("--enable-prefix-caching", "--no-enable-prefix-caching"),
        "enforce_eager": Switch("--enforce-eager", "--no-enforce-eager"),
        "generation_defaults": Switch("--generation-config auto", "--generation-config vllm"),
        "gpu_memory_utilization": "--gpu-memory-utilization",
        "kv_cache_dtype": "--kv-cache-dtype",
        "kv_cache_memory_bytes": "--kv-cache-memory-bytes",
        "log_level": "--log-level",
        "max_model_len": "--max-model-len",
        "max_num_batched_tokens": "--max-num-batched-tokens",
        "max_num_queued_reqs": "--max-num-queued-reqs",
        "max_num_queued_tokens": "--max-num-queued-tokens",
        "max_num_seqs": "--max-num-seqs",
        "quantization": "--quantization",
        "revision": "--revision",
        "seed": "--seed",
        "served_model_name": "--served-model-name",
        "shutdown_timeout": "--shutdown-timeout",
        "ssl_ca_certs": "--ssl-ca-certs",
        "ssl_cert_reqs": "--ssl-cert-reqs",
        "ssl_certfile": "--ssl-certfile",
        "ssl_ciphers": "--ssl-ciphers",
        "ssl_keyfile": "--ssl-keyfile",
        "tokenizer": "--tokenizer",
        "tokenizer_revision": "--tokenizer-revision",
    },
    "sglang": {
        "api_key": "--api-key",
        "device": "--device",
        "download_dir": "--download-dir",
        "dtype": "--dtype",
        "enable_prefix_caching": Switch(off="--disable-radix-cache"),
        "enforce_eager": Switch(on="--disable-decode-cuda-graph --disable-prefill-cuda-graph"),
        "generation_defaults": Switch("--sampling-defaults model", "--sampling-defaults openai"),
        "gpu_memory_utilization": "--mem-fraction-static",
        "max_model_len": "--context-length",
        "max_num_batched_tokens": "--chunked-prefill-size",
        "max_num_seqs": "--max-running-requests",
        "revision": "--revision",
        "seed": "--random-seed",
        "served_model_name": "--served-model-name",
        "tokenizer": "--tokenizer-path",
    },
}
# `command_for` passes these on itself.
_OURS = {"engine", "hf_token", "host", "port", "num_speculative_tokens", *OPTIONS}
_INSTEAD = {
    "lookup_history_tokens": "its scheduler cannot tell one API key's requests from another's",
    "lend": "lend a running server with `spectre bridge`",
    "draft_model": "give the engine's own speculative flags, or lend that model as a --drafter",
}


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def honours(engine: str, name: str) -> bool:
    return name in _OURS or name in EQUIVALENTS[engine]


def command_for(settings: Settings, engine_flags: Sequence[str]) -> Command:
    engine = settings.engine
    # As a variable, the token reaches every download of every process that the engine starts.
    environment = {"HF_TOKEN": settings.hf_token} if settings.hf_token else {}
    arguments = [engine, "serve", settings.model, "--host", settings.host]
    arguments += ["--port", str(settings.port), *_equivalents(settings)]
    if settings.speculates:
        options, depth = options_of(settings), settings.num_speculative_tokens
        if engine == "vllm":
            options |= {"num_speculative_tokens": depth} if depth else {}
            environment[vllm.OPTIONS_VARIABLE] = json.dumps(options)
        else:
            environment[sglang.OPTIONS_VARIABLE] = json.dumps(options)
            if not any(given.startswith("--speculative-algo") for given in engine_flags):
                arguments += ["--speculative-algorithm", sglang.ALGORITHM]
            if depth:
                arguments += ["--speculative-num-draft-tokens", str(depth + 1)]
    if engine == "sglang":
        arguments.append("--enable-metrics")
    elif len(settings.api_key) > 1:
        arguments += ["--middleware", f"{key_salts.__name__}.KeySalts"]
        environment[key_salts.SECRET_VARIABLE] = secrets.token_hex()
    return Command([*arguments, *engine_flags], environment)


def _equivalents(settings: Settings) -> list[str]:
    engine, arguments = settings.engine, []
    for name, value in chosen(settings).items():
        left_to_engine = value in (None, ()) or (name, value) == ("device", "auto")
        if name in _OURS or left_to_engine:
            continue
        if name in EQUIVALENTS[engine]:
            arguments += _translate(engine, name, value)
            continue
        instead = _INSTEAD.get(name, f"pass {engine}'s own flags after `--`")
        problem = f"--engine {engine} cannot honour {flag(name)}: {instead}"
        if value != getattr(type(settings), name):
            raise SetupError(problem)
        # A settings file that spells out Spectre's defaults should serve for every engine.
        log.warning("%s", problem)
    return arguments


def _translate(engine: str, name: str, value: Any) -> list[str]:
    equivalent = EQUIVALENTS[engine][name]
    if isinstance(equivalent, Switch):
        return (equivalent.on if value else equivalent.off).split()
    if isinstance(equivalent, JsonList):
        return [equivalent, json.dumps(value)]
    if isinstance(value, tuple):
        return _several(engine, name, equivalent, value)
    if name == "shutdown_timeout":
        value = math.ceil(value)  # vLLM takes only whole seconds
    if name == "log_level":
        value = value.upper()
    if name == "device" and ":" in value:  # SGLang would drop the number without a word
        kind, _, number = value.partition(":")
        return [equivalent, kind, "--base-gpu-id", number]
    return [equivalent, str(value)]


def _several(engine: str, name: str, equivalent: str, values: tuple[str, ...]) -> list[str]:
    """No error here may quote a value, because it may be a key."""
    if engine == "sglang" and len(values) > 1:
        raise SetupError(f"--engine sglang takes only one {flag(name)}")
    if not any(value.startswith("-") for value in values):
        return [equivalent, *values]
    # The engine would take such a value for a flag, and print it in its complaint.
    if len(values) > 1:
        raise SetupError(f"--engine {engine} cannot take several {flag(name)} if one starts with -")
    return [f"{equivalent}={values[0]}"]


def launch(settings: Settings, engine_flags: Sequence[str]) -> None:
    """This process becomes the engine's, so signals and the exit status are the engine's own.

    Nothing may have imported prometheus_client yet. It decides at its first import whether
    processes share their metrics, from a variable that is set only here or by the engine.
    """
    command = command_for(settings, engine_flags)
    check_installed(settings.engine)  # the plugin, if it is used, checks the interfaces
    (script,) = metadata.entry_points(group="console_scripts", name=settings.engine)
    sys.argv = command.arguments
    os.environ.update(command.environment)
    if settings.engine == "vllm" and settings.speculates:
        # The plugin's metrics come from another process than the one that serves /metrics, and
        # reach it through this folder. SGLang makes such a folder itself.
        with tempfile.TemporaryDirectory(prefix="spectre-metrics-") as folder:
            os.environ.setdefault("PROMETHEUS_MULTIPROC_DIR", folder)
            script.load()()
    else:
        script.load()()
