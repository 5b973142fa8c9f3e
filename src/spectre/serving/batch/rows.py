"""Reads the rows of an OpenAI batch file. A bad row spoils no other."""

import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from spectre.serving import limits
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.dialects.schemas.completions import ChoicesRequest
from spectre.serving.errors import ApiError
from spectre.serving.http.bodies import parse

_SCHEMAS: dict[str, type[ChoicesRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
# A JSON list, or objects that are indented as `jq` prints them. Neither has a row on each line.
_DOCUMENT = re.compile(r"\s*(\[\s*[{\]]|\{[ \t]*\n)")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
# Files that were joined each bring their byte order mark, and a list's items their commas.
_AROUND_A_LINE = "\ufeff \t\n,"
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\]*)"')
# These stand for the bytes that could not be decoded.
_UNDECODED = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    place: str  # such as "line 7"
    custom_id: str | int | None
    # The same for the same request in a later run, wherever it then stands in the file.
    digest: str
    url: str = ""
    body: bytes = b""
    problem: str = ""  # why it cannot be run, if that shows without its body being parsed

    def request(self) -> ChoicesRequest:
        if self.problem:
            raise ApiError(self.problem)
        return parse(self.body, _SCHEMAS[self.url])


class _Unread(NamedTuple):
    text: str
    problem: str


def read_rows(raw: bytes) -> list[Row]:
    """Raises `ValueError` if it is no batch file at all."""
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), "surrogateescape").read()
    rows, seen, has_object = [], Counter[str](), False
    for place, value in _document(text) if _DOCUMENT.match(text) else _lines(text):
        row, has_object = _row(place, value), has_object or isinstance(value, dict)
        seen[row.digest] += 1  # a request may be repeated on purpose, for another sample
        rows.append(row._replace(digest=f"{row.digest}-{seen[row.digest]}"))
    if rows and not has_object:
        advice = "Save it as JSON lines, unpacked, with one request on each"
        raise ValueError(f"it has no request ({rows[0].place}: {rows[0].problem}). {advice}")
    return rows


def _lines(text: str) -> Iterator[tuple[str, Any]]:
    # Not `splitlines`, which would also cut at separators that a JSON string may hold.
    for number, whole in enumerate(text.split("\n"), 1):
        if not (line := whole.strip(_AROUND_A_LINE)):
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            value = _Unread(line, f"it is not JSON: {getattr(error, 'msg', error)}")
        yield f"line {number}", value


def _document(text: str) -> Iterator[tuple[str, Any]]:
    """Nothing tells where a broken row ends here, so one makes the whole file unreadable."""
    decoder, at, values = json.JSONDecoder(), 0, []
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
        values += value if isinstance(value, list) else [value]
    return ((f"entry {number}", value) for number, value in enumerate(values, 1))


def _with_integers(body: Any) -> Any:
    """pandas writes 32 as 32.0 if its column has a gap, and vLLM takes that for `max_tokens`."""
    if not isinstance(body, dict):
        return body
    whole = (key for key, each in body.items() if isinstance(each, float) and each.is_integer())
    return body | {key: int(body[key]) for key in whole}


def _row(place: str, value: Any) -> Row:
    if isinstance(value, _Unread):
        found = _CUSTOM_ID.search(value.text)
        return Row(place, found[1] if found else None, "", problem=value.problem)
    if not isinstance(value, dict):
        return Row(place, None, "", problem="it is not a JSON object")
    # A data frame's index makes a number of it, which is returned as it came.
    if not isinstance(custom_id := value.get("custom_id"), str | int):
        return Row(place, None, "", problem="custom_id: give a text that names the request")
    url, text = value.get("url"), json.dumps(_with_integers(value.get("body")), ensure_ascii=False)
    body = text.encode(errors="backslashreplace")
    if _UNDECODED.search(f"{custom_id}{text}"):
        problem = "it is not UTF-8. Save the file as UTF-8"
    elif str(value.get("method", "POST")).upper() != "POST":
        problem = "method: it must be POST"
    elif not (isinstance(url, str) and url in _SCHEMAS):
        problem = f"url: give {' or '.join(_SCHEMAS)}"
    elif not isinstance(value.get("body"), dict):
        problem = "body: give the request as a JSON object"
    elif len(body) > limits.BODY_BYTES:
        problem = f"body: it is over {limits.BODY_BYTES} bytes"
    else:
        digest = hashlib.sha256(json.dumps([custom_id, url]).encode() + body).hexdigest()
        return Row(place, custom_id, digest, url, body)
    return Row(place, custom_id, "", problem=problem)
