"""The three kinds of server: how to recognise each, and how to make it continue token ids."""

import math
from typing import Any, NamedTuple

import aiohttp
import msgspec

from spectre.errors import SetupError

# Some servers keep a few positions of their window to themselves.
WINDOW_MARGIN = 8
DEFAULT_SESSIONS = 32  # few enough to leave most of a usual server's batch to its own users
# What reading an answer of an unexpected shape raises.
_UNREADABLE = (
    msgspec.DecodeError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
)


class UnavailableError(Exception):
    """The server is down, starting or overloaded, and may recover by itself."""


class Continuation(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # one for each token, or none


class Http:
    """Calls a route of the server, and returns the JSON of its answer."""

    def __init__(self, client: aiohttp.ClientSession, url: str) -> None:
        self._client, self.url = client, url

    async def __call__(self, path: str, body: object = None) -> Any:
        try:
            async with self._client.request(
                "GET" if body is None else "POST", self.url + path, json=body, allow_redirects=False
            ) as response:
                status, text = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(str(error) or "it did not answer in time") from None
        if status == 200:
            return msgspec.json.decode(text)
        # The body is left out, because it may quote a prompt.
        problem = f"{path} answers with status {status}"
        if status >= 500 or status == 429:
            raise UnavailableError(problem)
        hint = ": pass its key with --server-api-key" if status in (401, 403) else ""
        raise SetupError(f"At {self.url}, {problem}{hint}")


class StockServer:
    """An unmodified server of another make, which the bridge lends."""

    kind: str
    max_sessions = DEFAULT_SESSIONS
    has_salts = True

    def __init__(self, http: Http, listing: dict[str, Any]) -> None:
        self._http = http
        self.model = str(listing["id"])
        self._window: Any = listing.get("max_model_len")
        self.priority: int | None = None

    @property
    def window(self) -> int:
        return max(int(self._window or 0) - WINDOW_MARGIN, 0)

    async def inspect(self, *, priority: bool) -> None:
        """Learns its limits, and which priority would put drafts first."""
        raise NotImplementedError

    async def _detokenize(self, tokens: list[int]) -> object:
        raise NotImplementedError

    async def _complete(self, prompts: list[list[int]], count: int, salt: str) -> list[Any]:
        """For each prompt, its tokens and their log probabilities."""
        raise NotImplementedError

    async def text_of(self, tokens: list[int]) -> str:
        try:
            return str(await self._detokenize(tokens))
        except _UNREADABLE:
            raise SetupError(f"{self._http.url} gives no text at /detokenize") from None

    async def continuations(
        self, prompts: list[list[int]], count: int, salt: str
    ) -> list[Continuation]:
        """Up to `count` greedy tokens for each. Calls share cached prefixes within a `salt`."""
        try:
            answers = await self._complete(prompts, count, salt)
            return [
                _continuation(answer, count) for answer, _ in zip(answers, prompts, strict=True)
            ]
        except _UNREADABLE as error:
            raise UnavailableError(f"its answer cannot be read ({type(error).__name__})") from None

    def _with_priority(self, body: dict[str, Any]) -> dict[str, Any]:
        return body if self.priority is None else body | {"priority": self.priority}


def _continuation(answer: object, count: int) -> Continuation:
    ids, logprobs = msgspec.convert(answer, tuple[list[int], list[Any]])
    whole = len(logprobs) == len(ids) and None not in logprobs
    confidences = [math.exp(min(value, 0)) for value in logprobs] if whole else []
    return Continuation(ids[:count], confidences[:count])


class Vllm(StockServer):
    kind = "vLLM"

    async def inspect(self, *, priority: bool) -> None:
        # No route tells whether vLLM schedules by priority. If it does not, it either ignores a
        # priority or refuses it, so one is tried.
        if priority:
            self.priority = -1
            try:
                await self.continuations([[0]], 1, "probe")
            except SetupError:
                self.priority = None

    async def _detokenize(self, tokens: list[int]) -> object:
        return (await self._http("/detokenize", {"model": self.model, "tokens": tokens}))["prompt"]

    async def _complete(self, prompts: list[list[int]], count: int, salt: str) -> list[Any]:
        body = {
            "model": self.model, "prompt": prompts, "max_tokens": count, "temperature": 0,
            "repetition_penalty": 1, "ignore_eos": True, "logprobs": 0, "return_token_ids": True,
            "cache_salt": salt,
        }  # fmt: skip
        choices = (await self._http("/v1/completions", self._with_priority(body)))["choices"]
        choices.sort(key=lambda choice: choice["index"])
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]


class Sglang(StockServer):
    kind = "SGLang"

    async def inspect(self, *, priority: bool) -> None:
        info = await self._http("/server_info")
        self._window = min(self._window, info.get("max_req_input_len") or self._window)
        if priority and info.get("enable_priority_scheduling"):
            step = -1 if info.get("schedule_low_priority_values_first") else 1
            self.priority = (info.get("default_priority_value") or 0) + step

    async def _detokenize(self, tokens: list[int]) -> object:
        body = {"tokens": tokens, "skip_special_tokens": False}
        return (await self._http("/detokenize", body))["text"]

    async def _complete(self, prompts: list[list[int]], count: int, salt: str) -> list[Any]:
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        body = {
            "input_ids": prompts, "sampling_params": sampling, "return_logprob": True,
            "cache_salt": salt,
        }  # fmt: skip
        return [
            (each["output_ids"], [entry[0] for entry in each["meta_info"]["output_token_logprobs"]])
            for each in await self._http("/generate", self._with_priority(body))
        ]


class LlamaCpp(StockServer):
    """It has neither priorities nor salts."""

    kind = "llama.cpp"
    has_salts = False

    async def inspect(self, *, priority: bool) -> None:
        props = await self._http("/props")
        self._window = props["default_generation_settings"]["n_ctx"]
        # llama.cpp caches one sequence in each of its slots, and its own users need some of them.
        self.max_sessions = max(props["total_slots"] // 2, 1)

    async def _detokenize(self, tokens: list[int]) -> object:
        return (await self._http("/detokenize", {"tokens": tokens}))["content"]

    async def _complete(self, prompts: list[list[int]], count: int, salt: str) -> list[Any]:
        # Here ignore_eos would forbid the end of text, which may be the right draft.
        body = {
            "prompt": prompts, "n_predict": count, "temperature": 0, "samplers": ["temperature"],
            "n_probs": 1, "return_tokens": True, "cache_prompt": True,
            "response_fields": ["index", "tokens", "completion_probabilities"],
        }  # fmt: skip
        answer = await self._http("/completion", body)
        answers = sorted(answer, key=lambda each: each["index"]) if len(prompts) > 1 else [answer]
        return [
            (each["tokens"], [step["logprob"] for step in each.get("completion_probabilities", [])])
            for each in answers
        ]


_BY_OWNER = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}


async def detect(http: Http, *, priority: bool) -> StockServer:
    try:
        listing = (await http("/v1/models"))["data"][0]
        server = _BY_OWNER[listing["owned_by"]](http, listing)
        await server.inspect(priority=priority)
        if server.window:
            return server
    except _UNREADABLE:
        pass
    raise SetupError(
        f"{http.url} is not a vLLM, SGLang or llama.cpp server, by what its /v1/models says. "
        "A Spectre server needs no bridge: start it with --lend"
    )
