"""Middleware for vLLM, which keeps caches apart by `cache_salt` alone, and not by API key."""

import hmac
import json
import os

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A salt reaches drafters, so it must not reveal its key. All of vLLM's processes share the secret.
SECRET_VARIABLE = "KEY_SALT_SECRET"


class KeySalts:
    """Gives each request a `cache_salt` that stands for both its own and its API key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._secret = app, os.environ[SECRET_VARIABLE].encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread = scope.get("method") == "POST"

        # The body is read only once vLLM asks for it, which is after it has checked the key.
        async def salted() -> Message:
            nonlocal unread
            if not unread:
                return await receive()
            unread = False
            body = self._with_salt(await Request(scope, receive).body(), Headers(scope=scope))
            return {"type": "http.request", "body": body}

        await self._app(scope, salted, send)

    def _with_salt(self, body: bytes, headers: Headers) -> bytes:
        """What vLLM would refuse is left as it is, so that its error stays the same."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            return body
        if not (isinstance(fields, dict) and isinstance(fields.get("cache_salt"), str | None)):
            return body
        tenant = [headers.get("authorization"), headers.get("x-api-key"), fields.get("cache_salt")]
        salt = hmac.new(self._secret, json.dumps(tenant).encode(), "sha256").hexdigest()
        return json.dumps(fields | {"cache_salt": salt}).encode()
