"""The arrays of asks and replies cross the link unchanged, and have the documented bytes."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rigs.peer import Update, ask_of
from spectre.protocol import messages as wire
from spectre.protocol.packing import TOP_SCORE, pack_reply, scores_of, unpack_ask, unpack_reply
from spectre.speculation.drafter.branches import Branch, to_arrays, to_lists

ASK = ask_of(3, Update(7, 3, [8], [9, 10]), Update(2, 6, [1]), length=3, outcomes=2)
BRANCHES = [[Branch(2, [11, 12, 13], [1, 0.5, 0.25]), Branch(0, [4, 5], [])]]
REPLY = pack_reply(3, to_arrays(np.array([7]), BRANCHES))


@st.composite
def branch(draw):
    tokens = draw(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=17))
    size = len(tokens) * draw(st.booleans())
    scores = draw(st.lists(st.integers(0, TOP_SCORE), min_size=size, max_size=size))
    return Branch(draw(st.integers(0, 16)), tokens, [score / TOP_SCORE for score in scores])


@given(st.dictionaries(st.integers(0, 2**63 - 1), st.lists(branch(), max_size=4), max_size=5))
def test_branches_of_any_shape_arrive_as_they_were_sent(branches):
    sent = pack_reply(1, to_arrays(np.array(list(branches), np.int64), list(branches.values())))
    drafted = unpack_reply(wire.decode_for_target(wire.encode(sent)))
    assert dict(zip(drafted.sessions.tolist(), to_lists(drafted), strict=True)) == branches


def int32(*values):
    return b"".join(value.to_bytes(4, "little", signed=True) for value in values)


def test_the_examples_in_the_protocol_have_these_bytes():
    assert (ASK.sessions, ASK.starts) == (int32(7, 0, 2, 0), int32(3, 6))
    assert (ASK.committed, ASK.pending) == (int32(1, 1), int32(2, 0))
    assert ASK.tokens == int32(8, 9, 10, 1, 0, 0)
    assert (REPLY.id, REPLY.outcomes, REPLY.length, REPLY.sessions) == (3, 2, 3, int32(7, 0))
    assert (list(REPLY.passed), REPLY.tokens) == ([2, 0], int32(11, 12, 13, 4, 5, -1))
    assert list(REPLY.scores) == [254, 127, 64, 255, 255, 255]


@pytest.mark.parametrize(
    ("message", "name"),
    [(ASK, name) for name in ("sessions", "starts", "committed", "pending", "tokens")]
    + [(REPLY, name) for name in ("sessions", "passed", "tokens", "scores")],
)
def test_an_array_of_the_wrong_size_is_malformed(message, name):
    short = msgspec.structs.replace(message, **{name: getattr(message, name)[:-1]})
    with pytest.raises(wire.MalformedError):
        (unpack_ask if message is ASK else unpack_reply)(short)


def test_an_ask_has_a_limit_on_each_sessions_tokens():
    most = wire.MAX_ASK_TOKENS
    assert unpack_ask(ask_of(1, Update(1, 0, [5] * most))).tokens.shape == (1, most)
    with pytest.raises(wire.MalformedError):
        unpack_ask(ask_of(1, Update(1, 0, [5] * (most + 1))))


def test_any_confidence_has_a_known_score():
    assert scores_of(np.array([-1, 0.5, 2, np.inf, np.nan])).tolist() == [0, 127, 254, 254, 254]
