import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from spectre.cli.flags import SettingsCommand, reference, with_settings
from spectre.errors import SetupError
from spectre.settings import Settings


def parsed(*arguments, **env):
    app, seen = typer.Typer(), []
    app.command(cls=SettingsCommand)(with_settings(lambda settings, _: seen.append(settings)))
    assert CliRunner().invoke(app, arguments, env=env, catch_exceptions=False).exit_code == 0
    return seen[0]


def test_flags_become_settings():
    assert parsed("m") == Settings("m", host="127.0.0.1", policy="auto")
    flags = "--drafter a --drafter b --no-enable-prefix-caching --num-speculative-tokens 5"
    assert parsed("m", *flags.split()) == Settings(
        "m", drafter=("a", "b"), enable_prefix_caching=False, num_speculative_tokens=5
    )


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "flags.md").read_text() == reference()


def test_flags_override_the_environment_which_overrides_the_file(tmp_path):
    (config := tmp_path / "spectre.yaml").write_text(
        "\ufeffversion: 1\r\nmodel: m\r\nport: 1\nhost: a\nmax-num-seqs: 3\npolicy: off\nlend:\n"
        "api_key: 0123\ndrafter: [x, y]\nenable-prefix-caching: no\ndraft-context-keep: 0.5\n"
    )
    env = {"SPECTRE_PORT": "2", "SPECTRE_HOST": "b", "SPECTRE_SERVED_MODEL_NAME": "c, d"}
    expected = Settings(
        "m", "b", 8000, ("c", "d"), ("0123",), max_num_seqs=3, policy="off", drafter=("x", "y"),
        enable_prefix_caching=False, draft_context_keep="0.5",
    )  # fmt: skip
    assert parsed("--config", str(config), "--port", "8000", **env) == expected
    assert parsed("--port", "8000", SPECTRE_CONFIG=str(config), **env) == expected


def test_what_was_given_is_recorded_even_at_its_default(tmp_path):
    (config := tmp_path / "spectre.yaml").write_text("max-num-seqs: 256\nlend:\n")
    settings = parsed("m", "--config", str(config), "--port", "8000", SPECTRE_DTYPE="auto")
    assert settings.given == {"model", "max_num_seqs", "port", "dtype"}
    with pytest.raises(SetupError, match="not a setting"):
        parsed("m", SPECTRE_GIVEN="port")


def test_the_variables_of_kubernetes_services_are_not_settings():
    env = {}
    for service in ("SPECTRE", "SPECTRE_DRAFTER"):
        env |= {f"{service}_PORT{end}": "tcp://10.0.0.1:80" for end in ("", "_80_TCP")}
        ends = ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP_PORT")
        env |= {f"{service}_{end}": "80" for end in ends}
    assert parsed("m", **env) == Settings("m")


