import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from spectre.errors import SetupError
from spectre.integrations import sglang, vllm
from spectre.integrations.launch import command_for
from spectre.integrations.options import settings_from
from spectre.settings import Settings, option

DRAFTER = "tcp://127.0.0.1:7100"
BORROWING = {"drafter": (DRAFTER, "ipc:///run/b"), "policy": "hybrid", "breaker_misses": 9}


def after(arguments, flag):
    return arguments[arguments.index(flag) + 1]


def test_the_plugins_read_back_the_settings_that_the_launcher_gave():
    expected = Settings("m", num_speculative_tokens=5, **BORROWING)
    settings = Settings("m", engine="vllm", num_speculative_tokens=5, **BORROWING)
    options = json.loads(command_for(settings, []).environment[vllm.OPTIONS_VARIABLE])
    depth = options.pop("num_speculative_tokens")
    assert settings_from(options, "m", depth) == expected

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


def test_lookups_alone_load_the_plugin_if_they_are_asked_for():
    _, environment = command_for(Settings("m", engine="vllm", given=frozenset({"lookup"})), [])
    options = json.loads(environment[vllm.OPTIONS_VARIABLE])
    assert settings_from(options, "m", 4).speculates
    with pytest.raises(SetupError, match="cannot tell one API key"):
        command_for(Settings("m", engine="vllm", lookup_history_tokens=1000), [])


@pytest.mark.parametrize(
    ("engine", "flags"),
    [("vllm", ["-sc", '{"method": "mtp"}']), ("sglang", ["--speculative-algorithm", "NEXTN"])],
)
def test_an_operators_own_speculator_is_passed_on_as_it_is(engine, flags):
    arguments, environment = command_for(Settings("m", engine=engine, **BORROWING), flags)
    assert [each for each in arguments[7:] if each != "--enable-metrics"] == flags
    [options] = environment.values()
    assert json.loads(options)["policy"] == "hybrid"


def own_flags(engine, **given):
    """What the engine is told beyond its address, when these settings are given."""
    arguments, _ = command_for(Settings("m", engine=engine, **given, given=frozenset(given)), [])
    return " ".join(arguments[7:]).removesuffix("--enable-metrics").strip()


@pytest.mark.parametrize(
    ("name", "value", "to_vllm", "to_sglang"),
    [
        ("max_num_seqs", 256, "--max-num-seqs 256", "--max-running-requests 256"),
        ("dtype", "auto", "--dtype auto", "--dtype auto"),
        (
            "gpu_memory_utilization",
            0.9,
            "--gpu-memory-utilization 0.9",
            "--mem-fraction-static 0.9",
        ),
        ("enable_prefix_caching", True, "--enable-prefix-caching", ""),
        ("enforce_eager", False, "--no-enforce-eager", ""),
        ("generation_defaults", True, "--generation-config auto", "--sampling-defaults model"),
        ("device", "auto", "", ""),
        ("max_model_len", None, "", ""),
    ],
)
def test_a_flag_that_equals_spectres_default_is_passed_on(name, value, to_vllm, to_sglang, caplog):
    assert getattr(Settings("m"), name) == value
    assert own_flags("vllm", **{name: value}) == to_vllm
    assert own_flags("sglang", **{name: value}) == to_sglang
    assert not caplog.text


def test_a_default_that_an_engine_has_no_flag_for_is_not_dropped_silently(caplog):
    assert own_flags("vllm", shutdown_timeout=25.0) == "--shutdown-timeout 25"
    assert own_flags("sglang", shutdown_timeout=25.0) == ""
    assert "--engine sglang cannot honour --shutdown-timeout" in caplog.text


def test_no_part_of_a_value_is_lost():
    assert own_flags("vllm", gpu_memory_utilization=0.12345678).endswith(" 0.12345678")
    assert own_flags("vllm", shutdown_timeout=0.5) == "--shutdown-timeout 1"
    assert own_flags("sglang", device="cuda:3") == "--device cuda --base-gpu-id 3"
    salts = "--middleware spectre.integrations.key_salts.KeySalts"
    assert own_flags("vllm", api_key=("one", "two")) == f"--api-key one two {salts}"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_key_is_taken_for_a_flag_or_shown_in_an_error(engine):
    assert own_flags(engine, api_key=("-secret",)) == "--api-key=-secret"
    with pytest.raises(SetupError, match="--api-key") as caught:
        own_flags(engine, api_key=("secret", "-secret"))
    assert "secret" not in str(caught.value)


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


ENGINE_DOUBLE = """
import json, os, sys

def main():
    early = "prometheus_client" in sys.modules
    shared = os.path.isdir(os.environ["PROMETHEUS_MULTIPROC_DIR"])
    print(json.dumps([sys.argv, early, shared]))
"""


def test_the_engine_starts_with_the_given_flags_and_is_first_to_import_prometheus(tmp_path):
    (tmp_path / "engine_double.py").write_text(ENGINE_DOUBLE)
    (package := tmp_path / "vllm-0.35.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    (package / "entry_points.txt").write_text("[console_scripts]\nvllm = engine_double:main\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "spectre", "serve", "m", "--engine", "vllm"]
    command += ["--drafter", DRAFTER, "--max-num-seqs", "256"]
    environment = os.environ | {"PYTHONPATH": path, "SPECTRE_GPU_MEMORY_UTILIZATION": "0.9"}
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    arguments, imported_early, shares_metrics = json.loads(done.stdout)
    assert after(arguments, "--max-num-seqs") == "256"
    assert after(arguments, "--gpu-memory-utilization") == "0.9"
    assert (imported_early, shares_metrics) == (False, True)
