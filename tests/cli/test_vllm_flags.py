"""vLLM's command lines and settings files: what they mean here, and what is passed on to vLLM."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from typer.testing import CliRunner

from benchmarks.rigs.stock import ENVIRONMENTS, program
from spectre.cli import app
from spectre.cli.inputs.entries import FIELDS
from spectre.cli.inputs.meaning import interpret
from spectre.cli.inputs.merge import gather
from spectre.cli.inputs.names import find
from spectre.cli.inputs.vllm_command import vllm_command
from spectre.cli.inputs.vllm_table import ALIKE, ROWS
from spectre.errors import SetupError
from spectre.integrations.launch import command_for
from spectre.settings import Settings, flag
from tests.cli.vllm_lines import MTP, NEEDING_VLLM, STARTING, after, as_a_shell_runs, filled
from tests.support.heads import saved_pair

DRAFTER = "tcp://127.0.0.1:7100"


def read(line):
    return interpret(gather(shlex.split(line) if isinstance(line, str) else line))


def refusal(line):
    words = shlex.split(line) if isinstance(line, str) else line
    with pytest.raises(SetupError) as caught:
        CliRunner().invoke(app, ["serve", *words], catch_exceptions=False)
    return str(caught.value)


def to_vllm(line):
    settings, leftovers = read(line)
    assert (settings.engine, leftovers.need_vllm) == ("vllm", [])
    return command_for(settings, leftovers.vllm_flags + leftovers.given.engine_words)


def following(message, folder, **variables):
    """What vLLM is given when a shell runs the command in this message."""
    arguments, left = as_a_shell_runs(message, folder, **variables)
    with mock.patch.dict(os.environ, left, clear=True):
        return to_vllm(arguments)


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    """A refusal looks for the config of each model, and these are made up."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "config.yaml").write_text(text)
        return f"--config {path}"

    return write


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes -tp 1", {}),
        ("--reasoning-parser qwen3 --disable-log-requests --no-enable-log-requests -pp=1", {}),
        ("--tool-call-parser gemma4 --reasoning-parser gemma4", {}),
        ("--tool-call-parser qwen3_xml --reasoning-parser qwen3", {}),
        ("--language-model-only --limit-mm-per-prompt.image 0 --task generate", {}),
        ("--kv-cache-dtype fp8", {"kv_cache_dtype": "fp8"}),
        ("--kv-cache-dtype auto --enable-chunked-prefill --tensor-parallel 1", {}),
        ("--seed 42 --scheduling-policy priority", {"seed": 42}),
        ("-q fp8", {"quantization": "fp8"}),
        ("--dtype half", {"dtype": "float16"}),
        ("--dtype=float", {"dtype": "float32"}),
        ("--max_model_len 8k", {"max_model_len": 8000}),
        ("--max-model-len 8K", {"max_model_len": 8192}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len 9 --max-model-len -1", {}),
        ("--max-model-len Auto", {}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2 << 30}),
        ("--kv-cache-memory=2g", {"kv_cache_memory_bytes": 2 * 10**9}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--served-model-name a org/b", {"served_model_name": ("a", "org/b")}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enforce-eager --no-enforce_eager", {}),
        ("--generation-config vllm", {"generation_defaults": False}),
        ("--reasoning-parser none", {"split_reasoning": False}),
        ("--uvicorn-log-level critical", {"log_level": "error"}),
        ("--log-level DEBUG", {"log_level": "debug"}),
        ("--revision v_1.0 --download_dir=/a_b", {"revision": "v_1.0", "download_dir": "/a_b"}),
        ("--hf-token t --tokenizer o/t", {"hf_token": "t", "tokenizer": "o/t"}),
        ("--hf-token --port 1", {"port": 1}),
        (
            """--allowed-origins '["http://a", "https://b:1"]' --allowed-origins http://c""",
            {"allowed_origins": ("http://a", "https://b:1", "http://c")},
        ),
        (
            """--speculative-config '{"model": "d", "num-speculative-tokens": "5"}'""",
            {"draft_model": "d", "num_speculative_tokens": 5},
        ),
        ("-sc.method eagle3 -sc.model d", {"draft_model": "d"}),
        ("-sc.method dflash -sc.model d", {"draft_model": "d"}),
        (f"--no-checkpoint-head -sc {MTP}", {"num_speculative_tokens": 1}),
        ("--spec-tokens 4 -sc.model d", {"draft_model": "d", "num_speculative_tokens": 4}),
        ("--no-lookup --spec-method ngram --spec-tokens 2", {"num_speculative_tokens": 2}),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            {"default_chat_template_kwargs": '{"enable_thinking": false}'},
        ),
    ],
)
def test_vllms_spellings_and_values_become_settings(flags, expected):
    settings, leftovers = read(f"m {flags}")
    assert settings == Settings("m", **expected)
    assert leftovers.warnings == leftovers.need_vllm == leftovers.vllm_flags == []


