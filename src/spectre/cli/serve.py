"""`spectre serve`."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Sequence

import typer

from spectre.cli.flags import with_settings
from spectre.cli.inputs.meaning import VLLM_KEY, Leftovers
from spectre.cli.reloading import catch_hangups, reload_on
from spectre.engine.process.child import spawned
from spectre.errors import USE_VLLM, NeedsVllm, SetupError
from spectre.logs import configure_logging
from spectre.settings import Settings

log = logging.getLogger(__name__)

_LOOPBACK = re.compile(r"127[.\d]+|::1|localhost")


@with_settings
def serve(settings: Settings, leftovers: Leftovers) -> None:
    """Serve a model to OpenAI clients. --drafter borrows a small model; --lend lends this one.

    It takes the flags and settings files of `vllm serve` too.
    """
    configure_logging(settings.log_level, settings.log_format)
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from spectre.link import address, keys

    # A mistake in a flag should not have to wait for a download.
    for text in (*settings.drafter, *([settings.lend] if settings.lend is not None else [])):
        address.checked(text, settings)
    if settings.link_key is not None:
        keys.load_key(settings.link_key, lending=bool(settings.lend))
    engine_flags = [*leftovers.vllm_flags, *leftovers.given.engine_words]
    _warn_of_surprises(settings, engine_flags)
    for warning in leftovers.warnings:
        log.warning("%s", warning)
    if settings.engine != "spectre":
        from spectre.integrations.launch import launch

        launch(settings, engine_flags)
        return
    if engine_flags:
        # Only a flag's name is shown, because a value may be a key.
        name = engine_flags[0].partition("=")[0]
        what = repr(name) if name.startswith("-") else "word after the model"
        raise SetupError(f"Unexpected {what}: only vLLM and SGLang take more flags")
    try:
        if leftovers.need_vllm:
            flags = ",\n".join(leftovers.need_vllm)
            raise NeedsVllm(f"Only vLLM can honour {flags}")
        _run(settings, leftovers.given.arguments)
    except SetupError as error:
        if not str(error).endswith(USE_VLLM):
            raise
        from spectre.cli.inputs.vllm_command import vllm_command

        command = vllm_command(settings, leftovers.given.entries)
        raise SetupError(f"{error}:\n{command}") from None


def _run(settings: Settings, arguments: Sequence[str]) -> None:
    from spectre.serving.http.tls import check_tls

    hangups = catch_hangups()
    check_tls(settings)
    with contextlib.suppress(KeyboardInterrupt), spawned(settings) as child:
        import uvloop

        from spectre.models.checkpoint import open_models
        from spectre.serving.http import server
        from spectre.serving.http.keys import Keyring

        keys = Keyring(settings)
        reload_on(hangups, keys, arguments)
        with server.bind(settings) as listener:
            checkpoint, draft = open_models(settings)
            if settings.uses_own_head and not checkpoint.head:  # which is known only now
                _warn_of_unused(settings.unused().items() - settings.unused(has_head=True).items())
            if not uvloop.run(server.serve(settings, keys, listener, checkpoint, draft, child)):
                raise typer.Exit(1)


def _warn_of_surprises(settings: Settings, engine_flags: list[str]) -> None:
    keyed = settings.api_key or any(re.match("--api[-_]key", word) for word in engine_flags)
    if not keyed and not _LOOPBACK.fullmatch(settings.host):
        log.warning("There is no --api-key, so anyone who reaches this host can use the server")
    if (key := os.environ.get(VLLM_KEY)) and key not in settings.api_key:
        log.warning("%s is not accepted as a key, because --api-key overrides it", VLLM_KEY)
    may_have_head = settings.engine == "spectre" and settings.uses_own_head
    _warn_of_unused(settings.unused(has_head=may_have_head).items())


def _warn_of_unused(flags: Iterable[tuple[str, str]]) -> None:
    for name, lacks in flags:
        log.warning("%s has no effect without %s", name, lacks)
