"""Real: time, peak memory and another user's wait, at and past each limit in docs/api.md.

The model is a tiny random one with a real tokenizer and a long window, so the figures are those of
the server and not of a model. Each of its processes runs under a cap on its memory.
"""

import argparse
import contextlib
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.rigs.common import DRAFTER
from benchmarks.rigs.servers import Server
from spectre.serving import limits

WINDOW = 131_072
REFUSAL_SECONDS = WAIT_SECONDS = 1.0
PROSE = "The quick brown fox jumps over the lazy dog. "
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
# Gemma 4's template looks through all the messages for each one. With `quadratic`, so does ours.
QUADRATIC = (
    "{% for a in messages if quadratic %}{% for b in messages %}"
    "{% if a.role != b.role %}?{% endif %}{% endfor %}{% endfor %}"
)


class Call(NamedTuple):
    path: str
    body: dict[str, Any]
    padded_to: int = 0  # bytes, with spaces after the JSON
    header: str = ""


class Limit(NamedTuple):
    name: str
    call: Callable[[int], Call]
    at: int | None  # None if serving that much would measure the model
    past: int | None
    holds_up_nobody: bool = False  # another user must wait under WAIT_SECONDS


def complete(**fields: Any) -> Call:
    return Call(COMPLETE, {"prompt": "Hi", "max_tokens": 1} | fields)


def chat(**fields: Any) -> Call:
    return Call(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | fields)


def formatted(schema: dict[str, Any]) -> Call:
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return complete(response_format=wanted, max_tokens=8)


def optional(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(count)}}


def prose(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def tool(name: str, **fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, **fields}}


def tokenize_turns(count: int, role: str) -> Call:
    """/tokenize renders a chat as it is rendered for an answer, with no prefill to wait for."""
    return Call("/tokenize", {"messages": [{"role": role, "content": "Hi"}] * count})


def slow_turns(count: int) -> Call:
    body = tokenize_turns(count, "user").body | {"chat_template_kwargs": {"quadratic": True}}
    return Call("/tokenize", body)


def nested(depth: int) -> Call:
    inner = depth - 2  # the body and its chat_template_kwargs are two levels
    return chat(chat_template_kwargs={"a": json.loads("[" * inner + "]" * inner)})


def containers(count: int) -> Call:
    return chat(chat_template_kwargs={"a": [[]] * (count - 5)})  # the rest of the body has five


def schema_of_size(size: int) -> Call:
    empty = {"type": "object", "description": ""}
    return formatted(empty | {"description": prose(size - len(json.dumps(empty)))})


def tools_of_size(size: int) -> Call:
    description = prose(size - len(json.dumps([tool("f", description="")])))
    body = tokenize_turns(1, "user").body | {"tools": [tool("f", description=description)]}
    return Call("/tokenize", body)


def edge(name: str, call: Callable[[int], Call], limit: int) -> Limit:
    return Limit(name, call, limit, limit + 1)


