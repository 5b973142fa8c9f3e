"""The routes with which an operator changes a running server. `access.py` says who may."""

import logging
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Request
from pydantic import Field, StrictBool

from spectre.engine.commands import ChangeDrafters, SetPolicy, SetTerms
from spectre.engine.process.client import EngineClient
from spectre.errors import SetupError
from spectre.link.address import FILE_SCHEME, MAX_LISTED, checked_socket, parse
from spectre.protocol.messages import MAX_DEPTH
from spectre.serving.dialects.schemas.fields import Body, Integer, Number
from spectre.serving.errors import ApiError
from spectre.serving.http import bodies
from spectre.settings import PolicyName, Settings
from spectre.speculation.drafter.lender import Terms

log = logging.getLogger(__name__)


class LendingChange(Body):
    enabled: StrictBool | None = None
    time_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    kv_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None


class PolicyChange(Body):
    policy: PolicyName
    num_speculative_tokens: Annotated[Integer, Field(ge=1, le=MAX_DEPTH)] | None = None


Addresses = Annotated[list[Annotated[str, Field(max_length=512)]], Field(max_length=MAX_LISTED)]


class DraftersChange(Body):
    add: Addresses = []
    remove: Addresses = []


def _log_change(what: str, request: Request, fields: dict[str, Any]) -> None:
    record = request.scope["record"]
    log.info(
        "%s changed", what, extra={"fields": {"request_id": record.id} | record.fields | fields}
    )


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
        _log_change("Lending", request, msgspec.structs.asdict(terms))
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
        _log_change("Policy", request, current.model_dump())
        return current.model_dump()


def add_drafters(app: FastAPI, settings: Settings, engine: EngineClient) -> None:
    files = [text for text in settings.drafter if text.startswith(FILE_SCHEME)]
    listed = sorted({str(parse(text)) for text in settings.drafter if text not in files})

    @app.get("/drafters")
    async def show_drafters() -> dict[str, Any]:
        return {"drafters": listed + files}

    @app.put("/drafters")
    async def change_drafters(request: Request) -> dict[str, Any]:
        nonlocal listed
        wanted = bodies.parse(await bodies.read(request), DraftersChange)
        try:
            added = {str(checked_socket(text, settings)) for text in wanted.add}
            removed = {str(parse(text)) for text in wanted.remove}
        except SetupError as error:
            raise ApiError(str(error)) from None
        if unknown := removed.difference(listed):
            raise ApiError.about("remove", f"{min(unknown)!r} is not in GET /drafters")
        after = sorted(added.union(listed) - removed)
        if len(after) > max(MAX_LISTED, len(listed)):
            raise ApiError.about("add", f"a target takes at most {MAX_LISTED} addresses")
        listed = after
        engine.send(ChangeDrafters(sorted(added), sorted(removed)))
        _log_change(
            "Drafters", request, {"added": ",".join(wanted.add), "removed": ",".join(wanted.remove)}
        )
        return await show_drafters()
