"""The request that every dialect's body becomes. Nothing in `generation/` knows any other.

An error must name a field as the client wrote it, so some parts carry that name as `param`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from spectre.engine.commands import Penalties
from spectre.serving import limits
from spectre.serving.errors import ApiError

Role = Literal["system", "user", "assistant", "tool"]
ArgumentSyntax = Literal["json", "xml"]
ToolMode = Literal["auto", "none", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: str  # JSON, unless a model wrote it badly


@dataclass(slots=True)
class Message:
    role: Role
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None


def assistant_message(messages: list[Message]) -> Message:
    """The message to add the assistant's next part to: the last one, or else a new one."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


class Function(NamedTuple):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    grammar: str | None = None  # in Lark, for the text that is its one argument


@dataclass(frozen=True, slots=True)
class Tools:
    shown: Sequence[Function] = ()
    allowed: Sequence[Function] = ()  # those of `shown` that the model may call
    required: bool = False
    parallel: bool = True

    @classmethod
    def choose(
        cls,
        functions: Sequence[Function],
        mode: ToolMode,
        only: Collection[str] | None = None,
        *,
        parallel: bool,
    ) -> "Tools":
        """With `only`, the others are still shown, so the prompt and its cached prefix stay."""
        names = {function.name for function in functions}
        if len(functions) > limits.TOOLS:
            raise ApiError.about("tools", f"there are over {limits.TOOLS}")
        if len(names) < len(functions):
            raise ApiError.about("tools", "two have the same name")
        wanted = names if only is None else set(only)
        if not wanted <= names or (mode == "required" and not wanted):
            raise ApiError.about("tool_choice", "tools has no such function")
        if mode == "none" or not wanted:
            return cls()
        allowed = [function for function in functions if function.name in wanted]
        return cls(functions, allowed, mode == "required", parallel)


@dataclass(frozen=True, slots=True)
class Chat:
    """A prompt that the chat template renders."""

    messages: Sequence[Message]
    tools: Tools = field(default_factory=Tools)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continues: bool = False  # the answer goes on from the end of the last message
    thinks: bool | None = None  # None leaves it to the template
    effort: Effort | None = None
    thinking_budget: int | None = None  # in tokens
    notes: Sequence[str] = ()  # what other fields ask of the model, for its system message
    # An agent adds system messages as it works. Moving them to the start would change the prefix.
    system_in_place: bool = False
    param: str = "messages"

    @property
    def forbids_thought(self) -> bool:
        """The template's own variable, if the client gave it, outranks `thinks`."""
        return self.thinks is False and not self.variables.get("enable_thinking")


@dataclass(frozen=True, slots=True)
class Texts:
    """Prompts that are continued as they are."""

    prompts: Sequence[str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    param: str = "prompt"


class Schema(NamedTuple):
    definition: dict[str, Any]
    strict: bool  # it is enforced in full or refused; any other is enforced as far as it can be
    arguments: ArgumentSyntax | None = None  # how the model writes it, if it is for a call


class Pattern(NamedTuple):
    syntax: Literal["choice", "regex", "grammar"]
    texts: Sequence[str]  # the choices, or the one regex or grammar


class Format(NamedTuple):
    """What the text of an answer must match."""

    rule: Schema | Pattern
    param: str
    description: str | None = None  # for the model


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt: Chat | Texts
    n: int = 1
    max_tokens: int | None  # with None, only the window ends the answer
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    penalties: Penalties
    logit_bias: dict[int, float]
    stop: Sequence[str]
    stop_token_ids: list[int]
    includes_stop: bool  # what ends the answer stays in its text
    skips_special_tokens: bool
    bad_words: Sequence[str]
    ignore_eos: bool
    logprobs: int | None = None  # how many of the likeliest tokens to score beside each sample
    prompt_logprobs: int | None = None  # the same, for the response's field of that name
    most_prompt_tokens: int | None = None  # a longer prompt loses its start. -1 is all that fit
    returns_token_ids: bool = False
    format: Format | None
    prediction: str | None
    tenant: bytes = b""  # stands for the API key and the cache_salt. Tenants share no cache
    priority: int
    prewarm: bool  # the prompt is only to be cached, so `max_tokens` is 0
    stream: bool

    @property
    def tools(self) -> Tools:
        return self.prompt.tools if isinstance(self.prompt, Chat) else Tools()

    @property
    def echoes(self) -> bool:
        return isinstance(self.prompt, Texts) and self.prompt.echo

    @property
    def scores_prompts(self) -> bool:
        """Whether the answer's logprobs begin with those of the echoed prompt."""
        return self.echoes and self.logprobs is not None
