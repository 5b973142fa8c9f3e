"""`spectre serve`."""

import contextlib
import os

import typer

from spectre.cli.flags import with_settings
from spectre.engine.process.child import spawned
from spectre.errors import SetupError
from spectre.logs import configure_logging
from spectre.settings import Settings


@with_settings
def serve(settings: Settings, engine_flags: list[str]) -> None:
    """Serve a model to OpenAI clients. --drafter borrows a small model; --lend lends this one."""
    configure_logging(settings.log_level, settings.log_format)
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from spectre.link import address, keys

    # A mistake in a flag should not have to wait for a download.
    for text in (*settings.drafter, *([settings.lend] if settings.lend is not None else [])):
        address.checked(text, settings)
    if settings.link_key is not None:
        keys.load_key(settings.link_key, lending=bool(settings.lend))
    if settings.engine != "spectre":
        from spectre.integrations.launch import launch

        launch(settings, engine_flags)
        return
    if engine_flags:
        raise SetupError(f"Unexpected {engine_flags[0]!r}: only vLLM and SGLang take more flags")
    with contextlib.suppress(KeyboardInterrupt), spawned(settings) as child:
        import uvloop

        from spectre.models.checkpoint import open_models
        from spectre.serving.http import server

        with server.bind(settings) as listener:
            checkpoint, draft = open_models(settings)
            if not uvloop.run(server.serve(settings, listener, checkpoint, draft, child)):
                raise typer.Exit(1)
