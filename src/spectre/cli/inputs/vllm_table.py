"""vLLM's flags, and what each means to Spectre's engine. docs/flags.md is made from this table.

The names are those of vLLM 0.35. `vllm_others.txt` has the rest of them, which all need vLLM.
"""

from dataclasses import dataclass
from enum import Enum
from importlib.resources import files

from spectre.cli.inputs import vllm_values as values
from spectre.cli.inputs.entries import Takes
from spectre.settings import flag

SWITCH, ON_ONLY, WORD, WORDS = Takes.SWITCH, Takes.ON_ONLY, Takes.WORD, Takes.WORDS


class Otherwise(Enum):
    """What becomes of a value that is neither accepted nor translated."""

    NEEDS_VLLM = "needs vLLM"
    NO_EFFECT = "no effect"  # it cannot change an answer, so it gets a warning
    REFUSED = "refused"


NEEDS_VLLM, NO_EFFECT, REFUSED = Otherwise


@dataclass(frozen=True)
class Row:
    flags: str  # the flag, then its other spellings
    takes: Takes
    note: str = ""
    accepted: tuple[str | bool, ...] = ()  # the values that Spectre's engine can honour
    otherwise: Otherwise = NEEDS_VLLM
    translate: values.Translate | None = None
    removed: bool = False  # older releases had it, so it must not be passed on to vLLM

    @property
    def name(self) -> str:
        return self.flags.split()[0][2:].replace("-", "_")


def _tuning(flags: str, takes: Takes, note: str = "", *accepted: str | bool) -> Row:
    return Row(flags, takes, note, accepted, NO_EFFECT)


def _removed(flags: str, takes: Takes, note: str, otherwise: Otherwise, *accepted: str) -> Row:
    return Row(flags, takes, note, accepted, otherwise, removed=True)


def _amount(name: str, note: str = "Sizes too: 8k is 8,000 and 8K is 8,192") -> Row:
    return Row(flag(name), WORD, note, translate=values.amount)


# Spectre's settings that vLLM spells and reads alike.
ALIKE = (
    "model", "host", "port", "served_model_name", "api_key", "shutdown_timeout", "enforce_eager",
    "enable_prefix_caching", "max_num_queued_reqs", "revision", "tokenizer", "tokenizer_revision",
    "chat_template", "default_chat_template_kwargs", "download_dir", "ssl_certfile", "ssl_keyfile",
    "ssl_cert_reqs", "ssl_ca_certs", "ssl_ciphers", "allowed_origins", "allowed_methods",
    "allowed_headers", "allow_credentials", "seed",
)  # fmt: skip
# Flags that stand for one key of --speculative-config.
SPECULATIVE_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}

_ONE_DEVICE = "Spectre's engine runs on one device"
_FROM_TEMPLATE = "Without it, Spectre takes the format from the chat template"
_HUB_FORMAT = "Spectre's engine reads the hub's format"
_TEXT_ONLY = "Spectre's engine takes only text"
_LOG = "Spectre logs one line for each request, with no text, at --log-level info"

TRANSLATED = (
    Row("--dtype", WORD, "half is float16, and float is float32", translate=values.dtype),
    Row(
        "--kv-cache-dtype", WORD, "Spectre's engine has auto, and fp8 or fp8_e4m3",
        translate=values.kv_cache_dtype,
    ),
    _amount("max_model_len", "Sizes too, such as 8k. With -1 or auto, as much as fits"),
    Row(
        "--quantization -q", WORD,
        "Spectre's engine quantises only to fp8. It reads a stored FP8 format with no flag",
        translate=values.quantization,
    ),
    _amount("max_num_batched_tokens"),
    _amount("max_num_queued_tokens"),
    _amount("max_num_seqs"),
    _amount("kv_cache_memory_bytes"),
    Row("--gpu-memory-utilization --device-memory-utilization", WORD, "Either name"),
    Row("--hf-token", WORD, "With no value, the saved token", translate=values.hf_token),
    Row("--log-level", WORD, "In capitals too. critical is error", translate=values.log_level),
    Row("--uvicorn-log-level", WORD, "Sets --log-level", translate=values.log_level),
    Row(
        "--generation-config", WORD,
        "auto is --generation-defaults, and vllm is --no-generation-defaults",
        translate=values.generation_config,
    ),
    Row(
        "--speculative-config -sc", WORD,
        "Spectre's engine has the methods draft_model, eagle3 and dflash (as --draft-model), mtp "
        "(as --checkpoint-head), and ngram and suffix (as --lookup)",
        translate=values.speculative_config,
    ),
)  # fmt: skip