@pytest.mark.parametrize(
    ("line", "model", "names", "keys"),
    [
        ("--model m --served-model-name a org/b", "m", ("a", "org/b"), ()),
        ("--served-model-name a m", "m", ("a",), ()),
        ("--served-model-name a m --api-key k l", "m", ("a",), ("k", "l")),
        ("--served-model-name a b --api-key k org/m", "org/m", ("a", "b"), ("k",)),
        ("--trust-remote-code m --api-key -k", "m", (), ("-k",)),
        ("--served-model-name a b -- m", "m", ("a", "b"), ()),
    ],
)
def test_the_model_is_found_among_lists(line, model, names, keys):
    assert read(line)[0] == Settings(model, served_model_name=names, api_key=keys)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("-O3", "-O has no effect"),
        ("--no-enable-chunked-prefill", "always chunked"),
        ("--enable-reasoning", "no effect any more"),
        ("--spec-method ngram -sc.prompt_lookup_max 4", "prompt_lookup_max has no effect"),
        ("--spec-method suffix --spec-tokens 32", "lowered to 16"),
    ],
)
def test_a_flag_with_no_effect_is_warned_of(flags, warning):
    [only] = read(f"m {flags}")[1].warnings
    assert warning in only


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensor-paralel-size 2", "Did you mean --tensor-parallel-size"),
        ("--ssl-keyfiles=hunter2", "Did you mean --ssl-keyfile"),
        ("--wings hunter2", "'--wings' is not a setting. `spectre serve --help`"),
        ("--max-num 1", "not a setting"),
        ("--lend-kv 1", "not a setting"),
        ("--port.a 1", "not a setting"),
        ("'--api-key hunter2'", "value must be apart"),
        ("--api-key a -hunter2", "repeat the flag"),
        ("--served-model-name --api-key hunter2", "--served-model-name needs a value"),
        ("--enforce-eager=true", "takes no value"),
        ("--model hunter2", "--model already names the model"),
        ("--max-model-len 1.5K", "--max-model-len must be a whole number, or a size"),
        ("--dtype double", "--dtype: .*'bfloat16'"),
        ("--speculative-config {method:ngram}", "must be a JSON object"),
        ("--spec-method draft_model", 'needs a "model"'),
        ("--spec-model d --spec-tokens many", "num_speculative_tokens must be a whole number"),
        ("--limit-mm-per-prompt image=10", "must be a JSON object"),
        ("--default-chat-template-kwargs [1]", "must be a JSON object"),
        ("--rope-scaling {}", "no longer a flag of vLLM. Put rope_parameters in --hf-overrides"),
        ("--allowed-origins [*]", "not a JSON list"),
        ("--allowed-origins https://a.example/", "with no / after"),
        ("--hf-token 'hunter2 é'", "--hf-token must be printable"),
        ("--hf-token ${hunter2}", "nothing expanded"),
        ("--engine sglang -tp 2", "sglang cannot honour --tensor-parallel-size"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        read(f"m {flags}")
    assert "hunter2" not in str(caught.value)


def test_a_settings_file_of_vllm_is_read(config):
    file = config(
        "model: m\nuvicorn-log-level: warning\ntensor_parallel_size: 1\ntrust-remote-code: true\n"
        "max-model-len: 8K\ndtype: half\ndisable-log-requests: true\nhf-token: true\n"
        "no-enable-prefix-caching: true\nno-enforce-eager: false\nenable-lora: false\n"
        "allowed-origins: '[\"*\"]'\nallowed-methods: [GET, POST]\nlora-modules: []\n"
        "speculative-config:\n  model: d\n  num_speculative_tokens: 3\n"
    )
    settings, leftovers = read(f"{file} --spec-tokens 5")
    assert settings == Settings(
        "m", log_level="warning", max_model_len=8192, dtype="float16", enable_prefix_caching=False,
        allowed_origins=("*",), allowed_methods=("GET", "POST"), draft_model="d",
        num_speculative_tokens=5,
    )  # fmt: skip
    assert leftovers.warnings == leftovers.need_vllm == []


def test_a_later_source_overrides_an_earlier_one_under_any_spelling(config, monkeypatch):
    file = config("tensor-parallel-size: 4\nspeculative-config: {model: d}\nlog-level: debug\n")
    monkeypatch.setenv("SPECTRE_MAX_MODEL_LEN", "2k")
    monkeypatch.setenv("SPECTRE_ALLOWED_ORIGINS", '["http://a", "http://b"]')
    settings, leftovers = read(f"m {file} -tp 1 --draft-model e --uvicorn-log-level error")
    assert settings == Settings(
        "m", max_model_len=2000, draft_model="e", log_level="error",
        allowed_origins=("http://a", "http://b"),
    )  # fmt: skip
    assert not leftovers.need_vllm


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("enable-lora: maybe", "line 1: enable-lora: .* boolean"),
        ("tensor-parallel-size: 1\ntensor_parallel_size: 2", "line 2: .* is set twice"),
        ("hf-overrides: &a {b: *a}", "line 1: this must hold only what JSON can"),
        ("tensor-parallel-size: [1, 2]", "one string or number"),
        ("speculative-config:\n\tmodel: d", "line 2: not valid YAML: found a tab"),
        ("--port: 1", "Did you mean port"),
    ],
)
def test_a_bad_file_is_refused_by_line(config, text, cause):
    with pytest.raises(SetupError, match=cause):
        read(f"m {config(text)}")


