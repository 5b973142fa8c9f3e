"""Key files. Drafters share one, which lists the targets they admit; each target has its own."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import zmq

from spectre.errors import SetupError

FORMAT_VERSION = 1
DRAFTER = "drafter"
Z85 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]


class _Versioned(msgspec.Struct):
    version: int


class Key(_Versioned):
    secret: Z85
    drafter: Z85  # the drafters' public key
    targets: dict[str, Z85] = {}  # in the drafters' file only: public keys by name

    @property
    def public(self) -> bytes:
        return zmq.curve_public(self.secret.encode())


def load_key(path: str | Path, *, lending: bool = False) -> Key:
    try:
        content = json.loads(Path(path).read_bytes())
        if (version := msgspec.convert(content, _Versioned).version) != FORMAT_VERSION:
            raise SetupError(
                f"{path} has key format {version}; this release reads {FORMAT_VERSION}"
            )
        key = msgspec.convert(content, Key)
        is_drafters = key.public == key.drafter.encode()
    except OSError as error:
        raise SetupError(f"Cannot read the key file {path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError, RecursionError, zmq.ZMQError) as error:
        raise SetupError(f"{path} is not a key file from `spectre keygen`: {error}") from None
    if lending and not is_drafters:
        raise SetupError(f"{path} is a target's key; --lend needs {DRAFTER}.key")
    return key


def make_keys(folder: Path, targets: Iterable[str]) -> list[Path]:
    """Adds targets to the keys in `folder`, making the drafters' key if there is none."""
    paths = {name: folder / f"{name}.key" for name in targets}
    for name, path in paths.items():
        if name.lower() == DRAFTER or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name):
            raise SetupError(f"{name!r} cannot name a target: use letters, digits, '.', '-', '_'")
        if path.exists():
            raise SetupError(f"{path} exists. Delete it to replace it, or choose another name")
    own = folder / f"{DRAFTER}.key"
    if own.exists():
        drafter = load_key(own, lending=True)
    else:
        public, secret = zmq.curve_keypair()
        drafter = Key(FORMAT_VERSION, secret.decode(), public.decode())
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, path in paths.items():
            public, secret = zmq.curve_keypair()
            drafter.targets[name] = public.decode()
            _write(path, Key(FORMAT_VERSION, secret.decode(), drafter.drafter))
        _write(own, drafter)
    except OSError as error:
        raise SetupError(f"Cannot write keys in {folder}: {error.strerror}") from None
    return [own, *paths.values()]


def revoke_keys(folder: Path, targets: Collection[str]) -> Path:
    """Takes targets out of the drafters' key, and deletes their own. Returns the drafters' file."""
    own = folder / f"{DRAFTER}.key"
    drafter = load_key(own, lending=True)
    if unknown := set(targets) - drafter.targets.keys():
        listed = ", ".join(drafter.targets) or "none"
        raise SetupError(f"{own} has no target {min(unknown)!r}. It lists {listed}")
    drafter.targets = {name: key for name, key in drafter.targets.items() if name not in targets}
    try:
        _write(own, drafter)
        for name in targets:
            (folder / f"{name}.key").unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write keys in {folder}: {error.strerror}") from None
    return own


def _write(path: Path, key: Key) -> None:
    # Private from its first byte, and replaced whole, because a running drafter rereads it.
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(msgspec.json.format(msgspec.json.encode(key)) + b"\n")
    os.replace(file.name, path)
