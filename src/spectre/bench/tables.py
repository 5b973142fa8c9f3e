"""Columns, numbers and CSV, as spreadsheets and people write them."""

import csv
import io
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

_NAMES = {
    "prompt": "prompt text question instruction",
    "turns": "turns",
    "messages": "messages",
    "conversations": "conversations conversation",
    "time": "timestamp time arrival arrivaltime arrivedat timestamps timestampseconds",
    "prompt_tokens": "requesttokens prompttokens inputtokens contexttokens inputlength",
    "output_tokens": "responsetokens outputtokens generatedtokens completiontokens "
    "maxtokens outputlength",
}
_FIELD = {alias: field for field, aliases in _NAMES.items() for alias in aliases.split()}
_SEPARATORS = ",;\t|"
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '’\u00a0\u202f])\d{3}(\1\d{3})*")
HEADER_WITHIN = 20  # lines


def _field(name: str) -> str | None:
    return _FIELD.get(re.sub(r"[^a-z]", "", name.lower()))


def known_fields(record: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    given: dict[str, str] = {}
    for name, value in record.items():
        if (field := _field(name)) is None:
            continue
        if field in given and fields[field] != value:
            raise ValueError(f"both {given[field]!a} and {name!a} could be its {field}. Keep one")
        fields[field], given[field] = value, name
    return fields


def _header(text: str) -> tuple[int, str, list[str]] | None:
    """Its line, the separator and the names. A title or comments may come before it."""
    for at, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]):
        rows = [
            (next(csv.reader([line[:4096]], delimiter=each, skipinitialspace=True), []), each)
            for each in _SEPARATORS
        ]
        names, separator = max(
            rows, key=lambda row: (sum(map(bool, map(_field, row[0]))), len(row[0]))
        )
        if {"prompt", "prompt_tokens"} & set(map(_field, names)):
            return at, separator, names
    return None


def has_header(text: str) -> bool:
    """Whether a file of no telling name is a table, and not one prompt a line."""
    header = _header(text)
    return header is not None and sum(map(bool, map(_field, header[2]))) > 1


def records(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if (header := _header(text)) is None:
        raise ValueError(
            "no header names a column `prompt` or `Request tokens`. Separate columns by commas, "
            "semicolons, tabs or bars; name the file .txt if each line is a prompt"
        )
    skipped, separator, names = header
    used = [field for field in map(_field, names) if field]
    if twice := next((field for field in used if used.count(field) > 1), None):
        raise ValueError(f"line {skipped + 1}: two columns could be the {twice}. Keep one")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = "".join(text.split("\n", skipped + 1)[skipped + 1 :])
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            place, cells = f"line {skipped + 1 + reader.line_num}", [cell.strip() for cell in row]
            if not any(cells) or cells == [name.strip() for name in names]:
                continue
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{place} has more cells than the header. Quote any that hold {separator!r}"
                )
            cells += [""] * (len(names) - len(cells))
            yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"line {skipped + 1 + reader.line_num}: {error}") from None


def whole(value: Any) -> int:
    if isinstance(value, str):
        text = value.strip()
        if _GROUPED.fullmatch(text):
            if re.fullmatch(r"\d+[.,]000", text):
                raise ValueError(
                    f"{text!a} could be {text[:-4]} or {text[:-4]}000. Write one of those"
                )
            return int(re.sub(r"\D", "", text))
        value = _number(text)
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise ValueError(f"{ascii(value)[:60]} is not a count of tokens")
    return int(value)


def _number(text: str) -> float | str:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return text


def seconds(value: Any) -> float:
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"the time {text!a} could have a decimal comma or a thousands one")
        if isinstance(value := _number(text), str):
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                raise ValueError(
                    f"the time {text[:60]!a} is neither seconds nor like 2026-01-31 12:00:00"
                ) from None
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < math.inf:
        raise ValueError(f"{ascii(value)[:60]} is not a time")
    return float(value)
