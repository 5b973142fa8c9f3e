"""Turns a record of a prompt file into the messages that are sent for it."""

from typing import Any

Message = dict[str, Any]

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = ("text", "input_text", "output_text")
# A server needs these to make sense of a turn that calls a tool, or answers such a call.
_TOOL_FIELDS = ("tool_calls", "tool_call_id")
_ANSWER_NAMES = ("answer", "response", "output", "completion")


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def messages_of(fields: dict[str, Any]) -> list[Message] | None:
    """None if the record has no text at all, and no messages if its text is blank."""
    messages = _dialogue(fields)
    if not messages or messages[0]["role"] == "system":
        return messages
    system = _text(fields.get("system", ""), "its system prompt")
    return [{"role": "system", "content": system}, *messages] if system.strip() else messages


def answer_of(record: dict[str, Any], fields: dict[str, Any]) -> Message | None:
    """What the assistant said to the messages of `messages_of`, if the record has that."""
    given = {name: record[name] for name in record if is_answer(name) and record[name] != ""}
    if len(given) > 1:
        first, second, *_ = given
        raise ValueError(f"both {first!a} and {second!a} could be its answer. Keep one")
    if given:
        return _recorded_answer(*given.values())
    if not (turns := fields.get("messages") or fields.get("conversations")):
        return None
    roles = [message["role"] for message in _messages(turns)]
    if "messages" in fields:
        after = len(_up_to_last_question(turns))
    else:
        after = roles.index("user") + 1 if "user" in roles else len(roles)
    return _recorded_answer(turns[after]) if roles[after:][:1] == ["assistant"] else None


def is_answer(name: str) -> bool:
    return name.strip().lower() in _ANSWER_NAMES


def _recorded_answer(given: Any) -> Message | None:
    """It is text, a message, or a whole response, which a batch's output has under `body`."""
    if not isinstance(given, dict):
        return {"role": "assistant", "content": _text(given, "its answer")}
    if isinstance(given.get("body"), dict):
        given = given["body"]
    if given.get("error"):
        return None
    if choices := given.get("choices"):
        if not (isinstance(choices, list) and isinstance(choices[0], dict)):
            raise ValueError("the choices of its answer are not a list of objects")
        given = choices[0].get("message") or {"content": choices[0].get("text")}
    if not isinstance(given, dict):
        raise ValueError("the message of its answer is not an object")
    turn = {key.lower(): value for key, value in given.items()} | {"role": "assistant"}
    if thought := turn.get("reasoning") or turn.get("reasoning_content"):
        turn["content"] = turn.get("content") or ""
        return _message(turn) | {"reasoning": _text(thought, "its reasoning")}
    if not any(turn.get(name) is not None for name in ("content", "value", "tool_calls")):
        raise ValueError("its answer has no content, tool_calls or choices")
    return _message(turn)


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
    for message in messages:
        _check_role(message)
    questions = [at for at, message in enumerate(messages) if message["role"] in ("user", "tool")]
    return messages[: questions[-1] + 1] if questions else []


def _first_question(turns: Any) -> list[Message]:
    systems: list[Message] = []
    for message in _messages(turns):
        _check_role(message)
        if message["role"] == "user":
            return [*systems, message]
        if message["role"] == "system":
            systems.append(message)
    return []


def _check_role(message: Message) -> None:
    """A misspelt `user` would otherwise drop that question without a word."""
    if message["role"] not in _KNOWN_ROLES:
        raise ValueError(f"a turn has the role {message['role'][:40]!a}, not user or assistant")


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
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": text, **tools}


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
