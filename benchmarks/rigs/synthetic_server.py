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
    parser.add_argument("--head", help="dflash, eagle3 or mtp")
    parser.add_argument("--edits", action="store_true", help="its ring holds the recorded edits")
    args = parser.parse_args()
    settings = Settings(**args.settings, port=args.port)
    with spawned(settings) as child:
        import uvloop

        from benchmarks.rigs.controls import steerable, wait_for_turn
        from benchmarks.rigs.edits import Edits, showing_edits
        from benchmarks.rigs.synthetic import synthetic
        from benchmarks.rigs.traced_heads import with_head
        from benchmarks.rigs.traces import load_trace
        from spectre.serving.http import server
        from spectre.serving.http.keys import Keyring

        trace = Edits().trace if args.edits else load_trace()
        draft = settings.draft_model and synthetic(settings.draft_model, trace, drafter=True)
        checkpoint = synthetic(settings.model, trace)
        checkpoint = replace(checkpoint, tensors=partial(steerable, checkpoint.tensors))
        if args.head:
            checkpoint = with_head(checkpoint, args.head, trace)
        if args.edits:
            checkpoint = replace(checkpoint, tensors=partial(showing_edits, checkpoint.tensors))
        wait_for_turn()
        with server.bind(settings) as listener:
            uvloop.run(
                server.serve(settings, Keyring(settings), listener, checkpoint, draft, child)
            )


if __name__ == "__main__":
    main()
