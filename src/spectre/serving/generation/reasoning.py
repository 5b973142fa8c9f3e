"""Splits what a model writes between <think> and </think> from its answer, as it streams."""

from enum import Enum, auto

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    POSSIBLE = auto()
    UNDER_WAY = auto()
    ENDING = auto()
    OVER = auto()


def thinking_after(prompt: str) -> Thinking:
    """DeepSeek-R1's template opens the thought itself, and Qwen3's closes it to turn it off."""
    end = prompt[-64:].rstrip()
    if end.endswith(CLOSE):
        return Thinking.OVER
    return Thinking.UNDER_WAY if end.endswith(OPEN) else Thinking.POSSIBLE


class ReasoningSplitter:
    """The blank lines around the tags belong to neither part."""

    def __init__(self, state: Thinking) -> None:
        self.state = state
        self._held = ""
        self._begun = False

    def add(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, thought, self._held = self._held + text, "", ""
        if self.state is Thinking.POSSIBLE:
            start = text.lstrip()
            if start.startswith(OPEN):
                self.state, text = Thinking.UNDER_WAY, start.removeprefix(OPEN)
            elif OPEN.startswith(start):
                self._held, text = text, ""
            else:
                self.state = Thinking.OVER
        if self.state is Thinking.UNDER_WAY:
            thought, text = self._think(text)
        if self.state is Thinking.ENDING and (text := text.lstrip("\n")):
            self.state = Thinking.OVER
        return thought, text

    def _think(self, text: str) -> tuple[str, str]:
        thought, closed, rest = (text if self._begun else text.lstrip("\n")).partition(CLOSE)
        if closed:
            self.state = Thinking.ENDING
            return thought.rstrip("\n"), rest
        at = thought.rfind("<")
        certain = (thought[:at] if at >= 0 and CLOSE.startswith(thought[at:]) else thought).rstrip(
            "\n"
        )
        self._held, self._begun = thought[len(certain) :], self._begun or bool(certain)
        return certain, ""

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held.rstrip("\n"), "") if self.state is Thinking.UNDER_WAY else ("", held)
