"""Columns, numbers and CSV, as spreadsheets and people write them."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

# What each field may be called, in lower case and without anything but letters.
_NAMES = {
    "prompt": "prompt text question instruction",
    "input": "input",
    "context": "context",
    "system": "system systemprompt instructions",
    "history": "history",
    "turns": "turns",
    "messages": "messages",
    "conversations": "conversations conversation",
    "time": "timestamp time arrival arrivaltime arrivedat timestamps timestampseconds",
    "time_ms": "timestampms timems arrivalms arrivaltimems",
    "prompt_tokens": "requesttokens prompttokens inputtokens contexttokens inputlength "
    "numprefilltokens numprompttokens numinputtokens",
    "output_tokens": "responsetokens outputtokens generatedtokens completiontokens "
    "maxtokens maxcompletiontokens maxoutputtokens maxnewtokens outputlength "
    "numdecodetokens numoutputtokens",
    "hash_ids": "hashids",
    "chat_id": "chatid",
    "category": "category",
}
_REQUEST_FIELDS = (
    *("temperature", "top_p", "stop", "tools", "tool_choice", "parallel_tool_calls"),
    *("response_format", "structured_outputs", "chat_template_kwargs", "reasoning_effort"),
)
_NAMES |= {name: name.replace("_", "") for name in _REQUEST_FIELDS}
_FIELD = {alias: field for field, aliases in _NAMES.items() for alias in aliases.split()}
_NOT_SENT = ("hash_ids", "chat_id")  # they only tell whose trace it is
_OPTIONAL = ("time", "time_ms", "output_tokens", *_REQUEST_FIELDS)  # an empty cell is no value
_SEPARATORS = ",;\t|"
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '’\u00a0\u202f])\d{3}(\1\d{3})*")  # as in 12,345
_FENCE = re.compile(r"(`{3,}|~{3,})\w*")
_SUMMARY = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|average|avg|mean)\W*", re.IGNORECASE)
HEADER_WITHIN = 20  # lines, which leaves room for a title and comments
HEADER_CHARACTERS = 4096  # of a line that are looked at for the names of columns


@lru_cache(1024)
def _field(name: str) -> str | None:
    return _FIELD.get(re.sub(r"[^a-z]", "", name.lower()))


def _fields_among(names: list[str]) -> list[str | None]:
    """The field that each name stands for, or None."""
    fields = [_field(name) for name in names]
    plain = [name.strip().lower() for name in names]
    if "instruction" in plain and "output" in plain and "text" in plain:
        # Copies of Alpaca also have a `text`, which is the whole example with its answer.
        fields[plain.index("text")] = None
    return fields


def known_fields(record: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A record's values by field, and the names in it that are not sent."""
    fields: dict[str, Any] = {}
    given: dict[str, str] = {}
    unused = []
    for (name, value), field in zip(record.items(), _fields_among(list(record)), strict=True):
        if name and (field is None or field in _NOT_SENT):
            unused.append(name)
        if field is None or (value == "" and field in _OPTIONAL):
            continue
        if field in given and fields[field] != value:
            raise ValueError(f"both {given[field]!a} and {name!a} could be its {field}. Keep one")
        fields[field], given[field] = value, name
    return fields, unused


class _Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]

    @property
    def fields(self) -> list[str]:
        return [field for field in _fields_among(self.names) if field]


def _header(text: str) -> _Header | None:
    """The first line that names a column of prompts or of their lengths."""
    for at, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]):
        readings = []
        for separator in _SEPARATORS:
            rows = csv.reader(
                [line[:HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True
            )
            readings.append(_Header(at, separator, next(rows, [])))
        best = max(readings, key=lambda header: (len(header.fields), len(header.names)))
        if "prompt" in best.fields or "prompt_tokens" in best.fields:
            return best
    return None


def has_header(text: str) -> bool:
    """Whether a file whose name does not say so is a table, and not one prompt a line."""
    header = _header(text)
    return header is not None and len(header.fields) > 1


def records(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if (header := _header(text)) is None:
        raise ValueError(
            "no header names a column `prompt` or `Request tokens`. Separate columns by commas, "
            "semicolons, tabs or bars; name the file .txt if each line is a prompt"
        )
    skipped, separator, names = header
    used = header.fields
    if twice := next((field for field in used if used.count(field) > 1), None):
        raise ValueError(f"line {skipped + 1}: two columns could be the {twice}. Keep one")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = "".join(text.split("\n", skipped + 1)[skipped + 1 :])
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    labels: Counter[str] = Counter()  # the first cell of each row that is not empty
    place = label = ""
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells == [name.strip() for name in names]:
                continue
            place, label = f"line {skipped + 1 + reader.line_num}", next(filter(None, cells))
            labels[label] += 1
            refuse_fence(place, label)
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{place} has more cells than the header. Quote any that hold {separator!r}"
                )
            cells += [""] * (len(names) - len(cells))
            yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"line {skipped + 1 + reader.line_num}: {error}") from None
    if labels.total() > 1 and labels[label] == 1 and _SUMMARY.fullmatch(label):
        raise ValueError(f"{place} begins with {label!a}, so it may sum up the others. Delete it")


def refuse_fence(place: str, text: str) -> None:
    """What stands around a fence, in a chat's answer or a page, is not prompts either."""
    if _FENCE.fullmatch(text):
        raise ValueError(f"{place} is a Markdown fence. Keep only what is between the fences")


def whole(value: Any) -> int:
    """A count, which a spreadsheet may have written with a mark between its thousands."""
    if isinstance(value, str):
        text = value.strip()
        if _GROUPED.fullmatch(text):
            if re.fullmatch(r"\d+[.,]000", text):
                raise ValueError(
                    f"{text!a} could be {text[:-4]} or {text[:-4]}000. Write one of those"
                )
            return int(re.sub(r"\D", "", text))
        value = decimal(text)
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise ValueError(f"{ascii(value)[:60]} is not a count of tokens")
    return int(value)


def decimal(text: str) -> float | str:
    """A number with a point or a comma, or else the text as it is."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return text


def seconds(value: Any, unit: float) -> float:
    """A number of `unit` seconds, or a date."""
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"the time {text!a} could have a decimal comma or a thousands one")
        if isinstance(value := decimal(text), str):
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                raise ValueError(
                    f"the time {text[:60]!a} is neither seconds nor like 2026-01-31 12:00:00"
                ) from None
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < math.inf:
        raise ValueError(f"{ascii(value)[:60]} is not a time")
    return float(value) * unit
