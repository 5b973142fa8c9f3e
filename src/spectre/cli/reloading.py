"""Reads a running server's keys again at SIGHUP."""

import logging
import signal
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

from spectre.cli.inputs.meaning import interpret
from spectre.cli.inputs.merge import gather
from spectre.errors import SetupError

if TYPE_CHECKING:
    from spectre.serving.http.keys import Keyring

log = logging.getLogger(__name__)


def catch_hangups() -> SimpleQueue[int]:
    """A handler may interrupt any code, so it only notes the signal. None is lost at start-up."""
    hangups: SimpleQueue[int] = SimpleQueue()
    signal.signal(signal.SIGHUP, lambda number, _: hangups.put(number))
    return hangups


def reload_on(hangups: SimpleQueue[int], keys: "Keyring", arguments: Sequence[str]) -> None:
    def follow() -> None:
        while hangups.get():
            try:
                _reload(keys, arguments)
            except SetupError as error:
                log.error("The keys stay as they were. %s", error)

    threading.Thread(target=follow, daemon=True).start()


def _reload(keys: "Keyring", arguments: Sequence[str]) -> None:
    settings, leftovers = interpret(gather(arguments))
    changes = keys.replace(settings)
    # The source shows when a flag or a variable hides a change that was made to the file.
    entry = leftovers.given.entries.get("api_key")
    source = {"source": entry.where} if entry else {}
    log.info("Read the keys again", extra={"fields": changes | source})
