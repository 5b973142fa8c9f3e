"""The states of a request's session, and every way from one to another."""

from enum import IntEnum

import numpy as np

from spectre.speculation.arrays import Bools, Ints


class State(IntEnum):
    NO_SESSION = 0
    SYNCING = 1  # the source is reading the request's tokens, which no round waits for
    IDLE = 2  # the source owes nothing; the slot may hold its last reply
    DRAFTING_AHEAD = 3  # it drafts for the outcomes of a verification that is under way
    REPAIRING = 4  # it drafts for tokens that are committed, and the round waits
    OVERDUE = 5  # it has missed a deadline, and is not waited for until it has replied


class Event(IntEnum):
    ASK_SYNC = 0
    ASK_AHEAD = 1
    ASK_REPAIR = 2
    REPLY = 3
    DEADLINE = 4
    CLOSE = 5


TRANSITIONS = {
    State.NO_SESSION: {Event.ASK_SYNC: State.SYNCING},
    State.SYNCING: {
        Event.REPLY: State.IDLE,
        Event.ASK_SYNC: State.SYNCING,  # the ask or its reply seems lost
        Event.CLOSE: State.NO_SESSION,
    },
    State.IDLE: {
        Event.ASK_AHEAD: State.DRAFTING_AHEAD,
        Event.ASK_REPAIR: State.REPAIRING,
        Event.ASK_SYNC: State.SYNCING,  # it has fallen too far behind to be waited for
        Event.CLOSE: State.NO_SESSION,
    },
    State.DRAFTING_AHEAD: {
        Event.REPLY: State.IDLE,
        Event.DEADLINE: State.OVERDUE,
        # The verdict has already ruled out its only guess, so a new job replaces this one.
        Event.ASK_AHEAD: State.DRAFTING_AHEAD,
        Event.ASK_REPAIR: State.REPAIRING,
        Event.CLOSE: State.NO_SESSION,
    },
    State.REPAIRING: {
        Event.REPLY: State.IDLE,
        Event.DEADLINE: State.OVERDUE,
        Event.CLOSE: State.NO_SESSION,
    },
    State.OVERDUE: {
        Event.REPLY: State.IDLE,
        Event.ASK_SYNC: State.SYNCING,  # the ask or its reply seems lost
        Event.CLOSE: State.NO_SESSION,
    },
}
_FORBIDDEN = len(State)
_NEXT = np.array([[TRANSITIONS[state].get(on, _FORBIDDEN) for state in State] for on in Event])


def after(states: Ints, event: Event) -> Ints:
    following: Ints = _NEXT[event][states]
    if np.count_nonzero(following == _FORBIDDEN):
        raise RuntimeError(f"{event.name} cannot follow {State(states[following.argmax()]).name}")
    return following


def allows(event: Event) -> Bools:
    """A table that says for each state whether the event can happen in it."""
    return np.array([event in TRANSITIONS[state] for state in State])
