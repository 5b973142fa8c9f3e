"""What every dialect writes its response from: a choice's events, and the request's usage."""

from dataclasses import dataclass
from typing import NamedTuple

from spectre.engine.commands import Score
from spectre.serving.generation.calls.parser import CallPart


@dataclass(slots=True)
class Text:
    pieces: list[str]


@dataclass(slots=True)
class Reasoning:
    pieces: list[str]


# Nothing comes between the parts of one call.
Event = Text | Reasoning | CallPart


class Scored(NamedTuple):
    token: int
    offset: int  # in the text
    score: Score | None  # a prompt's first token has none


@dataclass(frozen=True, slots=True, eq=False)
class Echo:
    """A prompt as it is put before its answers, and its scores. Its `n` choices share one."""

    text: str  # empty if only the scores are wanted
    scored: list[Scored]


@dataclass(slots=True)
class Delta:
    """What a choice has gathered since it was last taken."""

    events: list[Event]  # in the order in which the model wrote them
    scored: list[Scored]
    echo: Echo | None
    is_first: bool

    def joined(self, kind: type[Text | Reasoning]) -> str:
        return "".join(["".join(each.pieces) for each in self.events if isinstance(each, kind)])


@dataclass(slots=True)
class Usage:
    """Of a whole request. A prompt counts once, whatever `n` is."""

    prompt: int
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    accepted: int = 0
    rejected: int = 0
