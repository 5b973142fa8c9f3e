"""What crosses the link. docs/protocol.md is the specification."""

from typing import Annotated

import msgspec
from msgspec import Meta

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 8 << 20
MAX_MESSAGE_TOKENS = 1 << 20
MAX_SESSIONS = 4096
MAX_DEPTH = 16
MAX_BRANCHES = 16
MAX_SECONDS = 3600
# A feature that a target may list in its hello: it reads replies packed as arrays.
PACKED = "packed"
# A noise that a drafter may list in its welcome, beside Spectre's own.
VLLM_NOISE = "vllm"

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Serial = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Text = Annotated[str, Meta(max_length=512)]


class Wire(msgspec.Struct, omit_defaults=True, gc=False):
    """Fields travel by name and unknown ones are skipped, so a later release can add some."""


class Sampling(Wire):
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_k: Count = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Share = 0.0
    key: Serial = 0
    noise: Text = ""  # by default, Spectre's own
    first_index: Annotated[int, Meta(ge=0, lt=1 << 30)] = 0  # of the answer's first token


class Hello(Wire, tag="hello"):
    """The handshake, repeated as a ping."""

    version: int
    model: Text = ""
    fingerprint: Text = ""
    features: Annotated[list[Text], Meta(max_length=64)] = []
    base_fingerprint: Text = ""  # leaves out the added tokens


class Welcome(Wire, tag="welcome"):
    version: int
    model: Text = ""
    fingerprint: Text = ""
    window: Count = 0
    lending: bool = True
    load: Share = 0.0
    stops: bool = False  # whether it stops drafting early, as `Ask.least` allows
    noises: Annotated[list[Text], Meta(max_length=64)] = []  # that it has, beside Spectre's own
    base_fingerprint: Text = ""
    idle: bool = False  # whether it knows that it has had no users of its own lately


class Refuse(Wire, tag="refuse"):
    reason: Text


class Open(Wire):
    # Negative when the start of the answer was cut to fit the drafter's window.
    answer_start: Annotated[int, Meta(gt=-(1 << 30), lt=1 << 30)]
    sampling: Sampling


class Ask(Wire):
    """Commits `tokens` at `start`, then asks for `depth` drafts.

    With `outcomes`, the target is verifying `pending` now, and the drafts follow a guess at
    the verdict.
    """

    session: Serial
    start: Count
    tokens: Annotated[list[Count], Meta(max_length=MAX_MESSAGE_TOKENS)]
    depth: Annotated[int, Meta(ge=0, le=MAX_DEPTH)] = 0
    pending: Annotated[list[Count], Meta(max_length=MAX_DEPTH)] = []
    outcomes: Annotated[int, Meta(ge=0, le=MAX_BRANCHES)] = 0
    open: Open | None = None
    least: Share = 0.0  # drafting may stop once the product of the confidences is below this


class Asks(Wire, tag="round"):
    round: Serial
    asks: Annotated[list[Ask], Meta(max_length=MAX_SESSIONS)] = []
    closed: Annotated[list[Serial], Meta(max_length=MAX_SESSIONS)] = []
    verdict_in: Seconds = 0.0


class Branch(Wire):
    """`drafts` come next if the tokens committed from `start` on are `assumed`."""

    start: Count
    assumed: Annotated[list[Count], Meta(max_length=MAX_DEPTH + 1)]
    drafts: Annotated[list[Count], Meta(max_length=MAX_DEPTH)]
    confidences: Annotated[list[Share], Meta(max_length=MAX_DEPTH)] = []


class Reply(Wire):
    session: Serial
    round: Serial
    branches: Annotated[list[Branch], Meta(max_length=MAX_BRANCHES)] = []


class Packed(Wire):
    """The replies to one round's asks, as arrays. `protocol/packing.py` writes and reads them."""

    round: Serial
    branches: Annotated[int, Meta(ge=0, le=MAX_BRANCHES)]
    depth: Annotated[int, Meta(ge=0, le=MAX_DEPTH)]
    sessions: Annotated[bytes, Meta(max_length=8 * MAX_SESSIONS)]
    starts: bytes
    assumed: bytes
    tokens: bytes
    confidences: bytes


class Ended(Wire):
    session: Serial
    cause: Text


class Drafts(Wire, tag="drafts"):
    replies: Annotated[list[Reply], Meta(max_length=MAX_SESSIONS)] = []
    ended: Annotated[list[Ended], Meta(max_length=MAX_SESSIONS)] = []
    seconds: Seconds = 0.0  # since the last of these asks arrived
    packed: Annotated[list[Packed], Meta(max_length=MAX_SESSIONS)] = []


UNKNOWN, FULL, TOO_LONG, PAUSED = "unknown", "full", "too_long", "paused"

ToDrafter = Hello | Asks
ToTarget = Welcome | Refuse | Drafts

encode = msgspec.msgpack.Encoder().encode
_to_drafter = msgspec.msgpack.Decoder(ToDrafter)
_to_target = msgspec.msgpack.Decoder(ToTarget)
# Deep nesting and bad UTF-8 raise errors of Python's own, not msgspec's.
_MALFORMED = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


class MalformedError(Exception):
    """A frame that is no message of this protocol."""


def decode_for_drafter(frame: bytes) -> ToDrafter:
    try:
        message: ToDrafter = _to_drafter.decode(frame)
    except _MALFORMED as error:
        raise MalformedError(ascii(str(error)[:200])) from None
    return message


def decode_for_target(frame: bytes) -> ToTarget:
    try:
        message: ToTarget = _to_target.decode(frame)
    except _MALFORMED as error:
        raise MalformedError(ascii(str(error)[:200])) from None
    return message


def same_ids(one: Hello | Welcome, other: Hello | Welcome) -> bool:
    """Whether their tokenizers differ in nothing but added tokens."""
    nearly = bool(one.base_fingerprint) and one.base_fingerprint == other.base_fingerprint
    return nearly or one.fingerprint == other.fingerprint


def mismatch(target: Hello, drafter: Welcome) -> str | None:
    """Why these two cannot pair, in words that make sense in either one's log."""
    if target.version != drafter.version:
        return (
            f"the target speaks protocol version {target.version} and the drafter {drafter.version}"
        )
    if not same_ids(target, drafter):
        return (
            f"the tokenizers differ: the target {ascii(target.model)[:150]} and the drafter "
            f"{ascii(drafter.model)[:150]} do not give tokens the same ids. "
            "Start the drafter with --lend-tokenizer and the target's model"
        )
    return None