CHECKED = (
    Row("--tensor-parallel-size -tp", WORD, _ONE_DEVICE, ("1",)),
    Row("--pipeline-parallel-size -pp", WORD, _ONE_DEVICE, ("1",)),
    Row("--data-parallel-size -dp", WORD, _ONE_DEVICE, ("1",)),
    Row("--nnodes -n", WORD, _ONE_DEVICE, ("1",)),
    Row("--node-rank -r", WORD, _ONE_DEVICE, ("0",)),
    Row("--distributed-executor-backend", WORD, _ONE_DEVICE, ("mp", "uni")),
    Row("--cpu-offload-gb", WORD, "Spectre's engine keeps all weights on its device", ("0",)),
    Row("--enable-lora", SWITCH, "Spectre's engine has no adapters", (False,)),
    Row("--hf-overrides", WORD, "Spectre's engine reads config.json as it is", ("{}",)),
    Row("--trust-remote-code", SWITCH, "Spectre runs no model's own code", (True, False)),
    Row("--load-format", WORD, _HUB_FORMAT, ("auto", "hf", "safetensors")),
    Row("--config-format", WORD, _HUB_FORMAT, ("auto", "hf")),
    Row("--tokenizer-mode", WORD, _HUB_FORMAT, ("auto", "hf")),
    Row("--model-impl", WORD, "Spectre's engine chooses the code for a model", ("auto",)),
    Row("--runner", WORD, "Spectre's engine only generates", ("auto", "generate")),
    Row("--convert", WORD, "Spectre's engine only generates", ("auto", "none")),
    Row("--language-model-only", SWITCH, _TEXT_ONLY, (True, False)),
    Row(
        "--limit-mm-per-prompt", WORD, f"{_TEXT_ONLY}, so each limit must be 0",
        translate=values.no_media,
    ),
    Row(
        "--tool-call-parser", WORD, _FROM_TEMPLATE,
        ("hermes", "qwen3_json", "qwen3_coder", "qwen3_xml", "llama3_json", "gemma4"),
    ),
    Row(
        "--reasoning-parser", WORD, f"{_FROM_TEMPLATE}. none is --no-split-reasoning",
        ("qwen3", "deepseek_r1", "gemma4"), translate=values.no_reasoning_parser,
    ),
    Row("--chat-template-content-format", WORD, _FROM_TEMPLATE, ("auto",)),
    Row("--response-role", WORD, "Spectre answers as the assistant", ("assistant",)),
    Row("--max-logprobs", WORD, "Spectre's limit is fixed", ("20",)),
    Row("--logprobs-mode", WORD, "Spectre's logprobs are the model's own", ("raw_logprobs",)),
    Row("--scheduling-policy", WORD, "A request's priority always counts", ("fcfs", "priority")),
)  # fmt: skip

TUNING = (
    _tuning("--enable-auto-tool-choice", SWITCH, "Tool calls are always on", True),
    _tuning("--enable-chunked-prefill", SWITCH, "Long prompts are always chunked", True),
    _tuning("--enable-prompt-tokens-details", SWITCH, "Usage always has them", True),
    _tuning("--enable-request-id-headers", SWITCH, "Responses always have them", True),
    _tuning("--enable-log-requests", SWITCH, _LOG, False),
    _tuning("--disable-uvicorn-access-log", SWITCH, _LOG, False),
    _tuning("--max-log-len", WORD, _LOG),
    _tuning("--disable-log-stats", ON_ONLY, "Statistics are always at /metrics", False),
    _tuning("--disable-fastapi-docs", SWITCH, "/openapi.json is always served", False),
    _tuning("--api-server-count -asc", WORD, "", "1"),
    _tuning("--enable-expert-parallel -ep", SWITCH, "", False),
    _tuning("--disable-custom-all-reduce", SWITCH),
    _tuning("--async-scheduling", SWITCH),
    _tuning("--attention-backend", WORD),
    _tuning("--block-size", WORD),
    _tuning("--compilation-config -cc", WORD),
    _tuning("--cudagraph-capture-sizes", WORDS),
    _tuning("--max-cudagraph-capture-size", WORD),
    _tuning("--optimization-level -O", WORD),
    _tuning("--performance-mode", WORD),
    _tuning("--stream-interval", WORD, "", "1"),
    _tuning("--safetensors-load-strategy", WORD),
    _tuning("--use-tqdm-on-load", SWITCH),
    _tuning("--mm-encoder-tp-mode", WORD),
    _tuning("--mm-processor-cache-gb", WORD),
    _tuning("--mm-processor-cache-type", WORD),
    _tuning("--skip-mm-profiling", SWITCH),
)

REMOVED = (
    _removed("--enable-reasoning", SWITCH, "--reasoning-parser is enough", NO_EFFECT),
    _removed("--swap-space", WORD, "", NO_EFFECT),
    _removed("--max-seq-len-to-capture", WORD, "", NO_EFFECT),
    _removed("--guided-decoding-backend", WORD, "", NO_EFFECT),
    _removed("--disable-frontend-multiprocessing", SWITCH, "", NO_EFFECT),
    _removed("--task", WORD, "Use --runner", REFUSED, "auto", "generate"),
    _removed("--rope-scaling", WORD, "Put rope_parameters in --hf-overrides", REFUSED),
    _removed("--speculative-model", WORD, "Use --draft-model or --speculative-config", REFUSED),
)


def _others() -> list[Row]:
    """Each line of the file has what a flag takes, then its spellings."""
    lines = files(__package__).joinpath("vllm_others.txt").read_text("ascii").splitlines()
    return [Row(flags, Takes[takes]) for takes, flags in (line.split(" ", 1) for line in lines)]


ROWS = {row.name: row for row in (*TRANSLATED, *CHECKED, *TUNING, *REMOVED, *_others())}
