"""Starts as `spectre serve` does, with synthetic shapes. It takes settings as JSON, and --port."""

import argparse
import json
from dataclasses import replace
from functools import partial

from spectre.engine.process.child import spawned
from spectre.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    settings = Settings(**args.settings, port=args.port)
    with spawned(settings) as child:
        import uvloop

        from benchmarks.rigs.controls import timeable, wait_for_turn
        from benchmarks.rigs.synthetic import synthetic
        from benchmarks.rigs.traces import load_trace
        from spectre.serving.http import server
        from spectre.serving.http.keys import Keyring

        trace = load_trace()
        draft = settings.draft_model and synthetic(settings.draft_model, trace, drafter=True)
        checkpoint = synthetic(settings.model, trace)
        checkpoint = replace(checkpoint, tensors=partial(timeable, checkpoint.tensors))
        wait_for_turn()
        with server.bind(settings) as listener:
            uvloop.run(
                server.serve(settings, Keyring(settings), listener, checkpoint, draft, child)
            )


if __name__ == "__main__":
    main()
