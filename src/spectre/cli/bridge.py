"""`spectre bridge`."""

from spectre.errors import SetupError


def bridge() -> None:
    """Lend a running vLLM, SGLang or llama.cpp server as a drafter."""
    raise SetupError("The bridge is not available in this version")
