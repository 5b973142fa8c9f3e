"""`spectre demo`: one answer with a remote drafter, the same one without, and the difference."""

import asyncio
import operator
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from rich.console import Console

from spectre.errors import SetupError
from spectre.settings import Settings

if TYPE_CHECKING:
    from spectre.engine.commands import Submit
    from spectre.engine.process.client import EngineClient

PROMPT = "Write a Python function that merges two sorted lists, and explain how it works."
DRAFTED = "green"
CONNECT_SECONDS = 30
# A short answer comes first, so that neither timed run pays for first-use costs.
WARM_UP_TOKENS = 8


class Run(NamedTuple):
    tokens: list[int]
    accepted: int
    seconds: float

    @property
    def speed(self) -> float:
        return len(self.tokens) / self.seconds


def demo(
    prompt: Annotated[str, typer.Argument(help="What to ask.")] = PROMPT,
    model: Annotated[str, typer.Option(help="The target.")] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft_model: Annotated[
        str, typer.Option(help="The drafter.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in the answer.")] = 128,
) -> None:
    """Start a target and a drafter as two processes, and compare with plain decoding."""
    with tempfile.TemporaryDirectory(prefix="spectre-", dir="/tmp") as folder:
        link = f"ipc://{folder}/link"
        # With no prefix cache, the second run has no head start on the first.
        target = Settings(
            model, drafter=(link,), enable_prefix_caching=False, gpu_memory_utilization=0.6
        )
        drafter = Settings(draft_model, lend=link, gpu_memory_utilization=0.2)
        asyncio.run(_compare(target, drafter, prompt, max_tokens))


async def _compare(large: Settings, small: Settings, prompt: str, max_tokens: int) -> None:
    from msgspec.structs import replace

    from spectre.engine.process.client import start_engine
    from spectre.models.checkpoint import open_checkpoint
    from spectre.serving.dialects.prompts import Prompter
    from spectre.serving.dialects.schemas import ChatRequest
    from spectre.serving.errors import ApiError
    from spectre.serving.generation.text import Detokenizer

    console = Console(highlight=False, soft_wrap=True)
    checkpoint, draft = open_checkpoint(large.model), open_checkpoint(small.model)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(start_engine(small, draft))
        target = await stack.enter_async_context(start_engine(large, checkpoint))
        if not await target.await_drafter(CONNECT_SECONDS):
            raise SetupError("The target could not use the drafter; the log above says why")
        body = ChatRequest.model_validate(
            {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
            | {"max_tokens": max_tokens}
        )
        try:
            prompter = Prompter(large, checkpoint, target.ready.result())
            [submit] = prompter.prepare(body, target.new_id).submits
        except ApiError as error:
            raise SetupError(str(error)) from None
        await _run(
            target, replace(submit, id=target.new_id(), max_tokens=min(WARM_UP_TOKENS, max_tokens))
        )

        console.print(f"\n{prompt}", style="bold", markup=False)
        console.print(f"[{DRAFTED}]Accepted drafts are {DRAFTED}.[/]\n")
        text = Detokenizer(checkpoint.tokenizer.backend_tokenizer)

        def show(token: int, drafted: bool) -> None:
            console.print(
                text.add(token),
                style=DRAFTED if drafted else None,
                end="",
                markup=False,
                emoji=False,
            )

        fast = await _run(target, replace(submit, id=target.new_id()), show)
        console.print("\n")
        with console.status("Decoding the same prompt with no drafter"):
            plain = await _run(target, replace(submit, id=target.new_id(), speculate=False))
    console.print(f"Plain decoding:   {plain.speed:6.1f} tokens/s")
    console.print(
        f"With the drafter: {fast.speed:6.1f} tokens/s; "
        f"{fast.accepted} of {len(fast.tokens)} tokens were drafts"
    )
    console.print(f"[bold]Speed-up: {fast.speed / plain.speed:.2f}x[/]")
    console.print(_verdict(fast.tokens, plain.tokens))


async def _run(
    target: "EngineClient", submit: "Submit", show: Callable[[int, bool], None] | None = None
) -> Run:
    tokens: list[int] = []
    accepted, started = 0, time.perf_counter()
    async for output in target.generate(submit):
        if output.finish == "error":
            raise SetupError(output.error)
        tokens += output.tokens
        accepted += output.accepted
        for index, token in enumerate(output.tokens):
            if show:
                show(token, index < output.accepted)
    return Run(tokens, accepted, time.perf_counter() - started)


def _verdict(fast: list[int], plain: list[int]) -> str:
    if fast == plain:
        return "The answer matches plain decoding, token for token."
    same = len(list(takewhile(bool, map(operator.eq, fast, plain))))
    return (
        f"The answer differs from plain decoding at token {same + 1}. "
        "In 16-bit arithmetic, two tokens that nearly tie can swap with the shape of a step."
    )
