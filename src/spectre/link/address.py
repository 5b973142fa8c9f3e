"""Link addresses: parsing, and the rule on which need a key."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from spectre.errors import SetupError
from spectre.settings import Settings

MAX_IPC_BYTES = 107  # Linux's limit on the path of a socket
FILE_SCHEME = "file://"
MAX_LISTED = 64  # addresses in a file of drafters, or in PUT /drafters
_TCP = re.compile(r"tcp://(?:\[([0-9a-fA-F:.]+)\]|(\*|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):(\d{1,5})")


@dataclass(frozen=True)
class Ipc:
    path: str
    loopback = True

    def __str__(self) -> str:
        return f"ipc://{self.path}"


@dataclass(frozen=True)
class Tcp:
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def loopback(self) -> bool:
        # No other name counts, because what DNS says of it can change after this check.
        return self.ip.is_loopback if self.ip else self.host == "localhost"


@dataclass(frozen=True)
class DrafterFile:
    """Lists drafters, one on each line. It can change while the target runs."""

    path: str
    settings: Settings = field(compare=False, repr=False)
    loopback = True  # each address in it is judged on its own

    def __str__(self) -> str:
        return FILE_SCHEME + self.path

    def read(self) -> list["Address"]:
        try:
            lines = Path(self.path).read_text("utf-8-sig").splitlines()
            texts = [text for line in lines if (text := line.partition("#")[0].strip())]
            if len(texts) > MAX_LISTED:
                raise SetupError(f"it lists over {MAX_LISTED} drafters")
            return [checked_socket(text, self.settings) for text in texts]
        except (OSError, UnicodeDecodeError, SetupError) as error:
            raise SetupError(f"Cannot use the file of drafters {self.path}: {error}") from None


Address = Ipc | Tcp | DrafterFile


def parse(text: str) -> Ipc | Tcp:
    if text.startswith("ipc://") and text != "ipc://" and text.isprintable():
        path = os.path.abspath(text.removeprefix("ipc://"))
        if (size := len(os.fsencode(path))) > MAX_IPC_BYTES:
            raise SetupError(f"The path of {text} has {size} bytes; the limit is {MAX_IPC_BYTES}")
        return Ipc(path)
    match = _TCP.fullmatch(text) if text.isascii() else None
    if match and 0 < int(match[3]) < 65536:
        host = match[1] or match[2].lower()
        address = Tcp("0.0.0.0" if host == "*" else host, int(match[3]))
        if address.ip or not match[1]:
            return address
    raise SetupError(f"{text!r} is not a link address: write tcp://HOST:PORT or ipc://PATH")


def checked(text: str, settings: Settings) -> Address:
    """What a flag gives. A file is read now, so that a mistake in it stops the start."""
    if not text.startswith(FILE_SCHEME):
        return checked_socket(text, settings)
    file = DrafterFile(os.path.abspath(text.removeprefix(FILE_SCHEME)), settings)
    file.read()
    return file


def checked_socket(text: str, settings: Settings) -> Ipc | Tcp:
    """Parses an address, and refuses one that would carry prompts over a network in the clear."""
    address = parse(text)
    if not (address.loopback or settings.link_key or settings.link_insecure):
        raise SetupError(
            f"{address} is beyond loopback, and prompts cross the link. Make keys with "
            "`spectre keygen` and pass --link-key, or pass --link-insecure on a network you trust"
        )
    return address
