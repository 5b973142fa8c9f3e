"""Turns a record of a prompt file into the messages that are sent for it."""

from typing import Any

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
_TEXT_PARTS = ("text", "input_text", "output_text")
# A server needs these to make sense of a turn that calls a tool, or answers such a call.
_TOOL_FIELDS = ("tool_calls", "tool_call_id")


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def messages_of(fields: dict[str, Any]) -> list[Message] | None:
    """None if the record has no text at all, and no messages if its text is blank."""
    messages = _dialogue(fields)
    if not messages or messages[0]["role"] == "system":
        return messages
    system = _text(fields.get("system", ""), "its system prompt")
    return [{"role": "system", "content": system}, *messages] if system.strip() else messages


def _dialogue(fields: dict[str, Any]) -> list[Message] | None:
    if "messages" in fields:
        return _up_to_last_question(fields["messages"])
    if "conversations" in fields:
        return _first_question(fields["conversations"])
    if isinstance(turns := fields.get("turns"), list):
        pieces = turns[:1]
    elif "prompt" in fields or ("input" in fields and "prompt_tokens" not in fields):
        # Alpaca has the subject of its instruction in `input`, and Dolly and SQuAD in `context`.
        pieces = [fields[name] for name in ("prompt", "input", "context") if name in fields]
    else:
        return None
    if len(pieces) == 1 and _is_conversation(pieces[0]):
        return _up_to_last_question(pieces[0])
    if isinstance(fields.get("prompt"), list):
        raise ValueError("its prompt is a list, which may be one prompt or several")
    texts = [_text(piece, "its prompt, input or context") for piece in pieces]
    question = "\n\n".join(text for text in texts if text.strip())
    return [*_history(fields.get("history") or []), user_message(question)] if question else []


def _history(pairs: Any) -> list[Message]:
    """The earlier questions and answers that a record in Alpaca's form may have."""
    if _is_conversation(pairs):
        return _messages(pairs)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError("its history is not a list of pairs of a question and an answer")
    return [
        {"role": role, "content": _text(text, "its history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(t, dict) and "role" in t for t in value)


def _up_to_last_question(turns: Any) -> list[Message]:
    """Later turns are the recorded answer, which the server is to write itself."""
    messages = _messages(turns)
    questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
    return messages[: questions[-1] + 1] if questions else []


def _first_question(turns: Any) -> list[Message]:
    systems: list[Message] = []
    for message in _messages(turns):
        if message["role"] == "user":
            return [*systems, message]
        if message["role"] == "system":
            systems.append(message)
    return []


def _messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("its conversation is not a list of objects")
    return [_message({key.lower(): value for key, value in turn.items()}) for turn in turns]


def _message(turn: dict[str, Any]) -> Message:
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    tools = {name: turn[name] for name in _TOOL_FIELDS if turn.get(name)}
    if not isinstance(role, str) or (content is None and not tools):
        raise ValueError("each turn needs a role (or `from`), and text as content (or `value`)")
    text = "" if content is None else _text(content, "a turn's content")
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": text, **tools}


def _text(content: Any, what: str) -> str:
    """Parts are joined by line ends, as vLLM joins them, so that any server can take the text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict | str) for part in content):
        raise ValueError(f"{what} is not text")
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        if part.get("type", "text") not in _TEXT_PARTS:
            kind = ascii(part.get("type"))[:40]
            raise ValueError(f"{what} has a part of the type {kind}, and only text can be sent")
        if not isinstance(part.get("text"), str):
            raise ValueError(f"{what} has a part with no `text`")
    return "\n".join(part["text"] for part in parts)
