"""The server's API keys and operator's keys, and what it holds for each API key."""

import hmac
import itertools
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
        self._labels: dict[str, str] = {}
        self._numbers = {"key": itertools.count(1), "operator": itertools.count(1)}
        self.replace(settings)

    @property
    def has_api_keys(self) -> bool:
        return _NO_KEY not in self._accounts

    @property
    def has_operator_keys(self) -> bool:
        return bool(self._operator_keys)

    def replace(self, settings: Settings) -> dict[str, object]:
        """A key that stays keeps its account and its label. Returns the changes, for the log."""
        if self.has_api_keys and not settings.api_key:
            raise SetupError("No API key is left, and only a restart may open the server to all")
        before = self._accounts
        accounts = {
            key: before.get(key) or Account(secrets.token_bytes(16))
            for key in settings.api_key or [_NO_KEY]
        }
        for account in accounts.values():
            account.responses.resize(limits.STORE_BYTES // len(accounts))
        operators = self._labelled("operator", settings.operator_key)
        self._labels = self._labelled("key", settings.api_key) | operators
        self._accounts, self._operator_keys = accounts, settings.operator_key
        removed = before.keys() - accounts.keys() - {_NO_KEY}
        added, labels = accounts.keys() - before.keys(), ",".join(self._labels.values())
        return {"added": len(added), "removed": len(removed), "labels": labels}

    def _labelled(self, kind: str, keys: Iterable[str]) -> dict[str, str]:
        """Keys are numbered as they come. A digest would let a log's reader try guesses at one."""
        kept = {key: label for key, label in self._labels.items() if label.startswith(kind)}
        numbers = self._numbers[kind]
        return {key: kept.get(key) or f"{kind}-{next(numbers)}" for key in dict.fromkeys(keys)}

    def label_of(self, headers: Headers) -> str | None:
        """What the log calls the key that a request shows. None if it shows no valid one."""
        labels = self._labels
        return labels.get(_key_shown(headers, labels))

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
