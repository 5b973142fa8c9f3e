"""The forms of a tool call, and how to tell from a chat template which one a model writes."""

from typing import NamedTuple

PARAMETER_OPENER, PARAMETER_CLOSER = "<parameter=", "</parameter>"  # in QWEN_XML
GEMMA_QUOTE = '<|"|>'
MISTRAL_ID = "[CALL_ID]"  # Mistral Small 3.2 writes this, and an id, after the function's name
# A tool that takes free text is shown to the model as a function with this one argument.
TEXT_ARGUMENT = "input"


class CallFormat(NamedTuple):
    """Between its tags, a call is its head, its arguments and its tail.

    With no opener, calls come before any text.
    """

    opener: str
    closer: str
    before_name: str
    after_name: str
    tail: str
    gap: str = ""  # on the inner side of each tag, and between two calls
    # A grammar cannot be enforced through JSON's escapes. So a text that must match one is written
    # as it is, between these two, which take the place of the arguments.
    before_text: str = f'{{"{TEXT_ARGUMENT}": """\n'
    after_text: str = '\n"""}'

    def head(self, name: str) -> str:
        return f"{self.before_name}{name}{self.after_name}"

    @property
    def is_json(self) -> bool:
        """Whether the whole call, with its name, is one JSON object."""
        return self.tail == "}"

    @property
    def text_ending(self) -> str:
        """All that follows a text that must match a grammar. Its call is the answer's last."""
        return self.after_text + self.tail + (self.gap + self.closer if self.opener else "")


QWEN = CallFormat("<tool_call>", "</tool_call>", '{"name": "', '", "arguments": ', "}", "\n")
LLAMA = CallFormat("", ";", '{"name": "', '", "parameters": ', "}")
QWEN_XML = CallFormat(
    "<tool_call>", "</tool_call>", "<function=", ">\n", "</function>", "\n",
    f"{PARAMETER_OPENER}{TEXT_ARGUMENT}>\n", f"\n{PARAMETER_CLOSER}\n",
)  # fmt: skip
GEMMA = CallFormat(
    "<|tool_call>", "<tool_call|>", "call:", "", "", "",
    f"{{{TEXT_ARGUMENT}:{GEMMA_QUOTE}", f"{GEMMA_QUOTE}}}",
)  # fmt: skip
MISTRAL = CallFormat("[TOOL_CALLS]", "", "", "[ARGS]", "")
# Mistral's older models write one opener, and then all their calls as a JSON list.
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "]", '{"name": "', '", "arguments": ', "}")

# Any of these may be one token of a vocabulary.
CALL_TAGS = (
    QWEN.opener, QWEN.closer, GEMMA.opener, GEMMA.closer, GEMMA_QUOTE,
    MISTRAL.opener, MISTRAL.after_name, MISTRAL_ID,
)  # fmt: skip


def format_in(template: str) -> CallFormat | None:
    """None if the template does not show tools, or writes calls in a form that is not here."""
    if "tools" not in template:
        return None
    if "ipython" in template and '"parameters"' in template:
        return LLAMA
    if GEMMA.opener in template:
        return GEMMA
    if MISTRAL.opener in template:
        return MISTRAL if MISTRAL.after_name in template else MISTRAL_LIST
    if QWEN.opener in template:
        return QWEN_XML if QWEN_XML.before_name in template else QWEN
    return None
