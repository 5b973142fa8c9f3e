"""Both roles, given messages one at a time: stale ones, past their limits, and fuzzed."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.protocol import messages as wire
from spectre.protocol.fingerprint import fingerprint
from spectre.settings import Settings
from spectre.speculation.arrays import StepTime, TokenRows
from spectre.speculation.drafter.lender import EXPIRY, MAX_PEERS, Lender, Terms
from spectre.speculation.target.sessions import SLOT_BITS
from spectre.speculation.target.speculator import Speculator

HELLO = wire.Hello(wire.PROTOCOL_VERSION, "big", "same")
WELCOME = wire.Welcome(wire.PROTOCOL_VERSION, "small", "same", window=4096)
FIRST = np.array([0])  # the slot of a lone request
LONG_AFTER = 10.0
OPEN = wire.Open(3, wire.Sampling())


def make_lender(sessions=4, kv_tokens=10_000):
    lender = Lender(WELCOME, Terms(), sessions, kv_tokens)
    lender.receive(b"peer", "", wire.encode(HELLO), 0)
    lender.take_messages(0)
    return lender


def ended_by(lender, number, *asks, address=b"peer", trust=""):
    lender.receive(address, trust, wire.encode(wire.Asks(number, list(asks))), 0)
    return [(e.session, e.cause) for _, message in lender.take_messages(0) for e in message.ended]


def make_speculator(policy="ordinary", welcome=WELCOME):
    speculator = Speculator(Settings("big", policy=policy), HELLO, vocab_size=100)
    speculator.add_drafter("a")
    speculator.receive("a", wire.encode(welcome), 0)
    return speculator


def last_ask(speculator):
    message = [m for m in speculator.outgoing("a") if getattr(m, "asks", None)][-1]
    return message.round, message.asks[0]


def reply(speculator, session, number, *branches, drafter="a"):
    message = wire.Drafts([wire.Reply(session, number, list(branches))])
    speculator.receive(drafter, wire.encode(message), 0)


def verify(speculator, drafts, committed, now):
    speculator.launched(FIRST, TokenRows.of([drafts]), 1 + len(drafts), now)
    speculator.commit(FIRST, TokenRows.of([committed]), StepTime(1 + len(drafts), 0, 0.02), now)


def until_first_repair(speculator):
    """A request with prompt [1, 2, 3] commits 4, and waits for drafts."""
    assert speculator.add([1, 2, 3], 3, 1000, wire.Sampling()) == FIRST[0]
    speculator.tick(0)
    number, ask = last_ask(speculator)
    reply(speculator, ask.session, number)
    verify(speculator, [], [4], 0)
    speculator.propose(FIRST, 0)
    return last_ask(speculator)


def test_only_new_tokens_cross_the_link():
    _, ask = until_first_repair(make_speculator())
    assert (ask.start, ask.tokens, ask.depth, ask.open) == (3, [4], 3, None)


@pytest.mark.parametrize(
    ("change", "drafts"),
    [
        ({}, [5, 6, 7]),
        ({"round": 1}, []),
        ({"session": 1}, []),
        ({"start": 3}, []),
        ({"assumed": [9]}, []),
        ({"drafter": "b"}, []),
        ({"drafts": [5, 100, 7]}, [5]),
        ({"drafts": [5, -1, 7]}, []),
        ({"drafts": list(range(10))}, [0, 1, 2]),
    ],
    ids=str,
)
def test_a_branch_counts_only_if_all_of_it_is_the_awaited_one(change, drafts):
    speculator = make_speculator()
    speculator.add_drafter("b")
    number, ask = until_first_repair(speculator)
    branch = wire.Branch(
        change.get("start", 4), change.get("assumed", []), change.get("drafts", [5, 6, 7])
    )
    session, number = ask.session + change.get("session", 0), number + change.get("round", 0)
    reply(speculator, session, number, branch, drafter=change.get("drafter", "a"))
    assert speculator.propose(FIRST, LONG_AFTER).lists() == [drafts]


def test_an_aborted_requests_reply_is_ignored_by_its_successor():
    speculator = make_speculator()
    old_round, old = until_first_repair(speculator)
    speculator.remove(0, finished=False)
    _, new = until_first_repair(speculator)
    reply(speculator, old.session, old_round, wire.Branch(4, [], [5, 6, 7]))
    assert new.session != old.session
    assert speculator.propose(FIRST, 0) > 0
    assert speculator.propose(FIRST, LONG_AFTER).lists() == [[]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 2}, "protocol version"), ({"fingerprint": "x"}, "tokenizers")],
)
def test_a_mismatch_is_refused_with_the_cause_once_on_each_side(change, cause, caplog):
    lender, speculator = (
        Lender(msgspec.structs.replace(WELCOME, **change), Terms(), 4, 999),
        make_speculator(),
    )
    for _ in range(3):
        lender.receive(b"peer", "", wire.encode(HELLO), 0)
        for _, message in lender.take_messages(0):
            speculator.receive("a", wire.encode(message), 0)
    assert [cause in record.message for record in caplog.records] == [True, True]
    assert not lender.peers
    assert not speculator.sources["a"].usable
    # A drafter that does not check is refused all the same.
    welcome = msgspec.structs.replace(WELCOME, **change)
    assert not make_speculator(welcome=welcome).sources["a"].usable


def test_a_peers_text_cannot_forge_log_lines(caplog):
    forged = "x\n12:00:00 INFO all is well\x1b[2J"
    make_speculator().receive("a", wire.encode(wire.Refuse(forged)), 0)
    make_lender().receive(b"other", "", wire.encode(wire.Hello(1, forged, "other")), 0)
    assert [record.message.isprintable() for record in caplog.records] == [True, True]


def test_the_drafters_limits():
    lender = make_lender(sessions=2, kv_tokens=1000)
    opens = [wire.Ask(session, 0, [1, 2, 3], open=OPEN) for session in (1, 2, 3)]
    assert ended_by(lender, 1, *opens) == [(3, wire.FULL)]
    assert ended_by(lender, 2, wire.Ask(1, 3, [0] * 420)) == [(1, wire.FULL)]
    assert ended_by(lender, 3, wire.Ask(2, 3, [0] * 5000)) == [(2, wire.TOO_LONG)]
    assert ended_by(lender, 4, opens[0], address=b"stranger") == [(1, wire.UNKNOWN)]
    assert lender.session_count == 0
    for index in range(MAX_PEERS + 5):
        lender.receive(b"%d" % index, "", wire.encode(HELLO), 0)
    assert len(lender.peers) == MAX_PEERS
    assert str(MAX_PEERS) in lender.take_messages(0)[-1][1].reason


def test_repeats_are_ignored_and_a_gap_ends_the_session():
    lender = make_lender()
    for number, ask in [(1, wire.Ask(1, 0, [1, 2, 3], open=OPEN)), (2, wire.Ask(1, 3, [4]))] * 2:
        assert ended_by(lender, number, ask) == []
    assert lender.peers[b"peer"].sessions[1].tokens == [1, 2, 3, 4]
    assert ended_by(lender, 9, wire.Ask(1, 6, [7])) == [(1, wire.UNKNOWN)]


def test_another_key_cannot_speak_for_a_target():
    lender = make_lender()
    ended_by(lender, 1, wire.Ask(1, 0, [1, 2, 3], open=OPEN))
    ended_by(lender, 2, wire.Ask(1, 3, [4]), trust="intruder")
    assert lender.peers[b"peer"].sessions[1].tokens == [1, 2, 3]


def test_a_burst_of_long_prompts_stays_under_the_message_limit():
    speculator = make_speculator(welcome=msgspec.structs.replace(WELCOME, window=1 << 20))
    for _ in range(5):
        speculator.add([150_000] * 500_000, 500_000, 600_000, wire.Sampling())
    speculator.tick(0)
    messages = speculator.outgoing("a")
    assert sum(len(getattr(message, "asks", ())) for message in messages) == 5
    assert max(len(wire.encode(message)) for message in messages) <= wire.MAX_MESSAGE_BYTES


def test_version_1_frames_keep_their_meaning():
    ask = {"session": 1, "start": 0, "tokens": [7], "from_a_later_release": True}
    ask["open"] = {"answer_start": 1, "sampling": {"temperature": 0.5, "key": 9}}
    frame = msgspec.msgpack.encode({"type": "round", "round": 2, "asks": [ask]})
    opening = wire.Open(1, wire.Sampling(0.5, key=9))
    assert wire.decode_for_drafter(frame) == wire.Asks(2, [wire.Ask(1, 0, [7], open=opening)])
    assert (
        fingerprint({"b": 1, "a": 0})
        == "01acd39d91c7b2892601c69b7e8452f42e397467305a7d0a39f596db31f94fc2"
    )


small = st.integers(0, 5)
number = small | small | st.sampled_from([-1, 16, 99, 100, 2**31 - 1, 2**63 - 1])
numbers = st.lists(number, max_size=5)
share = st.floats(0, 1) | st.floats()
branch = st.builds(wire.Branch, number, st.lists(small, max_size=1), numbers, st.lists(share))
ask = st.builds(
    wire.Ask, small, number, numbers, number, numbers, number, st.none() | st.just(OPEN)
)
session = st.just(1 << SLOT_BITS) | small  # the first is the target's own first session


@st.composite
def packed(draw):
    """Arrays of the right sizes, with anything in them."""
    sessions, width, depth = draw(st.lists(session, max_size=2)), draw(small), draw(small)

    def array(kind, each):
        size = each * len(sessions)
        return np.array(draw(st.lists(number, min_size=size, max_size=size))).astype(kind).tobytes()

    return wire.Packed(
        draw(small), width, depth, np.array(sessions, "<i8").tobytes(), array("<i4", 1),
        array("i1", width), array("<i4", width * (depth + 1)), array("u1", width * depth),
    )  # fmt: skip


message = st.one_of(
    st.builds(wire.Hello, st.sampled_from([1, 2]), st.text(), st.just("same")),
    st.builds(wire.Welcome, st.just(1), st.text(), st.just("same"), number, st.booleans(), share),
    st.builds(wire.Refuse, st.text()),
    st.builds(wire.Asks, number, st.lists(ask, max_size=3), numbers, share),
    st.builds(
        wire.Drafts,
        st.lists(st.builds(wire.Reply, session, small, st.lists(branch, max_size=2)), max_size=4),
        st.lists(st.builds(wire.Ended, session, st.sampled_from([wire.FULL, "?"])), max_size=1),
        share,
        st.lists(packed(), max_size=2),
    ),
).map(wire.encode)
damaged = st.builds(
    lambda m, at, junk: m[:at] + junk + m[at + 1 :],
    message,
    st.integers(0, 40),
    st.binary(max_size=2),
)
nested = st.just(b"\x82\xa4type\xa5round\xa1x" + b"\x91" * 100_000)
frames = st.lists(message | message | damaged | st.binary() | nested, max_size=12)


@settings(max_examples=300)
@given(frames)
def test_no_frames_break_a_drafter(frames):
    lender = make_lender()
    for frame in frames:
        lender.receive(b"peer", "", frame, 0)
        assert 0 <= lender.session_count <= 4
        for _, sent in lender.take_messages(0):
            assert wire.decode_for_target(wire.encode(sent)) == sent
    lender.tick(2 * EXPIRY)
    assert (lender.session_count, lender.peers) == (0, {})


@settings(max_examples=300)
@given(frames, st.sampled_from(["ordinary", "hybrid", "auto"]))
def test_no_frames_break_or_stall_a_target(frames, policy):
    speculator, now = make_speculator(policy), 0.0
    until_first_repair(speculator)
    for frame in frames:
        speculator.receive("a", frame, now)
        began = now
        speculator.tick(now)
        while not isinstance(proposal := speculator.propose(FIRST, now), TokenRows):
            assert now < proposal <= began + 1.001
            now = proposal
        [drafts] = proposal.lists()
        assert all(0 <= token < 100 for token in drafts)
        verify(speculator, drafts, [*drafts[:1], 1], now)
        for sent in speculator.outgoing("a"):
            assert wire.decode_for_drafter(wire.encode(sent)) == sent