def test_with_engine_vllm_its_flags_are_passed_on_wherever_they_stand(config):
    file = config(
        "compilation-config: {pass_config: {fuse: true}}\nlora-modules: [a=1, b=2]\n"
        "async-scheduling: false\nheadless: false\nswap-space: 4\n"
    )
    flags = "--max-model-len auto --max-num-batched-tokens 128K -cc.sizes+ 1,2 -cc.cache 1k"
    more = "--middleware a --middleware b --hf-token t --allowed-origins * --dtype half -- -x"
    arguments, environment = to_vllm(f"m --engine vllm {file} {flags} {more}")
    compilation = '{"pass_config": {"fuse": true}, "sizes": ["1", "2"], "cache": 1000}'
    assert arguments[7:] == shlex.split(
        """--dtype float16 --allowed-origins '["*"]' --lora-modules a=1 b=2 """
        "--no-async-scheduling --max-model-len auto --max-num-batched-tokens 128K "
        f"--middleware a --middleware b --compilation-config '{compilation}' -x"
    )
    assert environment == {"HF_TOKEN": "t"}


@pytest.mark.parametrize("source", STARTING)
def test_a_usual_command_line_needs_no_vllm(source, tmp_path):
    settings, leftovers = read(filled(STARTING[source], tmp_path))
    assert (settings.model, leftovers.need_vllm) == ("some/model", [])


