"""A tiny model that has learned a few answers by heart: thought, and tool calls in two formats."""

from functools import cache

import torch

from tests.support.models import EOS, byte_tokenizer, random_model

_TURNS = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}"
_NAMES = "{% for tool in tools or [] %}{{ tool.function.name[0] }}{% endfor %}"
_CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
# Each has the marks by which its family's real template is recognised.
TEMPLATES = {
    "qwen": _NAMES
    + _TURNS.replace("CALL", f"<tool_call>{_CALL}</tool_call>")
    + "{% endfor %}:{% if enable_thinking is false %}<think></think>{% endif %}",
    "r1": "{{ messages[-1].content.split('</think>')[-1] }}:<think>\n\n",
    "llama": '{# ipython "parameters" #}'
    + _NAMES
    + _TURNS.replace("CALL", _CALL)
    + "{% endfor %};",
}
ADD = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
SAY = '<tool_call>\n{"name": "say", "arguments": {"it": "}é\\""}}\n</tool_call>'
LESSONS = {
    "asboth:": f"<think>\nHm.\n</think>\n\nOn it.\n{ADD}\n{SAY}",
    "why:": "<think>\nSo.\n</think>\n\nJust so.",
    "why:<think></think>": "No idea.",
    "how:<think>\n": "Well.\n</think>\n\nThus.",
    "asboth;": '{"name": "add", "parameters": {"x": 2}}; {"name": "say", "parameters": {}}',
}


def _function(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [
    _function("add", x={"type": "integer", "minimum": 3, "maximum": 9}),
    _function("say", it={"type": "string", "maxLength": 5}),
]


def optional_strings(count):
    return {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(count)}}


# It is within every limit on size, but takes llguidance many times the CPU time allowed.
SLOW_SCHEMA = optional_strings(1000) | {"minProperties": 1, "additionalProperties": False}


def tokenizer_for(family, tags=True):
    """With `tags`, each tag is one token, as in Qwen's vocabulary."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"] * tags)
    tokenizer.chat_template = TEMPLATES[family]
    return tokenizer


@cache
def taught_model():
    tokenizer = tokenizer_for("qwen")
    model = random_model(hidden_size=64, initializer_range=0.05, max_position_embeddings=4096)
    pairs = [(tokenizer.encode(p), [*tokenizer.encode(a), EOS]) for p, a in LESSONS.items()]
    width = max(len(prompt + answer) for prompt, answer in pairs)
    inputs = torch.tensor([(p + a + [0] * width)[:width] for p, a in pairs])
    labels = torch.tensor([([-100] * len(p) + a + [-100] * width)[:width] for p, a in pairs])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(500):
        logits = model(inputs).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        if losses.max() < 0.2:
            return model
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    raise AssertionError("the model did not learn its lessons")
