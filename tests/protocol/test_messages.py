"""Both roles, given messages one at a time: stale ones, past their limits, and fuzzed."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rigs.peer import Update, ask_of, opening, results_of
from spectre.protocol import messages as wire
from spectre.protocol.fingerprint import fingerprint
from spectre.protocol.packing import Drafted, pack_ask, pack_reply, unpack_ask
from spectre.settings import Settings
from spectre.speculation.arrays import Proposal, Selection, TokenRows
from spectre.speculation.drafter.branches import Branch, to_arrays
from spectre.speculation.drafter.lender import MAX_PEERS, Lender, Terms
from spectre.speculation.drafter.sessions import EXPIRY, SESSION_MARGIN
from spectre.speculation.proposers.remote.sessions import ROW_BITS
from spectre.speculation.requests import Hints, Size
from spectre.speculation.selection import select
from spectre.speculation.speculator import Speculator, Timing

HELLO = wire.Hello(wire.PROTOCOL_VERSION, "big", "same")
WELCOME = wire.Welcome(wire.PROTOCOL_VERSION, "small", "same", window=4096)
FIRST = np.array([0])  # the row of a lone request
LONG_AFTER = 10.0
VOCAB = 100


def make_lender(sessions=4, kv_tokens=10_000):
    lender = Lender(WELCOME, Terms(), sessions, kv_tokens)
    lender.receive(b"peer", "", wire.encode(HELLO), 0)
    lender.take_messages(0)
    return lender


def ended_by(lender, ask, address=b"peer", trust=""):
    lender.receive(address, trust, wire.encode(ask), 0)
    return [(e.session, e.cause) for _, message in lender.take_messages(0) for e in message.ended]


def opens(ask_id, *sessions):
    return ask_of(ask_id, opens=[opening(session, [1, 2, 3]) for session in sessions])


def text_of(lender, session):
    return lender.table.text(lender.peers[b"peer"].sessions[session])


def make_speculator(policy="ordinary", welcome=WELCOME, rows=1, window=2000):
    settings = Settings("big", policy=policy, lookup=False)
    speculator = Speculator(settings, HELLO, Size(rows, window, VOCAB))
    speculator.drafters.connect("a")
    speculator.drafters.receive("a", wire.encode(welcome), 0)
    return speculator


def outgoing(speculator):
    return speculator.drafters.connections["a"].outgoing()


def last_ask(speculator):
    return [message for message in outgoing(speculator) if getattr(message, "id", 0)][-1]


def reply(speculator, session, ask_id, *branches, drafter="a"):
    message = pack_reply(ask_id, to_arrays(np.array([session]), [branches]))
    speculator.drafters.receive(drafter, wire.encode(message), 0)


def propose(speculator, now):
    """The selection for the lone request's next round, or the time until which that waits."""
    requests = speculator.requests
    proposal = speculator.propose(FIRST, np.array([16]), now)
    if not isinstance(proposal, Proposal):
        return proposal
    return select(proposal, requests.tokens, FIRST, requests.length[FIRST], VOCAB)


def verify(speculator, selection, committed, now):
    speculator.launched(FIRST, 1 + int(selection.drafts.counts[0]), 0)
    speculator.started(selection, now)
    speculator.commit(FIRST, TokenRows.of([committed]), Timing(0.02), now)


def until_first_repair(speculator):
    """A request with prompt [1, 2, 3] commits 4, and waits for drafts."""
    speculator.add(0, [1, 2, 3], 3, 1000, Hints())
    speculator.tick(0)
    ask = last_ask(speculator)
    verify(speculator, Selection.nothing(1), [4], 0)
    reply(speculator, ask.opens[0].session, ask.id)
    propose(speculator, 0)
    return ask.opens[0].session, last_ask(speculator)


def test_only_new_tokens_cross_the_link():
    session, ask = until_first_repair(make_speculator())
    assert (ask.length, ask.opens) == (3, [])
    assert [each.tolist() for each in unpack_ask(ask)] == [[session], [3], [1], [0], [[4]]]