@pytest.mark.parametrize("source", NEEDING_VLLM)
def test_a_refusal_names_the_flag_and_a_command_that_does_the_same(source, tmp_path):
    line, cause = NEEDING_VLLM[source]
    message = refusal(words := filled(line, tmp_path))
    assert cause in message.partition("Use --engine vllm")[0]
    assert following(message, tmp_path) == to_vllm([*words, "--engine", "vllm"])


def test_the_command_in_a_refusal_is_whole():
    assert refusal("m --port 81 -tp 4 --served_model_name 'a b' c") == (
        "Only vLLM can honour --tensor-parallel-size (Spectre's engine runs on one device). "
        "Use --engine vllm:\n\n  spectre serve m --engine vllm --port 81 "
        "--served-model-name 'a b' c -- --tensor-parallel-size 4"
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--max-num-batched-tokens 128K",
        "--generation-config ./folder",
        "--kv-cache-dtype fp8_e5m2",
        "--spec-model d -sc.revision v2",
        "--root-path /llm",
    ],
)
def test_what_would_change_behaviour_is_never_ignored(flags):
    assert "--engine vllm" in refusal(f"m {flags}")


def test_the_command_shows_no_secret(config, tmp_path):
    file = config("hf-token: hunter3\nmodel-loader-extra-config: {s3_secret_access_key: hunter4}")
    traces = "--otlp-traces-endpoint http://me:hunter5@127.0.0.1"
    message = refusal(f"m {file} --api-key hunter1 hunter2 {traces}")
    assert "hunter" not in message
    names = ["HF_TOKEN", "API_KEY", "API_KEY_2", "MODEL_LOADER_EXTRA_CONFIG"]
    names.append("OTLP_TRACES_ENDPOINT")
    assert all(name in message.splitlines()[-1] for name in names)
    arguments, environment = following(message, tmp_path, **{name: name * 2 for name in names})
    assert "--api-key API_KEYAPI_KEY API_KEY_2API_KEY_2" in " ".join(arguments)
    assert environment == {"HF_TOKEN": "HF_TOKENHF_TOKEN", "KEY_SALT_SECRET": mock.ANY}
    assert "hunter" not in refusal("-tp 2 --api-key hunter1 hunter2")


def test_the_command_leaves_out_and_names_what_vllm_cannot_take(config, tmp_path, monkeypatch):
    file = config("model: m\nstall-timeout: 9\nmax-num-seqs: 7\nenable-reasoning: true")
    monkeypatch.setenv("SPECTRE_CONFIG", file.split()[1])
    monkeypatch.setenv("SPECTRE_LOG_FORMAT", "json")
    monkeypatch.setenv("SPECTRE_API_KEY", "hunter2")
    message = refusal("--engine spectre -tp 2 --device cpu --draft-model d")
    assert message.endswith("cannot take: --stall-timeout, --log-format, --device.")
    assert "hunter2" not in message
    arguments, _ = following(message, tmp_path)
    assert "--api-key hunter2 --max-num-seqs 7 --tensor-parallel-size 2" in " ".join(arguments)
    expected = {"method": "draft_model", "model": "d", "num_speculative_tokens": 3}
    assert after(arguments, "--speculative-config") == expected


@pytest.mark.parametrize("vocab_size", [100, 101])
def test_vllm_is_given_a_draft_model_only_of_the_same_vocabulary(tmp_path, vocab_size):
    large, small = tmp_path / "large", tmp_path / "small"
    configs = {large: {"text_config": {"vocab_size": 100}}, small: {"vocab_size": vocab_size}}
    for folder, content in configs.items():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(content))
    message = refusal(f"{large} -tp 2 --draft-model {small}")
    arguments, _ = following(message, tmp_path)
    assert ("--speculative-config" in arguments) == (vocab_size == 100)
    if vocab_size != 100:
        lender, _ = read(message.split("`")[1].removeprefix("spectre serve "))
        assert (lender.model, lender.lend_tokenizer) == (str(small), (str(large),))
        assert f"--drafter {lender.lend}" in message


