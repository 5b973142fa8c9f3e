"""Every setting, declared once. The flags and their reference page are made from this class."""

import json
import re
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from spectre.errors import SetupError

T = TypeVar("T")
PolicyName = Literal["off", "ordinary", "parallel", "hybrid", "auto"]


# Places in the queue beyond the requests that run, unless --max-num-queued-reqs says otherwise.
WAITING_REQUESTS = 1024
# Drafts in a round: the most that `auto` may choose, and what a fixed policy takes.
AUTO_DEPTH, FIXED_DEPTH = 16, 3
# A drafter can afford a context of this many tokens. Of a longer one, it may see only the ends.
SHORT_CONTEXT = 2048
# How a shell, Kubernetes or a template refers to a variable: ${KEY}, $(KEY), $KEY and {{KEY}}.
_UNEXPANDED = re.compile(r".*\$\{\w.*\}.*|\$\(.+\)|\$[A-Z_][A-Z0-9_]*|\$?\{\{.+\}\}")
# What a browser sends as its Origin, or * for any. With a path, even /, it would match nothing.
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")


def option(
    default: T,
    group: str,
    text: str,
    within: tuple[float, float] | None = None,
    secret: bool = False,
) -> T:
    metadata = {"group": group, "help": text, "within": within}
    return field(default=default, repr=not secret, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    model: str

    host: str = option("127.0.0.1", "Server", "Address of the HTTP server.")
    port: int = option(8000, "Server", "Port of the HTTP server.", (1, 65535))
    served_model_name: tuple[str, ...] = option(
        (), "Server", "The model's name in the API. Repeat for aliases. Default: MODEL."
    )
    api_key: tuple[str, ...] = option(
        (),
        "Server",
        "Require this bearer token, except at /health and /metrics. Keys share no cache. "
        "Default: VLLM_API_KEY.",
        secret=True,
    )
    max_num_queued_reqs: int | None = option(
        None,
        "Server",
        "Most requests running or waiting; more get a 429. Default: --max-num-seqs + 1024.",
        (1, 1 << 20),
    )
    max_num_queued_tokens: int = option(
        1 << 23,
        "Server",
        "Prompt tokens awaiting prefill past which requests get a 429.",
        (1, 1 << 40),
    )
    shutdown_timeout: float = option(
        25.0, "Server", "Seconds that requests get to finish after SIGTERM.", (0, 86_400)
    )
    upload_timeout: float = option(
        30.0,
        "Server",
        "Seconds that a request may take to arrive, plus 1 for each 16 KiB of its body.",
        (0.1, 86_400),
    )
    stall_timeout: float = option(
        30.0,
        "Server",
        "Seconds with no progress after which the engine counts as frozen, and the server exits.",
        (1, 86_400),
    )
    generation_defaults: bool = option(
        True, "Server", "Fill in what a request leaves unset from generation_config.json."
    )
    split_reasoning: bool = option(
        True, "Server", "Return a thinking model's reasoning apart from its content."
    )
    metrics_prefix: str = option("spectre", "Server", "Start of each metric's name, such as vllm.")
    log_format: Literal["text", "json"] = option("text", "Server", "Form of each line of the log.")
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "Server", "Least level logged. Requests are logged at info."
    )

    engine: Literal["spectre", "vllm", "sglang"] = option(
        "spectre", "Engine", "What runs the model. Flags after `--` go to vLLM or SGLang."
    )
    device: str = option("auto", "Engine", "auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "Engine", "Type of weights and KV cache. auto follows the checkpoint and device."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option(
        "auto", "Engine", "fp8 halves the KV cache, and can change answers. auto is --dtype."
    )
    same_bits: Literal["auto", "on", "off"] = option(
        "auto",
        "Engine",
        "Make logits independent of drafts, batches and caches, to the bit. auto does so where "
        "it costs little.",
    )
    max_model_len: int | None = option(
        None,
        "Engine",
        "Most tokens in a prompt and its answer. Default: the model's window, if it fits.",
        (2, 1 << 20),
    )
    max_num_seqs: int = option(256, "Engine", "Most requests running at once.", (1, 4096))
    max_num_batched_tokens: int | None = option(
        None,
        "Engine",
        "Most tokens in a step; longer prompts are chunked. Default: 2048 on a GPU, else 512.",
        (1, 1 << 16),
    )
    gpu_memory_utilization: float = option(
        0.9, "Engine", "Share of the GPU's memory that this server may use.", (0.01, 1)
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        "Engine",
        "Size of the KV cache. Default: what is left on a GPU; a quarter of the RAM, "
        "up to 4 GiB, on a CPU.",
        (1, 1 << 50),
    )
    enable_prefix_caching: bool = option(True, "Engine", "Reuse the KV of prompts seen before.")
    enforce_eager: bool = option(False, "Engine", "Run without CUDA graphs.")

    drafter: tuple[str, ...] = option(
        (),
        "Borrowing",
        "A drafter, as tcp://HOST:PORT or ipc://PATH, or a file that lists them and may change, as "
        "file://PATH. Repeat for several.",
    )
    draft_model: str | None = option(
        None,
        "Borrowing",
        "Draft on the same device with this model or draft head, whose kind is found out.",
    )
    policy: PolicyName = option("auto", "Borrowing", "What to verify, and when to wait.")  # noqa: RUF009
    num_speculative_tokens: int | None = option(
        None,
        "Borrowing",
        "Drafts verified for each request in a round, or on each path of a tree. Default: 3; auto "
        "takes up to 16, or 32 from a lookup.",
        (1, 16),
    )
    draft_context_keep: str = option(
        "auto",
        "Borrowing",
        "What the drafter sees of a long context: auto, a share of the prompt in (0, 1], or a "
        f"number of tokens from {SHORT_CONTEXT}.",
    )
    breaker_misses: int = option(
        4, "Borrowing", "Missed replies in a row before a drafter is dropped.", (1, 1000)
    )
    breaker_rounds: int = option(
        32, "Borrowing", "Rounds before a dropped drafter is probed.", (1, 1_000_000)
    )

    checkpoint_head: bool = option(
        True,
        "Drafts",
        "Draft with a head that is in the model's own checkpoint, if there is no --draft-model. A "
        "server that lends does so only if this is given.",
    )
    trees: bool = option(
        True, "Drafts", "Under auto, verify trees of drafts while there are few requests."
    )

    lookup: bool = option(
        True, "Lookup", "Under auto, draft from a request's own text and from its prediction."
    )
    lookup_history_tokens: int = option(
        0,
        "Lookup",
        "Also draft from this many tokens of earlier answers to the same API key and cache_salt.",
        (0, 1 << 22),
    )

    lend: str | None = option(
        None, "Lending", "Draft for targets that connect to tcp://HOST:PORT or ipc://PATH."
    )
    lend_tokenizer: tuple[str, ...] = option(
        (), "Lending", "Also lend to targets with this model's tokenizer. Repeat for several."
    )
    fairness_interval: int = option(
        10, "Lending", "Draft steps in a row before waiting native work gets a step.", (1, 10_000)
    )
    lend_time_share: float = option(1.0, "Lending", "Most of the time spent drafting.", (0.01, 1))
    lend_kv_share: float = option(
        0.5, "Lending", "Most of the KV cache held by sessions.", (0.01, 1)
    )
    lend_max_sessions: int = option(512, "Lending", "Most sessions, of all targets.", (1, 4096))

    link_key: str | None = option(
        None, "Link", "Key file from `spectre keygen`: encrypts the link and admits known peers."
    )
    link_insecure: bool = option(False, "Link", "Allow TCP beyond loopback with no key.")

    # The fields that the user set by flag, file or variable. Another engine's defaults differ from
    # ours, so it must be told of these even where they equal our default.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    # New settings go below, so that the ones above keep their places for positional callers.
    _: KW_ONLY

    quantization: str | None = option(
        None, "Weights", "fp8 quantises a 16-bit model's layers to FP8 as they load."
    )
    draft_weights: Literal["auto", "full", "fp8"] = option(
        "auto",
        "Weights",
        "What a --draft-model, a head, or a model that lends, drafts with. auto takes FP8 for a "
        "--draft-model where it pays.",
    )
    draft_vocab: int = option(
        0,
        "Weights",
        "Draft only from this many likely tokens, rounded up to 64. Default: from all.",
        (0, 1 << 20),
    )

    operator_key: tuple[str, ...] = option(
        (),
        "Operator",
        "The bearer token for the status page, and for changing the policy, the lending or the "
        "drafters. Give two to rotate.",
        secret=True,
    )

    seed: int | None = option(
        None,
        "Sampling",
        "Draw the seeds of requests that have none from this one, so that a run can be repeated.",
    )

    revision: str | None = option(None, "Files", "The model's branch, tag or commit on the hub.")
    tokenizer: str | None = option(None, "Files", "Take the tokenizer of this model or folder.")
    tokenizer_revision: str | None = option(None, "Files", "The tokenizer's. Default: --revision.")
    chat_template: str | None = option(
        None, "Files", "A Jinja file, or the template itself, in place of the model's."
    )
    default_chat_template_kwargs: str | None = option(
        None, "Files", "A JSON object of the template's variables, which a request may override."
    )
    download_dir: str | None = option(None, "Files", "Cache of downloads. Default: HF_HUB_CACHE.")
    hf_token: str | None = option(
        None, "Files", "Token for the hub. Default: HF_TOKEN, or `hf auth login`.", secret=True
    )

    ssl_certfile: str | None = option(None, "TLS", "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, "TLS", "Its private key, unless that file holds it.")
    ssl_cert_reqs: int = option(
        0, "TLS", "A client's certificate is 0 not asked for, 1 optional or 2 required.", (0, 2)
    )
    ssl_ca_certs: str | None = option(None, "TLS", "The authorities that sign those, as PEM.")
    ssl_ciphers: str | None = option(None, "TLS", "OpenSSL's list of ciphers for TLS 1.2.")

    allowed_origins: tuple[str, ...] = option(
        (), "CORS", "A site whose pages may call the server, or *. Repeat, or give a JSON list."
    )
    allowed_methods: tuple[str, ...] = option(("*",), "CORS", "The methods that they may use.")
    allowed_headers: tuple[str, ...] = option(("*",), "CORS", "The headers that they may send.")
    allow_credentials: bool = option(False, "CORS", "Let them send cookies.")

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            _check(item.name, value, item.metadata.get("within"))
            if get_origin(item.type) is Literal and value not in (known := get_args(item.type)):
                raise SetupError(f"{flag(item.name)} must be one of {', '.join(known)}")
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", self.metrics_prefix):
            raise SetupError("--metrics-prefix must be a word of letters, digits and underscores")
        if self.quantization not in (None, "fp8"):
            raise SetupError("--quantization must be fp8")
        if self.lookup_history_tokens and not self.lookup:
            raise SetupError("--lookup-history-tokens cannot be used with --no-lookup")
        for key in self.api_key:
            check_secret(key, "--api-key")
        for key in self.operator_key:
            check_secret(key, "--operator-key", "SPECTRE_OPERATOR_KEY")
        if set(self.operator_key) & set(self.api_key):
            raise SetupError("--operator-key must differ from every --api-key")
        if not all(name and name.isprintable() for name in self.served_model_name):
            raise SetupError("--served-model-name must be printable, and not empty")
        if self.hf_token is not None:
            check_secret(self.hf_token, "--hf-token", "HF_TOKEN")
        if not all(map(_ORIGIN.fullmatch, self.allowed_origins)):
            raise SetupError("--allowed-origins takes * or SCHEME://HOST[:PORT], with no / after")
        # Parsed now, so that a typo fails before the model loads.
        self.context_keep, self.template_variables  # noqa: B018

    @property
    def template_variables(self) -> dict[str, Any]:
        return json_object(
            self.default_chat_template_kwargs or "{}", "--default-chat-template-kwargs"
        )

    @property
    def context_keep(self) -> float | None:
        """`draft_context_keep` as a share or a number of tokens; None means auto."""
        if self.draft_context_keep == "auto":
            return None
        try:
            keep = float(self.draft_context_keep)
            if 0 < keep <= 1 or (keep >= SHORT_CONTEXT and keep.is_integer()):
                return keep
        except ValueError:
            pass
        raise SetupError(
            "--draft-context-keep must be auto, a share in (0, 1] or a number of tokens from "
            f"{SHORT_CONTEXT}, not {self.draft_context_keep!r}"
        )

    @property
    def names(self) -> tuple[str, ...]:
        """What clients may call the model. The first goes in the metrics."""
        return self.served_model_name or (self.model,)

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def most_requests(self) -> int:
        return self.max_num_queued_reqs or self.max_num_seqs + WAITING_REQUESTS

    @property
    def depth(self) -> int:
        return self.num_speculative_tokens or (AUTO_DEPTH if self.policy == "auto" else FIXED_DEPTH)

    def unused(self, *, has_head: bool = False) -> dict[str, str]:
        """The given flags that can have no effect, each with what it lacks."""
        may_borrow = bool(self.drafter or (self.operator_key and self.speculates))  # PUT /drafters
        lacking = {
            "Borrowing": "" if may_borrow or self.draft_model else "--drafter or --draft-model",
            "Lookup": "" if self.speculates else "--policy auto and --lookup",
            "Lending": "" if self.lend else "--lend",
            "Link": "" if may_borrow or self.lend else "--drafter or --lend",
            "Weights": "" if self.draft_model or self.lend else "--draft-model or --lend",
            "CORS": "" if self.allowed_origins else "--allowed-origins",
        }
        given = self.given - {"lookup"} if not self.lookup else self.given
        given -= {"allowed_origins", "quantization"}
        if has_head:
            given -= {"policy", "num_speculative_tokens", "draft_weights", "draft_vocab"}
        if self.lookup and self.policy in ("auto", "off"):  # these two govern lookups as well
            given -= {"policy", "num_speculative_tokens"} if self.speculates else {"policy"}
        return {
            flag(item.name): lacks
            for item in fields(self)
            if item.name in given and (lacks := lacking.get(item.metadata.get("group", "")))
        }

    @property
    def borrows(self) -> bool:
        return self.policy != "off" and bool(self.drafter or self.draft_model)

    @property
    def uses_own_head(self) -> bool:
        """A lender's draft steps carry its own requests, and would wait for their head."""
        wanted = "checkpoint_head" in self.given or not self.lend
        return self.checkpoint_head and self.policy != "off" and wanted

    @property
    def speculates(self) -> bool:
        """Whether it has any source of drafts."""
        # The plugin rules out some of another engine's features, so there it has to be asked for.
        looks_up = self.lookup and (self.engine == "spectre" or "lookup" in self.given)
        return self.borrows or (looks_up and self.policy == "auto")


def json_object(text: str, source: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise SetupError(f"{source} must be a JSON object: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{source} must be a JSON object")
    return content


def check_secret(key: str, source: str, variable: str = "SPECTRE_API_KEY") -> None:
    """No error here may quote the key."""
    if not re.fullmatch(r"[!-~]+", key):
        raise SetupError(f"{source} must be printable ASCII with no spaces, and not empty")
    if _UNEXPANDED.fullmatch(key):
        raise SetupError(
            f"{source} is the name of a variable that nothing expanded, so anyone could guess it. "
            f"Give the key itself, or set {variable}"
        )


def _check(name: str, value: Any, within: tuple[float, float] | None) -> None:
    if within and value is not None and not within[0] <= value <= within[1]:
        raise SetupError(f"{flag(name)} must be from {within[0]} to {within[1]}, not {value}")