@pytest.mark.parametrize(
    ("change", "drafts"),
    [
        ({}, [5, 6, 7]),
        ({"id": 1}, []),
        ({"session": 1}, []),
        ({"passed": 1}, []),
        ({"passed": -2}, []),
        ({"drafter": "b"}, []),
        ({"tokens": [5, 100, 7]}, [5]),
        ({"tokens": [5, -1, 7]}, [5]),
        ({"tokens": list(range(10))}, [0, 1, 2]),
    ],
    ids=str,
)
def test_a_branch_counts_only_if_all_of_it_is_the_awaited_one(change, drafts):
    speculator = make_speculator()
    speculator.drafters.connect("b")
    session, ask = until_first_repair(speculator)
    branch = Branch(change.get("passed", 0), change.get("tokens", [5, 6, 7]), [])
    session, ask_id = session + change.get("session", 0), ask.id + change.get("id", 0)
    reply(speculator, session, ask_id, branch, drafter=change.get("drafter", "a"))
    assert propose(speculator, LONG_AFTER).drafts.lists() == [drafts]


def test_an_aborted_requests_reply_is_ignored_by_its_successor():
    speculator = make_speculator()
    old, old_ask = until_first_repair(speculator)
    speculator.remove(0)
    new, _ = until_first_repair(speculator)
    reply(speculator, old, old_ask.id, Branch(0, [5, 6, 7], []))
    assert new != old
    assert propose(speculator, 0) > 0
    assert propose(speculator, LONG_AFTER).drafts.lists() == [[]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 1}, "protocol version"), ({"fingerprint": "x"}, "tokenizers")],
)
def test_a_mismatch_is_refused_with_the_cause_once_on_each_side(change, cause, caplog):
    lender, speculator = (
        Lender(msgspec.structs.replace(WELCOME, **change), Terms(), 4, 999),
        make_speculator(),
    )
    for _ in range(3):
        lender.receive(b"peer", "", wire.encode(HELLO), 0)
        for _, message in lender.take_messages(0):
            speculator.drafters.receive("a", wire.encode(message), 0)
    assert [cause in record.message for record in caplog.records] == [True, True]
    assert not lender.peers
    assert not speculator.drafters.connections["a"].usable
    # A drafter that does not check is refused all the same.
    welcome = msgspec.structs.replace(WELCOME, **change)
    assert not make_speculator(welcome=welcome).drafters.connections["a"].usable


def test_a_peers_text_cannot_forge_log_lines(caplog):
    forged = "x\n12:00:00 INFO all is well\x1b[2J"
    make_speculator().drafters.receive("a", wire.encode(wire.Refuse(forged)), 0)
    make_lender().receive(b"other", "", wire.encode(wire.Hello(2, forged, "other")), 0)
    assert [record.message.isprintable() for record in caplog.records] == [True, True]


def test_the_drafters_limits():
    lender = make_lender(sessions=2, kv_tokens=1000)
    assert ended_by(lender, opens(1, 1, 2, 3)) == [(3, wire.FULL)]
    assert ended_by(lender, ask_of(2, Update(1, 3, [0] * 220), Update(2, 3, [0] * 220))) == [
        (2, wire.FULL)
    ]
    assert ended_by(lender, ask_of(3, Update(1, 223, [0] * 220), length=10)) == [(1, wire.TOO_LONG)]
    assert ended_by(lender, ask_of(4, opens=[opening(4, [0] * 5000)])) == [(4, wire.TOO_LONG)]
    assert ended_by(lender, opens(5, 1), address=b"stranger") == [(1, wire.UNKNOWN)]
    assert lender.session_count == 0
    for index in range(MAX_PEERS + 5):
        lender.receive(b"%d" % index, "", wire.encode(HELLO), 0)
    assert len(lender.peers) == MAX_PEERS
    refusals = [each for _, each in lender.take_messages(0) if isinstance(each, wire.Refuse)]
    assert [str(MAX_PEERS) in each.reason for each in refusals] == [True] * 6


