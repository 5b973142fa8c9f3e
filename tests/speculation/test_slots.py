"""The slot table, its states, and the seam for sources."""

import numpy as np
import pytest

from spectre.protocol import messages as wire
from spectre.protocol.packing import TOP_SCORE, read_replies
from spectre.speculation.arrays import TokenRows
from spectre.speculation.policy.agreement import NO_DRAFT
from spectre.speculation.sources.source import News, Source
from spectre.speculation.target.slots import SlotTable
from spectre.speculation.target.states import TRANSITIONS, Event, State, after
from tests.support.simulation import Target, World, true_answer, true_next

FIRST = np.array([0])


def offered(committed, late):
    """What is valid, after so much has been committed, of a branch that guessed [7]."""
    table = SlotTable(99)
    table.add([1, 2, 3, 4], 4, 99, wire.Sampling())
    table.sent[FIRST] = 4
    branches = [wire.Branch(4, [6], [1]), wire.Branch(4, [7], [8, 9, 10], [0, 0.5, 1])]
    table.store(FIRST, *read_replies(wire.Drafts([wire.Reply(1, 1, branches)]), {1: 1}), 16)
    table.late[FIRST] = late
    for token in committed:
        table.append(FIRST, TokenRows.of([[token]]))
    _, _, [tokens], [scores] = table.offer(FIRST)
    return tokens[scores != NO_DRAFT].tolist(), scores[scores != NO_DRAFT].tolist()


@pytest.mark.parametrize("late", [False, True])
def test_the_branch_that_guessed_the_verdict_is_offered(late):
    assert offered([7], late) == ([8, 9, 10], [0, TOP_SCORE // 2, TOP_SCORE])
    assert offered([5], late) == ([], [])


def test_what_is_left_of_a_branch_is_used_only_if_it_came_late():
    assert offered([7, 8], late=False) == ([], [])
    assert offered([7, 8], late=True) == ([9, 10], [TOP_SCORE // 2, TOP_SCORE])
    for committed in ([], [7, 9], [6, 8], [7, 8, 9, 10]):
        assert offered(committed, late=True) == ([], [])


def test_tokens_survive_the_growth_of_the_table():
    table, kept = SlotTable(1 << 20), {}
    for index in range(40):
        tokens = list(range(index, 4 * index + 1))
        kept[table.add(tokens, len(tokens), 10**6, wire.Sampling())] = tokens
        for slot, own in kept.items():
            table.append(np.array([slot]), TokenRows.of([[index] * 17]))
            own += [index] * 17
    assert {slot: table.tokens[slot, : table.length[slot]].tolist() for slot in kept} == kept


def test_every_session_can_be_closed_and_no_unlisted_transition_is_taken():
    assert all(Event.CLOSE in TRANSITIONS[state] for state in State if state != State.NO_SESSION)
    with pytest.raises(RuntimeError, match="ASK_REPAIR cannot follow OVERDUE"):
        after(np.array([State.IDLE, State.OVERDUE]), Event.ASK_REPAIR)


class Oracle(Source):
    """A source in the target's own process, which answers as it is asked."""

    def __init__(self):
        super().__init__("oracle")
        self.sessions, self._news = {}, []

    def window(self, now, sessions):
        return 4096

    def ask(self, round_id, asks):
        replies = []
        for ask in asks:
            opening, tokens = self.sessions.setdefault(ask.session, (ask.open, []))
            tokens += ask.tokens
            text = tokens + ask.pending
            for _ in range(ask.depth + bool(ask.outcomes)):
                text.append(true_next(text, len(text) - opening.answer_start))
            new = text[len(tokens) :]
            branch = wire.Branch(len(tokens), new[: -ask.depth], new[-ask.depth :])
            replies.append(wire.Reply(ask.session, round_id, [branch] * bool(ask.depth)))
        self._news.append(News(read_replies(wire.Drafts(replies), {round_id: len(asks)})))

    def close(self, session):
        del self.sessions[session]

    def take_news(self, awaited):
        news, self._news = self._news, []
        return news


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid", "auto"])
def test_a_source_needs_no_link(policy):
    world, oracle = World(), Oracle()
    target = world.add(Target, "target", [], policy=policy)
    target.speculator.add_source(oracle)
    world.load(target, 4, count=200)
    world.run(2)
    assert [each.answer for each in target.done] == [
        true_answer(r.prompt, 200) for r in target.done
    ]
    assert (len(target.done), target.longest_wait, oracle.sessions) == (4, 0, {})
    assert target.accepted > 0.7 * target.committed
