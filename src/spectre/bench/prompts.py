"""Reads the requests of a benchmark from a file, whatever its format."""

import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from spectre.bench import tables
from spectre.bench.conversations import Message, answer_of, is_answer, messages_of, user_message
from spectre.bench.request_fields import options_of
from spectre.errors import SetupError

log = logging.getLogger(__name__)

OWN = Path(__file__).with_name("prompts.txt")
MAX_FILE_BYTES = 1 << 30
MAX_TOKENS = 1 << 20
CHARACTERS_A_TOKEN = 4.6  # in the built-in prompts, from which those of a given length are made
SHORTEST_OWN = 40  # characters; each built-in prompt has at least this many
SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_BATCH_ROUTES = ("/completions", "/responses")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{"\]]|\{\s*")')
# Files that were joined end to end have a byte-order mark where each began.
_BETWEEN_JSON_VALUES = re.compile(r"[\s,\ufeff]*")


class Prompt(NamedTuple):
    messages: list[Message]
    max_tokens: int | None = None
    at: float | None = None  # seconds into a trace
    length: int | None = None  # in tokens, where a trace gives that and no text
    prediction: str | None = None
    options: dict[str, Any] = {}  # its own fields of the request, such as `temperature`
    category: str = ""
    answer: Message | None = None  # as a log has it

    def chat(self, index: int) -> list[Message]:
        """A prompt of a given length is made of our own: some as notes, then one to answer."""
        if self.length is None:
            return self.messages
        own = [prompt.messages[0]["content"] for prompt in _own()]
        question, characters = own[index % len(own)], int(self.length * CHARACTERS_A_TOKEN)
        # Each request begins differently, so that no prefix cache knows it.
        chosen = (own[(index * 7 + at) % len(own)] for at in range(characters // SHORTEST_OWN))
        notes = f"Notes {index}: {' '.join(chosen)}"[: max(characters - len(question), 0)]
        return [user_message(f"{notes}\n\n{question}".strip())]


@cache
def _own() -> list[Prompt]:
    return read_prompts(OWN)


def read_prompts(
    path: Path, time_unit: str | None = None, *, answers: bool = False
) -> list[Prompt]:
    """`time_unit` is that of the timestamps, where they are numbers. By default the file tells.

    With `answers`, the file is a log, and each record's answer is read too.
    """
    prompts, ignored = [], dict[str, None]()
    try:
        for place, record in _records(_read_text(path), path.suffix.lower()):
            try:
                prompt, unused = _prompt(record, time_unit, answers)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            prompts += [prompt] if prompt else []
            ignored |= dict.fromkeys(unused)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    if not prompts:
        raise SetupError(f"{path} has no prompts")
    if ignored:
        log.info("These fields of %s are not sent: %s", path.name, _listed(list(ignored)))
    return prompts


def by_turns(prompts: list[Prompt]) -> list[Prompt]:
    """An order whose first few have every category, and then each in proportion to its size.

    A run takes only the first so many, and a file is often sorted by category.
    """
    sizes, seen, places = Counter(prompt.category for prompt in prompts), Counter[str](), []
    for prompt in prompts:
        places.append(seen[prompt.category] / sizes[prompt.category])
        seen[prompt.category] += 1
    return [prompts[at] for at in sorted(range(len(prompts)), key=places.__getitem__)]


def _listed(names: list[str]) -> str:
    return ", ".join(map(ascii, names))[:200]


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        # A pipe has no size, so the limit is also on what is read.
        raw = file.read(MAX_FILE_BYTES + 1) if path.stat().st_size <= MAX_FILE_BYTES else None
    if raw is None or len(raw) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES >> 30} GiB; use a part of it")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Unpack it, or save it as UTF-8 text") from None
    if "\0" in text:
        raise ValueError("it is binary. Unpack it, or save it as UTF-8 text")
    return text


def _records(text: str, suffix: str) -> Iterator[tuple[str, Any]]:
    """Each record, with its place in the file."""
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        return _json_records(text)
    if suffix in (".csv", ".tsv") or tables.has_header(text):
        return tables.records(text)
    return _lines(text)


def _lines(text: str) -> Iterator[tuple[str, str]]:
    for at, line in enumerate(text.split("\n"), 1):
        tables.refuse_fence(f"line {at}", line.strip())
        yield f"line {at}", line


def _json_records(text: str) -> Iterator[tuple[str, Any]]:
    """Takes values one after another, which covers both a JSON list and JSON lines."""
    decoder, at, line, counted = json.JSONDecoder(), 0, 1, 0
    while (at := _BETWEEN_JSON_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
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


def _prompt(record: Any, time_unit: str | None, answers: bool) -> tuple[Prompt | None, list[str]]:
    """The prompt, and the names of the record's fields that have no part in it.

    There is no prompt for a blank record, or for a trace's failed request.
    """
    if isinstance(record, str):
        return (Prompt([user_message(record.strip())]) if record.strip() else None), []
    if not isinstance(record, dict):
        raise ValueError("it is neither text nor an object")
    record = {key: value for key, value in _out_of_batch(record).items() if value is not None}
    fields, unused = tables.known_fields(record)
    length, most = _count(fields, "prompt_tokens"), _count(fields, "output_tokens")
    messages = messages_of(fields)
    if messages is None and length is None:
        raise ValueError(
            "it has no prompt, messages, conversations, turns or count of request tokens, only "
            + (_listed(list(record)) or "null or nothing")
        )
    at = _arrival(fields, time_unit)
    if most == 0 or not (messages or length):
        return None, unused
    if isinstance(category := fields.get("category", ""), dict | list):
        raise ValueError("its category is not a name")
    prompt = Prompt(
        messages or [], most, at, None if messages else length,
        options=options_of(fields), category=str(category).strip(),
    )  # fmt: skip
    if answers and messages:
        prompt = prompt._replace(answer=answer_of(record, fields))
        unused = [name for name in unused if not is_answer(name)]
    return prompt, unused


def _out_of_batch(record: dict[str, Any]) -> dict[str, Any]:
    """A line of an OpenAI batch file has its request under `body`, and a log's under `request`."""
    for wrapper in ("request", "body"):
        if isinstance(body := record.get(wrapper), dict):
            if "url" in record and not str(record["url"]).endswith(_BATCH_ROUTES):
                route = ascii(record["url"])[:60]
                raise ValueError(f"it is a request to {route}, which writes no text")
            record = {key: record[key] for key in record if key not in (wrapper, "url")} | body
    if "input" in record and isinstance(text := record.get("text"), dict):  # the Responses API's
        record = record | {"text": None, "response_format": text.get("format")}
    return record


def _count(fields: dict[str, Any], name: str) -> int | None:
    if name not in fields:
        return None
    if not 0 <= (count := tables.whole(fields[name])) <= MAX_TOKENS:
        raise ValueError(f"a count of tokens runs from 0 to {MAX_TOKENS}, and {count} does not")
    return count


def _arrival(fields: dict[str, Any], unit: str | None) -> float | None:
    if "time" in fields:
        # Mooncake's traces are in milliseconds. Alibaba's have the same fields, and also a
        # `chat_id`, and are in seconds.
        is_mooncake = "hash_ids" in fields and "chat_id" not in fields
        return tables.seconds(fields["time"], SECONDS_IN[unit or ("ms" if is_mooncake else "s")])
    if "time_ms" in fields:
        return tables.seconds(fields["time_ms"], SECONDS_IN[unit or "ms"])
    return None
