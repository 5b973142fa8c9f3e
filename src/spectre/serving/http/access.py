"""Decides who may use each route: anyone, the holder of an API key, or only the operator."""

import ipaddress
import re
from collections.abc import Collection

from starlette.requests import Request

from spectre.serving.errors import ApiError
from spectre.serving.http.keys import Account, Keyring

# The page at /status holds no data, and asks for the key that its data needs.
OPEN_PATHS = ("/health", "/ping", "/metrics", "/status")
STATUS_PATH = "/status.json"
_CONTROL_PATHS = ("/policy", "/lending", "/drafters", STATUS_PATH)
# Headers with which a proxy says whom it speaks for, such as X-Forwarded-For and X-Real-IP.
_PROXY_HEADER = re.compile(r"forwarded|^via$|-ip$|^x-envoy-")


def admit(request: Request, keys: Keyring, allowed_origins: Collection[str]) -> Account | None:
    """Raises if the request is refused. Returns no account where the route needs none."""
    path, headers = request.scope["path"], request.headers
    if path in OPEN_PATHS or (path in _CONTROL_PATHS and keys.is_operator(headers)):
        return None
    has_keys = keys.has_api_keys or keys.has_operator_keys
    if path == STATUS_PATH and has_keys:
        problem = "On a server with keys, the status page needs its --operator-key"
        raise ApiError(problem, status=403 if keys.label_of(headers) else 401)
    if (account := keys.account_of(headers)) is None:
        problem = "Send this server's API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise ApiError(problem, status=401, code="invalid_api_key")
    # A browser sends some POSTs with no preflight, so CORS alone would only hide their answers.
    # It never sends a key that way.
    if not keys.has_api_keys and _is_from_foreign_page(request, allowed_origins):
        raise ApiError("--allowed-origins does not name this request's Origin", status=403)
    if path in _CONTROL_PATHS and request.method == "PUT":
        # A drafter is sent the prompts, so being on this host is not enough to name one.
        if path == "/drafters":
            raise ApiError("Changing the drafters needs this server's --operator-key", status=403)
        if has_keys:
            raise ApiError("On a server with keys, a change needs its --operator-key", status=403)
        if not _is_local(request):
            problem = "With no --operator-key, a change must come straight from the server's host"
            raise ApiError(problem, status=403)
    return account


def _is_from_foreign_page(request: Request, allowed_origins: Collection[str]) -> bool:
    origin = request.headers.get("origin")
    if origin is None or origin in allowed_origins or "*" in allowed_origins:
        return False
    # Any site can point its own name at this host, so only a local name proves the same origin.
    host = request.headers.get("host", "")
    return not (origin.partition("://")[2] == host and _names_this_host(host))


def _is_local(request: Request) -> bool:
    """A proxy or a browser on this host connects from loopback too, but its headers show it."""
    headers = request.headers
    if request.client is None or "origin" in headers or any(map(_PROXY_HEADER.search, headers)):
        return False
    return _is_loopback(request.client.host) and _names_this_host(headers.get("host", ""))


def _names_this_host(host_header: str) -> bool:
    name = re.sub(r":\d*$", "", host_header).strip("[]").lower()
    return name in ("localhost", "0.0.0.0", "::") or _is_loopback(name)


def _is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
