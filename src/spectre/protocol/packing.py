"""The arrays of an ask and of a reply, to and from the bytes that their messages carry."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.protocol import messages as wire

Array = NDArray[Any]

# A confidence travels as one byte, its score: 0 to TOP_SCORE stand for 0 to 1.
TOP_SCORE = 254
UNKNOWN_SCORE = 255
ABSENT = -1  # in `passed` it marks a missing branch, and in `tokens` it ends a branch early


class Updates(NamedTuple):
    """What an ask says of each of its sessions."""

    sessions: Array
    starts: Array  # how many tokens the session holds already
    committed: Array  # how many of its row of `tokens` have been committed since
    pending: Array  # how many drafts follow those, which the target is verifying now
    tokens: Array  # [session, token]


class Drafted(NamedTuple):
    """What a reply has for each of its sessions, the likeliest branch first."""

    sessions: Array
    passed: Array  # [session, branch]: how many pending drafts come before the branch's tokens
    tokens: Array  # [session, branch, token]
    scores: Array  # [session, branch, token]

    @classmethod
    def nothing(cls, sessions: Array) -> "Drafted":
        """Says only that these sessions are up to date."""
        none = np.zeros((len(sessions), 0, 0), np.int32)
        return cls(sessions, np.zeros((len(sessions), 0), np.int8), none, none)


_UPDATE_TYPES, _DRAFTED_TYPES = ("<i8", "<i4", "<i4", "<i4", "<i4"), ("<i8", "i1", "<i4", "u1")


def _packed(arrays: Updates | Drafted, types: tuple[str, ...]) -> dict[str, Any]:
    fields = zip(arrays._fields, arrays, types, strict=True)
    return {name: array.astype(kind, copy=False).tobytes() for name, array, kind in fields}


def pack_ask(ask_id: int, updates: Updates, **fields: Any) -> wire.Ask:
    return wire.Ask(ask_id, **fields, **_packed(updates, _UPDATE_TYPES))


def pack_reply(ask_id: int, drafted: Drafted, seconds: float = 0.0) -> wire.Reply:
    _, outcomes, length = drafted.tokens.shape
    return wire.Reply(ask_id, [], seconds, length, outcomes, **_packed(drafted, _DRAFTED_TYPES))


def _array(packed: bytes, kind: str, *shape: int) -> Array:
    try:
        return np.frombuffer(packed, kind).reshape(shape)
    except ValueError:
        raise wire.MalformedError("the sizes of its arrays do not agree") from None


def unpack_ask(ask: wire.Ask) -> Updates:
    """Checks the arrays' sizes. Whoever uses their values checks those."""
    count = len(ask.sessions) // 8
    if (width := len(ask.tokens) // max(4 * count, 1)) > wire.MAX_ASK_TOKENS:
        raise wire.MalformedError(f"it has over {wire.MAX_ASK_TOKENS} tokens for a session")
    columns = (_array(each, "<i4", count) for each in (ask.starts, ask.committed, ask.pending))
    sessions, tokens = _array(ask.sessions, "<i8", count), _array(ask.tokens, "<i4", count, width)
    return Updates._make([sessions, *columns, tokens])


def unpack_reply(reply: wire.Reply) -> Drafted:
    """Checks the arrays' sizes. Whoever uses their values checks those."""
    shape = len(reply.sessions) // 8, reply.outcomes, reply.length
    return Drafted(
        _array(reply.sessions, "<i8", shape[0]),
        _array(reply.passed, "i1", *shape[:2]),
        _array(reply.tokens, "<i4", *shape),
        _array(reply.scores, "u1", *shape),
    )


def scores_of(confidences: Array) -> NDArray[np.uint8]:
    return np.asarray(np.rint(np.fmax(np.fmin(confidences, 1), 0) * TOP_SCORE), np.uint8)