def test_a_target_is_told_of_the_room_that_others_leave_or_of_its_fair_share():
    lender = make_lender()
    capacity = lender.table.capacity
    for session in range(1, 5):
        ended_by(lender, wire.Ask(session, opens=[opening(session, [1] * 900)]))
    for address in b"other", b"peer":
        lender.receive(address, "", wire.encode(HELLO), 0)
    rooms = {address: welcome.room for address, welcome in lender.take_messages(0)}
    assert lender.table.total > capacity / 2
    assert rooms == {b"peer": capacity, b"other": capacity // 2}


def test_repeats_are_ignored_and_a_gap_ends_the_session():
    lender = make_lender()
    for ask in [opens(1, 1), ask_of(2, Update(1, 3, [4]))] * 2:
        assert ended_by(lender, ask) == []
    assert text_of(lender, 1) == [1, 2, 3, 4]
    assert ended_by(lender, ask_of(9, Update(1, 6, [7]))) == [(1, wire.UNKNOWN)]


def test_the_sessions_that_can_go_on_do_so_beside_those_that_cannot():
    lender = make_lender()
    ended_by(lender, opens(1, 1, 2, 3))
    updates = Update(1, -1, [4]), Update(2, 3, [5], [6]), Update(8, 0, [7]), Update(3, 3, [8, 9])
    assert ended_by(lender, ask_of(2, *updates, length=2)) == [(1, wire.UNKNOWN), (8, wire.UNKNOWN)]
    [job] = lender.take_jobs()
    assert list(map(lender.table.text, job.rows)) == [[1, 2, 3, 5, 6], [1, 2, 3, 8, 9]]
    assert lender.peers[b"peer"].tokens == 4 + 5 + 2 * SESSION_MARGIN


@pytest.mark.parametrize(
    "change",
    [
        {"sessions": [1, 1]},
        {"sessions": [1, -2]},
        {"committed": [1, -1]},
        {"committed": [1, 21]},
        {"committed": [1, 2**31 - 1], "pending": [0, 2]},
        {"pending": [0, -1]},
        {"pending": [0, 17]},
    ],
    ids=str,
)
def test_an_ask_with_impossible_arrays_is_ignored_whole(change, caplog):
    lender = make_lender()
    ended_by(lender, opens(1, 1, 2, 3))
    honest = unpack_ask(ask_of(2, Update(1, 3, [4] * 20), Update(2, 3, [5])))
    updates = honest._replace(**{name: np.array(values) for name, values in change.items()})
    assert ended_by(lender, pack_ask(2, updates, closed=[3])) == []
    assert [text_of(lender, session) for session in (1, 2, 3)] == [[1, 2, 3]] * 3
    assert "malformed" in caplog.text


def test_a_reply_has_its_asks_id_and_the_time_since_that_ask():
    lender = make_lender()
    for now, ask in enumerate([opens(1, 1), opens(2, 2)]):
        lender.receive(b"peer", "", wire.encode(ask), now)
    for job in lender.take_jobs():
        lender.answer(job, Drafted.nothing(job.rows))
    replies = [(each.id, each.seconds, results_of(each)) for _, each in lender.take_messages(5)]
    assert replies == [(1, 5, {1: []}), (2, 4, {2: []})]


@pytest.mark.parametrize(("noise", "kept"), [("", True), (wire.VLLM_NOISE, True), ("new", False)])
def test_a_session_with_an_unknown_noise_is_drafted_greedily(noise, kept):
    lender, sampling = make_lender(), wire.Sampling(1.0, key=5, noise=noise)
    ended_by(lender, wire.Ask(1, opens=[wire.Open(1, [1], 1, sampling)]))
    [session] = lender.table.open.values()
    assert session.sampling == (sampling if kept else wire.Sampling())


def test_another_key_cannot_speak_for_a_target():
    lender = make_lender()
    ended_by(lender, opens(1, 1))
    ended_by(lender, ask_of(2, Update(1, 3, [4])), trust="intruder")
    assert text_of(lender, 1) == [1, 2, 3]


def test_dropping_a_key_forgets_its_peers_and_no_others():
    lender = make_lender()
    for address, trust in ((b"peer", ""), (b"one", "revoked"), (b"two", "revoked")):
        for message in (HELLO, opens(1, 1)):
            lender.receive(address, trust, wire.encode(message), 0)
    first, second, third = lender.take_jobs()
    lender.answer(second, Drafted.nothing(second.rows))
    lender.drop_peers("revoked")
    for job in (first, third):
        lender.answer(job, Drafted.nothing(job.rows))
    assert (list(lender.peers), lender.session_count) == ([b"peer"], 1)
    assert {address for address, _ in lender.take_messages(0)} == {b"peer"}


def test_a_burst_of_long_prompts_stays_under_the_message_limit():
    welcome = msgspec.structs.replace(WELCOME, window=1 << 20)
    speculator = make_speculator(welcome=welcome, rows=5, window=600_000)
    for row in range(5):
        speculator.add(row, [150_000] * 500_000, 500_000, 600_000, Hints())
    speculator.tick(0)
    messages = outgoing(speculator)
    assert sum(len(getattr(message, "opens", ())) for message in messages) == 5
    assert max(len(wire.encode(message)) for message in messages) <= wire.MAX_MESSAGE_BYTES


def test_version_2_frames_keep_their_meaning():
    first = {"session": 1, "tokens": [7], "answer_start": 1, "from_a_later_release": True}
    first["sampling"] = {"temperature": 0.5, "key": 9}
    frame = msgspec.msgpack.encode({"type": "ask", "id": 2, "opens": [first]})
    expected = wire.Open(1, [7], 1, wire.Sampling(0.5, key=9))
    assert wire.decode_for_drafter(frame) == wire.Ask(2, opens=[expected])
    assert (
        fingerprint({"b": 1, "a": 0})
        == "01acd39d91c7b2892601c69b7e8452f42e397467305a7d0a39f596db31f94fc2"
    )


small = st.integers(0, 5)
number = small | small | st.sampled_from([-1, 16, 99, 100, 2**31 - 1, 2**63 - 1])
numbers = st.lists(number, max_size=5)
share = st.floats(0, 1) | st.floats()
session = st.just(1 << ROW_BITS) | small  # the first is the target's own first session
an_open = st.builds(wire.Open, small, st.lists(small, min_size=1), number, st.just(wire.Sampling()))


def array(draw, kind, size, values=number):
    return np.array(draw(st.lists(values, min_size=size, max_size=size))).astype(kind).tobytes()


@st.composite
def an_ask(draw):
    """Arrays of the right sizes, with anything in them."""
    count, width = draw(st.integers(0, 3)), draw(small)
    counts = st.integers(0, width // 2) | number
    return wire.Ask(
        draw(number), draw(st.lists(small, max_size=1)), draw(st.lists(an_open, max_size=3)),
        draw(st.just(0.0) | share), draw(small | number), draw(st.just(1) | number), 0.0,
        array(draw, "<i8", count), array(draw, "<i4", count), array(draw, "<i4", count, counts),
        array(draw, "<i4", count, counts), array(draw, "<i4", count * width),
    )  # fmt: skip


@st.composite
def a_reply(draw):
    count, width, length = draw(st.integers(0, 2)), draw(small), draw(small)
    ended = st.builds(wire.Ended, session, st.sampled_from([wire.FULL, "?"]))
    return wire.Reply(
        draw(small), draw(st.lists(ended, max_size=1)), draw(share), length, width,
        array(draw, "<i8", count, session), array(draw, "i1", count * width),
        array(draw, "<i4", count * width * length), array(draw, "u1", count * width * length),
    )  # fmt: skip


message = st.one_of(
    st.builds(wire.Hello, st.sampled_from([1, 2]), st.text(), st.just("same")),
    st.builds(wire.Welcome, st.just(2), st.text(), st.just("same"), number, st.booleans(), share),
    st.builds(wire.Refuse, st.text()),
    an_ask(),
    a_reply(),
).map(wire.encode)
damaged = st.builds(
    lambda m, at, junk: m[:at] + junk + m[at + 1 :],
    message,
    st.integers(0, 40),
    st.binary(max_size=2),
)
nested = st.just(b"\x82\xa4type\xa3ask\xa1x" + b"\x91" * 100_000)
frames = st.lists(message | message | damaged | st.binary() | nested, max_size=12)


@settings(max_examples=300)
@given(frames)
def test_no_frames_break_a_drafter(frames):
    lender = make_lender()
    ended_by(lender, opens(0, 0, 1))
    for frame in frames:
        lender.receive(b"peer", "", frame, 0)
        assert 0 <= lender.session_count <= 4
        for job in lender.take_jobs():
            assert all(min(lender.table.text(row)) >= 0 for row in job.rows)
            lender.answer(job, Drafted.nothing(job.rows))
        for _, sent in lender.take_messages(0):
            assert wire.decode_for_target(wire.encode(sent)) == sent
    lender.tick(2 * EXPIRY)
    assert (lender.session_count, lender.table.total, lender.peers) == (0, 0, {})


@settings(max_examples=300)
@given(frames, st.sampled_from(["ordinary", "hybrid", "auto"]))
def test_no_frames_break_or_stall_a_target(frames, policy):
    speculator, now = make_speculator(policy), 0.0
    until_first_repair(speculator)
    for frame in frames:
        speculator.drafters.receive("a", frame, now)
        began = now
        speculator.tick(now)
        while not isinstance(selection := propose(speculator, now), Selection):
            assert now < selection <= began + 1.001
            now = selection
        [drafts] = selection.drafts.lists()
        assert all(0 <= token < VOCAB for token in drafts)
        verify(speculator, selection, [*drafts[:1], 1], now)
        for sent in outgoing(speculator):
            assert wire.decode_for_drafter(wire.encode(sent)) == sent