@pytest.mark.parametrize(
    ("text", "env", "cause"),
    [
        ("prot: 1", {}, "line 1: 'prot' is not a setting. Did you mean port"),
        ("port: 1\nport: 2", {}, "line 2: port is set twice"),
        ("port: many", {}, "port: .* valid integer"),
        ("port: 0", {}, "--port must be from 1"),
        ("policy: fast", {}, "policy: .*'hybrid'"),
        ("host: [a]", {}, "host: .* string"),
        ("engine:\n  dtype: auto", {}, "line 2: settings do not nest"),
        ("drafter: &a [*a]", {}, "do not nest"),
        ("version: 2", {}, "only version 1"),
        ("- port", {}, "must hold settings"),
        ('api-key: "hunter2', {}, "line 1: not valid YAML"),
        ("api-key: hunter2 é", {}, "--api-key must be printable ASCII"),
        ("api-key:", {}, "api-key is empty"),
        ("api-key: []", {}, "api-key is empty"),
        ("api-key: #hunter2", {}, "api-key is empty"),
        ("api-key: ${hunter2}", {}, "nothing expanded"),
        ("api-key: $VLLM_API_KEY", {"VLLM_API_KEY": "hunter2"}, "nothing expanded"),
        ("", {"SPECTRE_API_KEY": "$(hunter2)"}, "nothing expanded"),
        ("", {"VLLM_API_KEY": ""}, "VLLM_API_KEY must be .* not empty"),
        ("api-key: *hunter2", {}, "not valid YAML: found undefined alias"),
        ("{api-key=hunter2}", {}, "'api-key' is not a setting"),
        ("metrics-prefix: a-b", {}, "--metrics-prefix"),
        (None, {}, "Cannot read the config file"),
        ("", {"SPECTRE_APIKEY": "hunter2"}, "Did you mean SPECTRE_API_KEY"),
        ("", {"SPECTRE_API_KEY": ""}, "not empty"),
        ("", {"SPECTRE_ENFORCE_EAGER": "maybe"}, "SPECTRE_ENFORCE_EAGER: .* boolean"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, text, env, cause):
    config = tmp_path / "spectre.yaml"
    if text is not None:
        config.write_text(text)
    with pytest.raises(SetupError, match=cause) as caught:
        parsed("m", "--config", str(config), **env)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_be_in_any_encoding_of_yaml(tmp_path, encoding):
    (config := tmp_path / "spectre.yaml").write_text("model: é", encoding)
    assert parsed("--config", str(config)).model == "é"


@pytest.mark.parametrize(
    ("line", "text", "env", "model", "keys"),
    [
        ("m", "", {"VLLM_API_KEY": "a,b"}, "m", ("a,b",)),
        ("m --engine sglang", "", {"VLLM_API_KEY": "a"}, "m", ("a",)),
        ("m", "api-key: b", {"VLLM_API_KEY": "a"}, "m", ("b",)),
        ("m", "api-key:", {"VLLM_API_KEY": "a"}, "m", ("a",)),
        ("m", "api-key:", {"SPECTRE_API_KEY": "a"}, "m", ("a",)),
        ("m", "", {"SPECTRE_API_KEY": "a_PORT=tcp://b"}, "m", ("a_PORT=tcp://b",)),
        ("m --api-key a b", "", {}, "m", ("a", "b")),
        ("--api-key a b/c --port 1 m", "", {}, "m", ("a", "b/c")),
        ("--api-key a m", "", {}, "m", ("a",)),
        ("--api-key a b m -- --flag word", "", {}, "m", ("a", "b")),
        ("--api-key a b", "model: m", {}, "m", ("a", "b")),
        ("--api-key a other/model", "model: m", {}, "other/model", ("a",)),
        ("--api-key a -- --flag word", "model: m", {}, "m", ("a",)),
    ],
)
def test_keys_come_from_wherever_vllm_takes_them(tmp_path, line, text, env, model, keys):
    (config := tmp_path / "spectre.yaml").write_text(text)
    settings = parsed("--config", str(config), *line.split(), **env)
    assert (settings.model, settings.api_key, "api_key" in settings.given) == (model, keys, True)
    assert "api_key=" not in repr(settings)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve m --api-key a hunter2 --port 0", "--port must be"),
        ("serve m --api-key=a hunter2", "Unexpected word after the model"),
        ("serve m -- --api-key=hunter2", "Unexpected '--api-key'"),
        ("bridge http://127.0.0.1:1 --tokenizer m --lend x --server-api-key a hunter2", "one URL"),
        ("bridge --tokenizer m --lend x --server-api-key a hunter2", "not a server's URL"),
    ],
)
def test_no_error_prints_a_key(line, cause):
    code, error = run(line)
    assert (code, cause in error, "hunter2" in error) == (1, True, False), error


def test_an_open_server_and_flags_with_no_effect_are_warned_of():
    line = "serve m --host 0.0.0.0 --breaker-misses 5 --lend-kv-share 0.5 -- --stop-here"
    _, log = run(line)
    assert "There is no --api-key" in log
    assert "--breaker-misses has no effect without --drafter or --draft-model" in log
    assert "--lend-kv-share has no effect without --lend" in log
    line = "serve m --host 0.0.0.0 --api-key a --num-speculative-tokens 5"
    assert "WARNING" not in run(f"{line} -- --stop-here")[1]
    line += " --no-lookup --no-checkpoint-head"
    assert "--num-speculative-tokens has no effect" in run(f"{line} -- --stop-here")[1]


def run(line):
    command = [sys.executable, "-m", "spectre", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    "flags, status",
    [
        ("--nope", 2),
        ("--port", 2),
        ("--port x", 2),
        ("--engine x", 2),
        ("--max-model-len x", 2),
        ("--port 99999", 1),
    ],
)
def test_a_flag_that_cannot_be_read_exits_with_two_as_in_the_first_release(flags, status):
    code, output = run(f"serve m {flags}")
    assert (code, flags.split()[0] in output) == (status, True)


def test_a_variable_that_cannot_be_read_exits_with_one(monkeypatch):
    monkeypatch.setenv("SPECTRE_PORT", "x")
    code, output = run("serve m")
    assert (code, "SPECTRE_PORT" in output) == (1, True)


def test_a_model_is_required():
    with pytest.raises(SetupError, match="Name a model"):
        parsed()


def test_the_command_imports_nothing_heavy():
    code = "import sys, spectre.cli; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
