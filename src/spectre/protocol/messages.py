"""What crosses the link. docs/protocol.md is the specification."""

from typing import Annotated

import msgspec
from msgspec import Meta

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 8 << 20
MAX_MESSAGE_TOKENS = 1 << 20
MAX_SESSIONS = 4096
CPU = "cpu"  # as a drafter's device
MAX_DEPTH = 16
MAX_BRANCHES = 16
MAX_ASK_TOKENS = 256  # for each session of an ask
MAX_SECONDS = 3600
# A drafter that does not have the noise that a request names drafts greedily.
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
    base_fingerprint: Text = ""  # leaves out the added tokens
    # For the drafter's metrics: its drafts that the target has judged so far, and accepted.
    judged: Serial = 0
    accepted: Serial = 0


class Welcome(Wire, tag="welcome"):
    version: int
    model: Text = ""
    fingerprint: Text = ""
    window: Count = 0
    lending: bool = True
    load: Share = 0.0
    base_fingerprint: Text = ""
    idle: bool = False  # whether it knows that it has had no users of its own lately
    device: Text = ""  # CPU, or its GPU's UUID, by which a target finds that the two share it
    room: Count = 0  # the tokens that this target's sessions could hold in all, or 0 if unknown


class Refuse(Wire, tag="refuse"):
    reason: Text


class Open(Wire):
    session: Serial
    tokens: Annotated[list[Count], Meta(min_length=1, max_length=MAX_MESSAGE_TOKENS)]
    # Negative when the start of the answer was cut out.
    answer_start: Annotated[int, Meta(gt=-(1 << 30), lt=1 << 30)]
    sampling: Sampling
    salt: Annotated[bytes, Meta(max_length=64)] = b""  # cached prefixes are shared only under one
    omitted: Count = 0  # how many of the request's tokens were cut out of the middle


class Ask(Wire, tag="ask"):
    """Closes sessions, opens sessions, and brings a batch of them up to date to draft.

    The last five fields are arrays, which `protocol/packing.py` writes and reads.
    """

    id: Serial
    closed: Annotated[list[Serial], Meta(max_length=MAX_SESSIONS)] = []
    opens: Annotated[list[Open], Meta(max_length=MAX_SESSIONS)] = []
    verdict_in: Seconds = 0.0
    length: Annotated[int, Meta(ge=0, le=1 + MAX_DEPTH)] = 0  # of a branch; 0 asks for none
    outcomes: Annotated[int, Meta(ge=1, le=MAX_BRANCHES)] = 1
    least: Share = 0.0  # drafting may stop once every product of confidences is below this
    sessions: Annotated[bytes, Meta(max_length=8 * MAX_SESSIONS)] = b""
    starts: bytes = b""
    committed: bytes = b""
    pending: bytes = b""
    tokens: bytes = b""


class Ended(Wire):
    session: Serial
    cause: Text


class Reply(Wire, tag="reply"):
    """Answers one ask, for some or all of its sessions. The last four fields are arrays."""

    id: Serial = 0
    ended: Annotated[list[Ended], Meta(max_length=MAX_SESSIONS)] = []
    seconds: Seconds = 0.0  # since the ask arrived
    length: Annotated[int, Meta(ge=0, le=1 + MAX_DEPTH)] = 0
    outcomes: Annotated[int, Meta(ge=0, le=MAX_BRANCHES)] = 0
    sessions: Annotated[bytes, Meta(max_length=8 * MAX_SESSIONS)] = b""
    passed: bytes = b""
    tokens: bytes = b""
    scores: bytes = b""


UNKNOWN, FULL, TOO_LONG, PAUSED = "unknown", "full", "too_long", "paused"

ToDrafter = Hello | Ask
ToTarget = Welcome | Refuse | Reply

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
