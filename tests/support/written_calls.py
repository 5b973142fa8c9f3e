"""Tool calls as each family's chat template writes them, and what the parser makes of a text."""

import json

from spectre.serving.generation.calls.parser import CallParser


def parsed(form, functions, chunks, parallel=True, model_ended=True, exact=False):
    """The content, and each call's name and arguments."""
    parser, content, calls = CallParser(form, functions, parallel=parallel, exact=exact), "", []
    for chunk in [*chunks, None]:
        content += parser.flush(model_ended=model_ended) if chunk is None else parser.add(chunk)
        for part in parser.take():
            calls += [[part.name, ""]] * (part.name is not None)
            calls[part.index][1] += "".join(part.arguments)
    return content, list(map(tuple, calls))


def llama_call(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


def qwen_call(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def mistral_call(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}"


def mistral_list_call(name, arguments):
    return f"[TOOL_CALLS]{json.dumps([{'name': name, 'arguments': arguments}])}"


def xml_call(name, arguments):
    def written(value):
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    lines = (f"<parameter={key}>\n{written(v)}\n</parameter>\n" for key, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(lines)}</function>\n</tool_call>"


def gemma_call(name, arguments):
    def written(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{written(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(written, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return f"<|tool_call>call:{name}{written(arguments)}<tool_call|>"
