"""The server's API keys and operator's keys, and what it holds for each API key."""

import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from starlette.datastructures import Headers

from spectre.errors import SetupError
from spectre.serving import limits
from spectre.serving.dialects.store import ResponseStore
from spectre.settings import Settings

_NO_KEY = ""  # stands for every client of a server that has no API keys


@dataclass(frozen=True)
class Account:
    """What belongs to one API key. It goes when the key does."""

    # Salts the key's caches. It reaches drafters, so it is random and not made from the key.
    id: bytes
    responses: ResponseStore = field(default_factory=lambda: ResponseStore(limits.STORE_BYTES))


class Keyring:
    """One thread may replace the keys while another looks them up."""

    def __init__(self, settings: Settings) -> None:
        self._accounts = {_NO_KEY: Account(b"")}
        self.replace(settings)

    @property
    def has_api_keys(self) -> bool:
        return _NO_KEY not in self._accounts

    @property
    def has_operator_keys(self) -> bool:
        return bool(self._operator_keys)

    def replace(self, settings: Settings) -> dict[str, int]:
        """A key that stays keeps its account. Returns how many API keys came and went."""
        if self.has_api_keys and not settings.api_key:
            raise SetupError("No API key is left, and only a restart may open the server to all")
        before = self._accounts
        accounts = {
            key: before.get(key) or Account(secrets.token_bytes(16))
            for key in settings.api_key or [_NO_KEY]
        }
        for account in accounts.values():
            account.responses.resize(limits.STORE_BYTES // len(accounts))
        self._accounts, self._operator_keys = accounts, settings.operator_key
        removed = before.keys() - accounts.keys() - {_NO_KEY}
        return {"added": len(accounts.keys() - before.keys()), "removed": len(removed)}

    def account_of(self, headers: Headers) -> Account | None:
        """None if the request needs an API key, and shows none."""
        accounts = self._accounts
        return accounts.get(_key_shown(headers, accounts))

    def is_operator(self, headers: Headers) -> bool:
        return _key_shown(headers, self._operator_keys) != _NO_KEY


def _key_shown(headers: Headers, keys: Iterable[str]) -> str:
    """Every key is compared, so that the time taken says nothing about any of them."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    shown = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    matches = [
        key
        for text in shown
        for key in keys
        if hmac.compare_digest(text.strip().encode(), key.encode())
    ]
    return matches[0] if matches else _NO_KEY