MOST_TEXT = limits.BODY_BYTES - 100
LIMITS = [
    edge("bytes of a body", lambda size: complete()._replace(padded_to=size), limits.BODY_BYTES),
    Limit(
        "bytes of a header",
        lambda size: complete()._replace(header="a" * size),
        limits.HEAD_BYTES - 1024,
        limits.HEAD_BYTES,
    ),
    edge("depth of JSON", nested, limits.DEPTH),
    edge("arrays and objects", containers, limits.CONTAINERS),
    edge("messages, to /tokenize", lambda count: tokenize_turns(count, "user"), limits.MESSAGES),
    edge("tool results, to /tokenize", lambda n: tokenize_turns(n, "tool"), limits.MESSAGES),
    edge("`n`", lambda n: complete(n=n), limits.N),
    edge("prompts", lambda count: complete(prompt=["Hi"] * count), limits.CHOICES),
    edge(
        "prompt tokens, with `n` 128",
        lambda size: complete(prompt=[[5] * 4096] * 7 + [[5] * (size - 7 * 4096)], n=limits.N),
        limits.TOKENS // limits.N,
    ),
    edge(
        "prompt tokens echoed, with `n` 128 and `logprobs` 20",
        lambda size: complete(prompt=[7] * size, n=limits.N, echo=True, logprobs=20),
        limits.TOKENS // limits.N // 21,
    ),
    edge(
        "prompt tokens, with `prompt_logprobs` 20",
        lambda size: complete(prompt=[7] * size, prompt_logprobs=20),
        limits.PROMPT_LOGPROBS // 21,
    ),
    edge(
        "prompt tokens, with `n` 128 and `prompt_logprobs` 20",
        lambda size: complete(prompt=[7] * size, n=limits.N, prompt_logprobs=20),
        limits.PROMPT_LOGPROBS // limits.N // 21,
    ),
    Limit(
        "bytes of prose, with `truncate_prompt_tokens` 100",
        lambda size: complete(prompt=prose(size), truncate_prompt_tokens=100),
        MOST_TEXT,
        None,
    ),
    edge("`bad_words`", lambda n: complete(bad_words=list(map(str, range(n)))), limits.BAD_WORDS),
    # A digit is a token. Within a tenth of the limit, only counting them all can tell.
    Limit(
        "digits in 64 texts",
        lambda size: complete(prompt=["1234567890" * (size // 640)] * 64),
        None,
        limits.TOKENS * 11 // 10,
    ),
    Limit(
        "bytes of prose in 64 texts, with `n` 4",
        lambda size: complete(prompt=[prose(size // 64)] * 64, n=4),
        None,
        MOST_TEXT - 1000,
    ),
    Limit(
        "tokens of a prompt",
        lambda size: complete(prompt=[5] * size),
        100_000,
        WINDOW,
        holds_up_nobody=True,
    ),
    Limit("messages, under a quadratic template", slow_turns, 1400, None, holds_up_nobody=True),
    Limit("bytes of a prompt", lambda size: complete(prompt=prose(size)), None, MOST_TEXT),
    Limit(
        "bytes of a prompt, to /tokenize",
        lambda size: Call("/tokenize", {"prompt": prose(size)}),
        MOST_TEXT,
        limits.BODY_BYTES,
    ),
    Limit(
        "spaces in a row, to /tokenize",
        lambda size: Call("/tokenize", {"prompt": " " * size}),
        MOST_TEXT,
        None,
    ),
    edge("`stop` strings", lambda n: complete(stop=[f"{at}?" for at in range(n)]), limits.STOPS),
    edge(
        "characters of each of 64 stops",
        lambda size: complete(stop=[f"{at}".ljust(size, "?") for at in range(limits.STOPS)]),
        limits.STOP_LENGTH,
    ),
    edge("`stop_token_ids`", lambda n: complete(stop_token_ids=[*range(n)]), limits.STOP_TOKENS),
    edge("`logit_bias`", lambda n: complete(logit_bias=dict.fromkeys(range(n), 1)), limits.BIASES),
    edge("bytes of a schema", schema_of_size, limits.SCHEMA_BYTES),
    edge("optional properties", lambda n: formatted(optional(n)), limits.OPTIONAL_PROPERTIES),
    Limit(
        "time to compile: properties, with `minProperties`",
        lambda n: formatted(optional(n) | {"minProperties": 1, "additionalProperties": False}),
        30,
        limits.OPTIONAL_PROPERTIES,
    ),
    edge(
        "tools, with `required`",
        lambda n: chat(tools=[tool(f"f{at}") for at in range(n)], tool_choice="required"),
        limits.TOOLS,
    ),
    edge("bytes of tools, to /tokenize", tools_of_size, limits.TOOL_BYTES),
]


class Result(NamedTuple):
    status: int
    seconds: float
    added_bytes: int  # to the peaks of all the server's processes
    longest_wait: float


def save_model(folder: str, tokenizer_name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=WINDOW, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.chat_template = QUADRATIC + tokenizer.chat_template
    tokenizer.save_pretrained(folder)


def peak_bytes(processes: list[psutil.Process]) -> dict[int, int]:
    """The kernel's own high-water marks, which miss no short peak."""
    peaks = {}
    for process in processes:
        with contextlib.suppress(OSError, IndexError):  # it has exited
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) << 10
    return peaks


def reset_peaks(processes: list[psutil.Process]) -> None:
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def other_users_wait(server: Server) -> float:
    """The other user asks for a few tokens, under a small schema that the server has seen."""
    began = time.perf_counter()
    server.http.post(COMPLETE, json=formatted({"const": 1}).body).raise_for_status()
    return time.perf_counter() - began


def measure(server: Server, client: httpx.Client, call: Call) -> Result:
    content = json.dumps(call.body, separators=(",", ":")).encode().ljust(call.padded_to)

    def send() -> tuple[int, float]:
        began, headers = time.perf_counter(), {"x-padding": call.header}
        with client.stream("POST", call.path, content=content, headers=headers) as response:
            for _ in response.iter_raw():
                pass
        return response.status_code, time.perf_counter() - began

    reset_peaks(server.processes())
    before, waits = peak_bytes(server.processes()), []
    peaks = dict(before)
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send)
        while not (waits and sent.done()):
            waits.append(other_users_wait(server))
            peaks |= peak_bytes(server.processes())
            time.sleep(0.02)
    peaks |= peak_bytes(server.processes())
    added = sum(peaks.values()) - sum(before.values())
    return Result(*sent.result(), added, max(waits))


def run(server: Server) -> list[str]:
    """Prints the table, and returns what went wrong."""
    faults = []
    other_users_wait(server)
    print(f"Alone, the other user waits {1000 * other_users_wait(server):.0f} ms.\n")
    print("| limit | size | status | seconds | memory added, MiB | another user's wait, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        for limit in LIMITS:
            for size in filter(None, (limit.at, limit.past)):
                status, seconds, added, wait = measure(server, client, limit.call(size))
                figures = f"{status} | {seconds:.2f} | {added >> 20} | {1000 * wait:.0f}"
                print(f"| {limit.name} | {size:,} | {figures} |", flush=True)
                if size == limit.at and status != 200:
                    faults.append(f"{size:,} {limit.name}: not served")
                if limit.holds_up_nobody and wait >= WAIT_SECONDS:
                    faults.append(f"{size:,} {limit.name}: another user waited {wait:.1f} s")
                if size == limit.past and (status // 100 != 4 or seconds >= REFUSAL_SECONDS):
                    faults.append(f"{size:,} {limit.name}: not refused in {REFUSAL_SECONDS} s")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=DRAFTER)
    parser.add_argument("--cap-gib", type=float, default=4, help="Of each process's data.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, args.tokenizer)
        with Server(folder, "--device", "cpu", "--kv-cache-memory-bytes", 256 << 20) as server:
            cap = int(args.cap_gib * (1 << 30))
            for process in server.ready().processes():
                process.rlimit(resource.RLIMIT_DATA, (cap, cap))
            faults = run(server)
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
