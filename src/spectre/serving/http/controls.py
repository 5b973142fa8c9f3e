"""The routes with which an operator changes a running server. `access.py` says who may."""

from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Request
from pydantic import Field, StrictBool

from spectre.engine.commands import SetPolicy, SetTerms
from spectre.engine.process.client import EngineClient
from spectre.protocol.messages import MAX_DEPTH
from spectre.serving.dialects.schemas.fields import Body, Integer, Number
from spectre.serving.http import bodies
from spectre.settings import PolicyName, Settings
from spectre.speculation.drafter.lender import Terms


class LendingChange(Body):
    enabled: StrictBool | None = None
    time_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    kv_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None


class PolicyChange(Body):
    policy: PolicyName
    num_speculative_tokens: Annotated[Integer, Field(ge=1, le=MAX_DEPTH)] | None = None


def add_lending(app: FastAPI, settings: Settings, engine: EngineClient) -> None:
    terms = Terms(time_share=settings.lend_time_share, kv_share=settings.lend_kv_share)

    @app.get("/lending")
    async def show() -> dict[str, Any]:
        return {**msgspec.structs.asdict(terms), "sessions": engine.stats.lent_sessions}

    @app.put("/lending")
    async def change(request: Request) -> dict[str, Any]:
        nonlocal terms
        wanted = bodies.parse(await bodies.read(request), LendingChange)
        terms = msgspec.structs.replace(terms, **wanted.model_dump(exclude_none=True))
        engine.send(SetTerms(terms))
        return await show()


def add_policy(app: FastAPI, settings: Settings, engine: EngineClient) -> None:
    current = PolicyChange(
        policy=settings.policy, num_speculative_tokens=settings.num_speculative_tokens
    )

    @app.get("/policy")
    async def show_policy() -> dict[str, Any]:
        return current.model_dump()

    @app.put("/policy")
    async def change_policy(request: Request) -> dict[str, Any]:
        nonlocal current
        current = bodies.parse(await bodies.read(request), PolicyChange)
        engine.send(SetPolicy(current.policy, current.num_speculative_tokens))
        return current.model_dump()
