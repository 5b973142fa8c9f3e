"""Splits a model's thought from its answer, as it streams."""

from enum import Enum, auto
from typing import NamedTuple


class ThoughtTags(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener
    # Special tokens are never part of an answer's text, so they count wherever they come.
    are_special: bool = False

    @property
    def start(self) -> str:
        return self.opener + self.label


THINK = ThoughtTags("<think>", "</think>")
CHANNEL = ThoughtTags("<|channel>", "<channel|>", "thought", are_special=True)  # Gemma 4's
BRACKETS = ThoughtTags("[THINK]", "[/THINK]", are_special=True)  # Mistral's
THOUGHT_TAGS = (CHANNEL, BRACKETS, THINK)


class Thinking(Enum):
    POSSIBLE = auto()
    UNDER_WAY = auto()
    ENDING = auto()
    OVER = auto()


def tags_in(template: str) -> ThoughtTags | None:
    """None if the template is not for a model that thinks."""
    found = (tags for tags in THOUGHT_TAGS if tags.start in template or tags.closer in template)
    return next(found, None)


def thinking_after(prompt: str, tags: ThoughtTags) -> Thinking:
    """DeepSeek-R1's template opens the thought itself, and Qwen3's closes it to turn it off."""
    end = prompt.rstrip()
    if end.endswith(tags.closer):
        return Thinking.OVER
    return Thinking.UNDER_WAY if end.endswith(tags.start) else Thinking.POSSIBLE


def thinking_within(begun: str, tags: ThoughtTags) -> Thinking:
    """For an answer that goes on from a beginning that the client wrote."""
    is_open = begun.rfind(tags.start) > begun.rfind(tags.closer)
    return Thinking.UNDER_WAY if is_open else Thinking.OVER


class ReasoningSplitter:
    """The blank lines around the tags belong to neither part.

    A model may write a tool call in its thought, and end without closing that. So from a
    `call_opener` on, the thought is held: it is reasoning after all if the thought closes.
    """

    def __init__(self, state: Thinking, tags: ThoughtTags, call_opener: str = "") -> None:
        self.state = state
        self._tags = tags
        self._call_opener = call_opener
        self._held = ""
        self._at_start = True  # nothing but white space has come
        self._begun = False  # the thought has some text
        self._from_call: list[str] = []  # the thought from the opener on, apart from `_held`

    @property
    def holds_call(self) -> bool:
        return bool(self._from_call)

    def add(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, thought, self._held = self._held + text, "", ""
        if self.state is Thinking.POSSIBLE or (self.state is Thinking.UNDER_WAY and self._at_start):
            text = self._open(text)
        if self.state is Thinking.UNDER_WAY and not self._held:
            thought, text = self._think(text)
        if self.state is Thinking.ENDING and (text := text.lstrip("\n")):
            self.state = Thinking.OVER
        if self.state is Thinking.OVER and self._tags.are_special:
            text, opener, rest = text.partition(self._tags.opener)
            text = text.replace(self._tags.closer, "")
            if opener:
                self.state, self._begun = Thinking.POSSIBLE, False
                more_thought, more_text = self.add(opener + rest)
                return thought + more_thought, text + more_text
        return thought, text

    def _open(self, text: str) -> str:
        """A model may open a thought that the prompt has opened, or close one that nobody has."""
        start, tags = text.lstrip(), self._tags
        if any(tag.startswith(start) and tag != start for tag in (tags.start, tags.closer)):
            self._held = text
            return ""
        self._at_start = False
        opener = tags.opener if tags.are_special else tags.start
        if start.startswith((opener, tags.closer)):
            self.state = Thinking.UNDER_WAY
            return start.removeprefix(tags.start).removeprefix(opener)
        if self.state is Thinking.POSSIBLE:
            self.state = Thinking.OVER
        return text

    def _think(self, text: str) -> tuple[str, str]:
        text = text if self._begun else text.lstrip("\n")
        thought, closed, rest = text.partition(self._tags.closer)
        if closed:
            self.state = Thinking.ENDING
            return (self._take_from_call() + thought).rstrip("\n"), rest
        certain = self._before_partial_tag(thought).rstrip("\n")
        self._held, self._begun = thought[len(certain) :], self._begun or bool(certain)
        if self.holds_call:
            self._from_call.append(certain)
            return "", ""
        if self._call_opener and self._call_opener in certain:
            before = certain.partition(self._call_opener)[0].rstrip("\n")
            self._from_call.append(certain[len(before) :])
            return before, ""
        return certain, ""

    def _before_partial_tag(self, thought: str) -> str:
        before, bracket, after = thought.rpartition(self._tags.closer[0])
        tail, tags = bracket + after, (self._tags.closer, self._call_opener)
        partial = any(tag.startswith(tail) and tag != tail for tag in tags)
        return before if bracket and partial else thought

    def _take_from_call(self) -> str:
        text, self._from_call = "".join(self._from_call), []
        return text

    def flush(self) -> tuple[str, str]:
        held, self._held = self._take_from_call() + self._held, ""
        return (held.rstrip("\n"), "") if self.state is Thinking.UNDER_WAY else ("", held)
