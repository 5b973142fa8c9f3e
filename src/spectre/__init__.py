"""Speculative decoding with a drafter borrowed over the network."""

import importlib

__version__ = "0.1.0"
# Imported on first use, because the command's --help should not wait for transformers.
_HOMES = {
    "LLM": "spectre.llm",
    "Completion": "spectre.llm",
    "SetupError": "spectre.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'spectre' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
