"""`spectre keygen`."""

from pathlib import Path
from typing import Annotated

import typer


def keygen(
    folder: Annotated[Path, typer.Argument(help="Where the key files go.")],
    target: Annotated[
        list[str] | None, typer.Option(help="A target's name. Repeat for several.")
    ] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(help="A target to cut off. Repeat for several.")
    ] = None,
) -> None:
    """Make keys for --link-key: one for the drafters, and one for each target.

    Run it again on the same folder to add or revoke targets.
    """
    from spectre.link.keys import make_keys, revoke_keys

    if revoke:
        changed = revoke_keys(folder, revoke)
        print(f"Revoked {', '.join(revoke)}. Copy {changed} to each drafter that has its own copy")
        if not target:
            return
    drafter, *targets = make_keys(folder, target or ["target"])
    print(f"For the drafters: --link-key {drafter}")
    for path in targets:
        print(f"For a target:     --link-key {path}")
