"""What every body is built from.

A field that cannot change an answer is accepted and ignored. One that could, and that no body
declares, is refused by name.
"""

from collections.abc import Sequence
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from spectre.engine.commands import MAX_LOGPROBS
from spectre.serving import limits

Integer = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
TopCount = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
# An error quotes this much of a type that the client sent.
_QUOTED_CHARACTERS = 64
# The types of part, in any dialect, that are not plain text.
_MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image"], "An image"),
    **dict.fromkeys(["document", "file", "input_file"], "A file"),
    "input_audio": "A recording",
}


class Body(BaseModel):
    """A class has its bases' `ignored` and `harmless` as well as its own."""

    model_config = ConfigDict(extra="forbid")
    # Fields that cannot change an answer, whatever their value.
    ignored: ClassVar[set[str]] = set()
    # Fields that are not supported, each with the one value that asks for nothing.
    harmless: ClassVar[dict[str, Any]] = {}
    _keys: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        cls._keys = frozenset(field.alias or name for name, field in cls.model_fields.items())
        family = [each for each in cls.__mro__ if issubclass(each, Body)]
        cls.ignored = {key for each in family for key in each.ignored} - cls._keys
        cls.harmless = {key: value for each in family for key, value in each.harmless.items()}

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for key, value in given.items():
            if value is None or key in cls.ignored or _same(value, cls.harmless.get(key)):
                continue
            if key not in cls._keys:
                # Only this key is kept, or a million unknown keys would make a million errors.
                return {key: value}
            kept[key] = value
        return kept


def _same(value: object, other: object) -> bool:
    """As in JSON, where 1 is 1.0 but is not true."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def by_type(
    bodies: UnionType | type[Body], *, usual: str | None = None, words: Sequence[str] = ()
) -> GetPydanticSchema:
    """Picks one of several bodies by its `type`, which is `usual` if absent, or one of `words`.

    pydantic's own unions would put the type in an error's path, where the client has no such field.
    """
    listed: Sequence[Any] = get_args(bodies) or [bodies]
    classes = {
        kind: body for body in listed for kind in get_args(body.model_fields["type"].annotation)
    }
    options = ", ".join([*words, *classes])

    def pick(given: Any) -> Any:
        if given in words:
            return given
        kind = (given.get("type") or usual) if isinstance(given, dict) else None
        if not isinstance(kind, str):
            raise ValueError(f"give {' or '.join([*words, 'an object with a type'])}")
        if kind not in classes:
            raise ValueError(f"{kind[:_QUOTED_CHARACTERS]} is not supported. Give one of {options}")
        return classes[kind].model_validate(given | {"type": kind})

    def schema(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        described = handler.generate_schema(bodies | Literal[tuple(words)] if words else bodies)
        return core_schema.no_info_plain_validator_function(
            pick, json_schema_input_schema=described
        )

    return GetPydanticSchema(schema)


def text_or_parts(part: Any, text_type: str = "text") -> BeforeValidator:
    """Reads a plain text as a list of one part."""

    def as_parts(given: Any) -> Any:
        return [{"type": text_type, "text": given}] if isinstance(given, str) else given

    return BeforeValidator(as_parts, str | list[part])


def without_media(parts: Any) -> Any:
    """For a tool's result. An agent cannot take one back, so a refusal would end its session."""

    def as_text(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or kind not in _MEDIA:
            return part
        return {"type": "text", "text": f"[{_MEDIA[kind]} was left out: you can read only text.]"}

    return list(map(as_text, parts)) if isinstance(parts, list) else parts


def _one_or_many(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Stops = Annotated[
    list[Stop], Field(max_length=limits.STOPS), BeforeValidator(_one_or_many, Stop | list[Stop])
]


class TextPart(Body):
    # Marks for a provider's cache, and what clients keep from an answer that they send back.
    ignored = {
        "cache_control", "prompt_cache_breakpoint", "annotations", "citations", "parsed_output",
        "id", "index",
    }  # fmt: skip
    type: Literal["text"]
    text: str


Parts = Annotated[list[TextPart], Field(fail_fast=True), text_or_parts(TextPart)]
