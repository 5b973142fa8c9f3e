import json
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

import pytest

from spectre.errors import SetupError
from spectre.integrations import sglang, versions, vllm
from spectre.integrations.launch import command_for
from spectre.integrations.options import settings_from
from spectre.settings import Settings, option

DRAFTER = "tcp://127.0.0.1:7100"
BORROWING = {"drafter": (DRAFTER, "ipc:///run/b"), "policy": "hybrid", "breaker_misses": 9}


def after(arguments, flag):
    return arguments[arguments.index(flag) + 1]


def test_the_plugins_read_back_the_settings_that_the_launcher_gave():
    expected = Settings("m", num_speculative_tokens=5, **BORROWING)
    arguments, _ = command_for(
        Settings("m", engine="vllm", num_speculative_tokens=5, **BORROWING), []
    )
    config = json.loads(after(arguments, "--speculative-config"))
    depth = config["num_speculative_tokens"]
    assert settings_from(config["speculator_options"], "m", depth) == expected

    settings = Settings("m", engine="sglang", num_speculative_tokens=5, **BORROWING)
    arguments, environment = command_for(settings, [])
    depth = int(after(arguments, "--speculative-num-draft-tokens")) - 1
    assert settings_from(json.loads(environment[sglang.OPTIONS_VARIABLE]), "m", depth) == expected


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", "--max-model-len 512 --no-enable-prefix-caching"),
        ("sglang", "--context-length 512 --disable-radix-cache --enable-metrics"),
    ],
)
@pytest.mark.parametrize("plain", [{}, {"drafter": (DRAFTER,), "policy": "off"}], ids=str)
def test_with_nothing_to_borrow_the_engine_gets_only_its_own_flags(engine, expected, plain):
    settings = Settings("m", engine=engine, max_model_len=512, enable_prefix_caching=False, **plain)
    line = f"{engine} serve m --host 127.0.0.1 --port 8000 {expected} -x 2"
    assert command_for(settings, ["-x", "2"]) == (line.split(), {})


@dataclass(frozen=True)
class Later(Settings):
    novelty: int = option(0, "Server", "A setting that the launcher has never heard of.")


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        (Settings("m", engine="vllm", lend=DRAFTER), [], "--lend: .*spectre bridge"),
        (Settings("m", engine="vllm", draft_model="d"), [], "--draft-model"),
        (Settings("m", engine="sglang", kv_cache_memory_bytes=9), [], "--kv-cache-memory-bytes"),
        (Later("m", engine="vllm", novelty=1), [], "cannot honour --novelty"),
        (Settings("m", engine="vllm", **BORROWING), ["--speculative_config={}"], "with --drafter"),
        (
            Settings("m", engine="sglang", **BORROWING),
            ["--speculative-algorithm"],
            "with --drafter",
        ),
    ],
)
def test_what_an_engine_cannot_honour_is_refused_by_name(settings, flags, cause):
    with pytest.raises(SetupError, match=cause):
        command_for(settings, flags)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([DRAFTER], "must be a JSON object"),
        ({}, "need a drafter"),
        ({"drafter": DRAFTER, "policy": "off"}, "other than off"),
        ({"drafters": DRAFTER}, "no option 'drafters'; it has drafter"),
        ({"drafter": DRAFTER, "policy": "fast"}, "'policy' is wrong"),
        ({"drafter": DRAFTER, "link_insecure": "no"}, "'link_insecure' is wrong"),
        ({"drafter": DRAFTER, "draft_context_keep": 2}, "--draft-context-keep"),
        ({"drafter": "tcp://drafters.example:7100"}, "beyond loopback"),
        ({"drafter": DRAFTER, "link_key": "no-such.key"}, "Cannot read the key file"),
    ],
    ids=str,
)
def test_a_mistake_in_an_engines_own_command_line_names_its_cause(options, cause):
    with pytest.raises(SetupError, match=cause):
        settings_from(options, "m", 3)


@pytest.mark.parametrize(("found", "passes"), [("0.35.2+cpu", 1), ("0.36.0", 0), ("0.350.0", 0)])
def test_only_the_tested_release_of_an_engine_is_taken(monkeypatch, found, passes):
    monkeypatch.setattr(metadata, "version", lambda _: found)
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", *vllm.FLAGS])
    if passes:
        vllm.register()
    else:
        with pytest.raises(SetupError, match=f"tested with vllm 0.35, and this is {found}"):
            vllm.register()


def test_sglang_stops_at_an_untested_release_only_if_spectre_was_asked_for(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "2.0.0")
    sglang.register()
    monkeypatch.setenv(sglang.OPTIONS_VARIABLE, "{}")
    with pytest.raises(SystemExit, match=f"tested with sglang {versions.TESTED['sglang']}"):
        sglang.register()


def test_a_plugin_that_was_not_asked_for_loads_no_library_and_sets_no_variable():
    script = """if True:
        import os, sys
        from spectre.integrations import sglang, vllm
        before = dict(os.environ)
        sglang.register(), vllm.register()
        loaded = {"msgspec", "numpy", "prometheus_client", "torch", "zmq"} & set(sys.modules)
        sys.exit(str(loaded) if loaded or before != dict(os.environ) else 0)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_command_passes_on_what_follows_two_dashes_and_says_what_to_install():
    command = [sys.executable, "-m", "spectre", "serve", "m", "--engine", "vllm", "--", "-tp", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "pip install 'vllm==0.35.*'" in result.stderr
    assert "Traceback" not in result.stderr