def test_vllm_is_given_a_head_under_its_own_method(tmp_path):
    _, target, head = saved_pair("eagle3-speculators", tmp_path)
    arguments, _ = following(refusal(f"{target} -tp 2 --draft-model {head}"), tmp_path)
    assert after(arguments, "--speculative-config")["method"] == "eagle3"


def test_the_command_keeps_a_drafter_beside_vllms_own_speculator(tmp_path):
    def method(flags):
        arguments, environment = following(refusal(f"m --drafter {DRAFTER} {flags}"), tmp_path)
        assert DRAFTER in environment["SPECTRE_VLLM_OPTIONS"]
        return after(arguments, "--speculative-config")["method"]

    assert method("-tp 2 --draft-model d") == "draft_model"
    assert method(f"-tp 2 --lookup -sc {MTP}") == "mtp"
    assert refusal(f"m --drafter {DRAFTER} --scheduler-cls a.B").endswith("take: --drafter.")


def test_help_lists_the_flags():
    result = CliRunner().invoke(app, ["serve", "m", "-tp", "4", "--help"])
    assert (result.exit_code, "--revision" in result.output) == (0, True)


@pytest.mark.engines
def test_vllms_parser_has_the_tables_flags_and_takes_each_printed_command(tmp_path):
    every_shared = (
        "MODEL --served-model-name a b --shutdown-timeout 9 --no-enforce-eager --revision r "
        "--tokenizer t --tokenizer-revision s --download-dir d --log-level debug --dtype half "
        "--ssl-certfile c --ssl-keyfile k --ssl-ca-certs a --ssl-cert-reqs 2 --ssl-ciphers HIGH "
        "--allowed-origins * --allowed-methods GET --allowed-headers a --allow-credentials -O3 "
        "--max-model-len -1 --max-num-queued-reqs 9 --kv-cache-memory-bytes 2G --swap-space 4 "
        "--hf-token --disable-log-requests --disable-prefix-caching --draft-model d"
    )
    lines = [*STARTING.values(), *(line for line, _ in NEEDING_VLLM.values())]
    given = [filled(line, tmp_path) for line in (*lines, every_shared)]
    printed = []
    for words in given:
        settings, leftovers = read(words)
        command = vllm_command(settings, leftovers.given.entries)
        printed.append(following(command, tmp_path, API_KEY="token-abc123").arguments[1:])
    originals = [["serve", *words, "--host", "127.0.0.1"] for words in given[:-1]]
    (asked := tmp_path / "asked.json").write_text(json.dumps(printed + originals))
    script, answer = Path(__file__).with_name("vllm_parser.py"), tmp_path / "answer.json"
    command = [program("vllm", "python"), script, asked, answer]
    subprocess.run(command, env=os.environ | ENVIRONMENTS["vllm"], check=True)
    flags, results = json.loads(answer.read_text()).values()

    ours, theirs = results[: len(printed)], results[len(printed) :]
    assert [each["refused"] for each in results if "refused" in each] == []
    for result in results:  # vLLM keeps a model from a file under another name
        result["model_tag"] = result.pop("model", None) or result["model_tag"]
    assert ours[:-1] == theirs
    assert ours[-1].items() >= {"max_model_len": -1, "allowed_origins": ["*"]}.items()

    for text, (main, takes) in flags.items():
        if main not in ("-h", "--config"):
            assert find(text).name == find(main).name
            assert find(text).name in FIELDS or find(text).takes.name == takes
    assert {flag(name) for name in ALIKE} <= set(flags)
    assert all(row.removed != (flag(name) in flags) for name, row in ROWS.items())


@pytest.mark.parametrize("method", ["fp8", "awq"])
def test_vllm_is_given_any_quantization(method):
    command = to_vllm(f"MODEL --engine vllm --quantization {method}").arguments
    assert command.count("--quantization") == 1
    assert command[command.index("--quantization") + 1] == method
