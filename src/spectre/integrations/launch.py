"""`spectre serve --engine vllm|sglang`."""

from collections.abc import Sequence

from spectre.errors import SetupError
from spectre.settings import Settings


def launch(settings: Settings, engine_flags: Sequence[str]) -> None:
    raise SetupError(f"--engine {settings.engine} is not available in this version")
