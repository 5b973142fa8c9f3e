"""The releases of vLLM and SGLang that the plugins are tested with."""

from importlib import metadata

from spectre.errors import SetupError

# Both plugins use interfaces that their engines change between minor releases.
TESTED = {"vllm": "0.35", "sglang": "1.0"}


def check_version(engine: str) -> None:
    advice = f"`pip install '{engine}=={TESTED[engine]}.*'`"
    try:
        found = metadata.version(engine)
    except metadata.PackageNotFoundError:
        raise SetupError(f"{engine} is not installed beside Spectre: run {advice}") from None
    if not found.startswith(f"{TESTED[engine]}."):
        raise SetupError(
            f"Spectre's plugin is tested with {engine} {TESTED[engine]}, and this is {found}. "
            f"Run {advice}"
        )
