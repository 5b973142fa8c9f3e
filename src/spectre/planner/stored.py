"""Reads the files that `bench` and `plan` have saved. docs/bench.md has their formats."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from spectre.errors import SetupError

T = TypeVar("T")


def read_json(path: Path, advice: str = "") -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}{advice}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is truncated, or is not JSON: {error}") from None


def read_stored(path: Path, kind: type[T], what: str, advice: str = "") -> T:
    try:
        return msgspec.convert(read_json(path, advice), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not {what} of version 1: {error}") from None


def write_stored(path: Path, content: msgspec.Struct) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=1))
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}") from None
