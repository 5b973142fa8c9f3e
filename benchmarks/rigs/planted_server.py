"""Starts as `spectre serve` does, with planted shapes. It takes settings as JSON."""

import json
import sys

from spectre.engine.process.child import spawned
from spectre.settings import Settings


def main() -> None:
    settings = Settings(**json.loads(sys.argv[1]))
    with spawned(settings) as child:
        import uvloop

        from benchmarks.rigs.planted import planted
        from benchmarks.rigs.traces import load_trace
        from spectre.serving.http import server

        trace = load_trace()
        draft = settings.draft_model and planted(settings.draft_model, trace, drafter=True)
        with server.bind(settings) as listener:
            checkpoint = planted(settings.model, trace)
            uvloop.run(server.serve(settings, listener, checkpoint, draft, child))


if __name__ == "__main__":
    main()
