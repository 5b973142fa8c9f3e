"""Reads the requests of a benchmark from a file, whatever its format."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from spectre.bench import tables
from spectre.errors import SetupError

OWN = Path(__file__).with_name("prompts.txt")
MAX_FILE_BYTES = 1 << 30
MAX_TOKENS = 1 << 20
CHARACTERS_A_TOKEN = 4.6
Message = dict[str, str]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
_BLANK = re.compile(r"[\s,\ufeff\x1a]*")


class Prompt(NamedTuple):
    messages: list[Message]
    max_tokens: int | None = None
    at: float | None = None  # seconds into a trace
    length: int | None = None  # in tokens, where a trace gives that and no text

    def chat(self, index: int) -> list[Message]:
        """A prompt of a given length is made of our own: some as notes, then one to answer."""
        if self.length is None:
            return self.messages
        own = [prompt.messages[0]["content"] for prompt in _own()]
        question, wanted = own[index % len(own)], int(self.length * CHARACTERS_A_TOKEN)
        notes = f"Notes {index}: " + " ".join(
            own[(index * 7 + at) % len(own)] for at in range(wanted // 40)
        )
        return [_user(f"{notes[: max(wanted - len(question), 0)]}\n\n{question}".strip())]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


@cache
def _own() -> list[Prompt]:
    return read_prompts(OWN)


def read_prompts(path: Path) -> list[Prompt]:
    try:
        prompts = list(_parse(_text(path), path.suffix.lower()))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    if not prompts:
        raise SetupError(f"{path} has no prompts")
    return prompts


def _text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1) if path.stat().st_size <= MAX_FILE_BYTES else None
    if raw is None or len(raw) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES >> 30} GiB; use a part of it")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Unpack it, or save it as UTF-8 text") from None
    if "\0" in text:
        raise ValueError("it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8 text")
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def _parse(text: str, suffix: str) -> Iterator[Prompt]:
    looks_json = re.match(r'\s*(\[\s*[{"\]]|\{\s*")', text)
    if looks_json or suffix in (".json", ".jsonl", ".ndjson"):
        records = _json_records(text)
    elif suffix in (".csv", ".tsv") or tables.has_header(text):
        records = tables.records(text)
    else:
        records = ((f"line {at}", line) for at, line in enumerate(text.split("\n"), 1))
    for place, record in records:
        try:
            if prompt := _prompt(record):
                yield prompt
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def _json_records(text: str) -> Iterator[tuple[str, Any]]:
    decoder, at, line, counted = json.JSONDecoder(), 0, 1, 0
    while (at := _BLANK.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply") from None
        if isinstance(value, list):
            yield from ((f"entry {index}", item) for index, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(record: Any) -> Prompt | None:
    """None for a record with nothing to send: a blank one, or a trace's failed request."""
    if isinstance(record, str):
        return Prompt([_user(record.strip())]) if record.strip() else None
    if not isinstance(record, dict):
        raise ValueError("it is neither text nor an object")
    record = {key: value for key, value in record.items() if value is not None}
    fields = tables.known_fields(record)
    length, most = (_count(fields, name) for name in ("prompt_tokens", "output_tokens"))
    at = tables.seconds(fields["time"]) if "time" in fields else None
    messages = _messages(fields)
    if messages is None and length is None:
        raise ValueError(
            "it has no prompt, messages, conversations, turns or count of request tokens, only "
            + (ascii(list(record))[1:-1][:200] or "null or nothing")
        )
    if most == 0 or not (messages or length):
        return None
    return Prompt(messages or [], most, at, None if messages else length)


def _count(fields: dict[str, Any], name: str) -> int | None:
    if name not in fields:
        return None
    if not 0 <= (count := tables.whole(fields[name])) <= MAX_TOKENS:
        raise ValueError(f"a count of tokens runs from 0 to {MAX_TOKENS}, and {count} does not")
    return count


def _messages(fields: dict[str, Any]) -> list[Message] | None:
    if "messages" in fields:
        return _conversation(fields["messages"], "last")
    if "conversations" in fields:
        return _conversation(fields["conversations"], "first")
    text = fields.get("prompt")
    if isinstance(turns := fields.get("turns"), list):
        text = turns[0] if turns else ""
    if text is not None and not isinstance(text, str):
        raise ValueError("its prompt is not text")
    return None if text is None else [_user(text)] if text.strip() else []


def _conversation(turns: Any, until: str) -> list[Message]:
    """Up to the first or the last turn of the user's, so that there is something to answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("its conversation is not a list of objects")
    messages = []
    for turn in ({key.lower(): value for key, value in turn.items()} for turn in turns):
        role, text = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not isinstance(role, str) or not isinstance(text, str):
            raise ValueError("each turn needs a role (or `from`), and text as content (or `value`)")
        messages.append({"role": _ROLES.get(role.lower(), role.lower()), "content": text})
    asks = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asks:
        return []
    if until == "last":
        return messages[: asks[-1] + 1]
    return [each for each in messages[: asks[0]] if each["role"] == "system"] + [messages[asks[0]]]
