"""Replies packed as arrays mean what replies spelled out do."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre.protocol import messages as wire
from spectre.protocol.packing import Branches, Finished, pack, read_replies, spell_out


@st.composite
def finished(draw):
    width, depth = draw(st.integers(0, 4)), draw(st.integers(1, 4))

    def some(values, count):
        return draw(st.lists(values, min_size=count, max_size=count))

    tokens = some(st.integers(0, 2**31 - 1), width * (depth + 1))
    confidences = some(st.floats(0, 1), width * depth * draw(st.booleans()))
    branches = Branches(some(st.integers(1, 3), width), tokens, confidences)
    session, number = draw(st.integers(0, 2**63 - 1)), draw(st.integers(1, 2))
    return Finished(session, number, 5 * bool(width), [8, 9], branches)


def received(message):
    found = read_replies(wire.decode_for_target(wire.encode(message)), {1: 5, 2: 5})
    return [[np.asarray(part).tolist() for part in replies] for replies in found]


@given(st.lists(finished(), max_size=5))
def test_both_forms_read_alike(replies):
    packed, spelled = wire.Drafts(packed=pack(replies)), wire.Drafts(list(map(spell_out, replies)))
    assert received(packed) == received(spelled)


def test_the_example_in_the_protocol_has_these_bytes():
    branches = Branches([3, 1], [11, 4, 12, 5, 13, 6], [1, 0.5, 0.25, 0])
    [packed] = pack([Finished(7, 2, 4, [9, 10], branches)])
    assert (packed.round, packed.branches, packed.depth) == (2, 2, 2)
    assert (packed.sessions, packed.starts) == (b"\7\0\0\0\0\0\0\0", b"\4\0\0\0")
    assert (list(packed.assumed), list(packed.tokens[::4])) == ([3, 1], [11, 4, 12, 5, 13, 6])
    assert list(packed.confidences) == [254, 127, 64, 0]


@pytest.mark.parametrize("name", ["sessions", "starts", "assumed", "tokens", "confidences"])
def test_an_array_of_the_wrong_size_is_malformed(name):
    [packed] = pack([Finished(7, 2, 4, [], Branches.single([], [5], [1.0]))])
    short = msgspec.structs.replace(packed, **{name: getattr(packed, name)[:-1]})
    with pytest.raises(wire.MalformedError):
        read_replies(wire.Drafts(packed=[short]), {2: 1})


def test_replies_that_nobody_awaits_are_not_read():
    branch = wire.Branch(0, [], [1] * 16)
    flood = [wire.Reply(session, session % 64, [branch] * 16) for session in range(4096)]
    [replies] = read_replies(wire.Drafts(flood), {3: 2})
    assert (replies.round, replies.sessions.tolist()) == (3, [3, 67])
