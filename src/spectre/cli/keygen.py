"""`spectre keygen`."""

from pathlib import Path
from typing import Annotated

import typer


def keygen(
    folder: Annotated[Path, typer.Argument(help="Where the key files go.")],
    target: Annotated[
        list[str] | None, typer.Option(help="A target's name. Repeat for several.")
    ] = None,
) -> None:
    """Make keys for --link-key: one for the drafters, and one for each target.

    Run it again on the same folder to add targets.
    """
    from spectre.link.keys import make_keys

    drafter, *targets = make_keys(folder, target or ["target"])
    print(f"For the drafters: --link-key {drafter}")
    for path in targets:
        print(f"For a target:     --link-key {path}")
