"""An OpenAI-compatible server under test, and what it says about itself."""

import asyncio
import contextlib
from collections import Counter
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from spectre.errors import SetupError
from spectre.speculation.journal import PRIVATE, Round

CONNECT_SECONDS = 10
# Each reading of a server's rounds slows it a little, and it keeps only its latest ones. So the
# pause between readings starts short, and is then adjusted to bring about ROUNDS_A_POLL.
POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 30.0
ROUNDS_A_POLL = 2000
MAX_ROUNDS = 200_000  # kept from one measurement, which bounds the memory of a long one


class _Rounds(msgspec.Struct):
    rounds: list[Round]


def open_client(api_key: str | None, silence: float) -> aiohttp.ClientSession:
    """A request fails if the server sends nothing for `silence` seconds."""
    return aiohttp.ClientSession(
        # llama.cpp hangs up after a stream without saying so, and the next request would fail.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=silence),
        read_bufsize=1 << 20,
    )


class ServerUnderTest:
    def __init__(
        self,
        client: aiohttp.ClientSession,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
    ) -> None:
        """Its own `api_key` takes the place of the client's."""
        url = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise SetupError(f"{url!a} is not a URL like http://localhost:8000") from None
        if parts.username is not None:
            raise SetupError("A URL goes into the report, so give its secret as --api-key")
        self.url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._client, self.model = client, model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._last_ended = -1.0
        self.is_spectre = False  # known once its metrics have been read

    def request(
        self, method: str, route: str, body: object = None, headers: dict[str, str] | None = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = self._headers | (headers or {})
        return self._client.request(
            method, self.url + route, json=body, headers=headers, allow_redirects=False
        )

    async def _get(self, route: str) -> bytes | None:
        """None if it fails, because not every make of server has these routes."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self.request("GET", route) as response:
                return await response.read() if response.status == 200 else None
        return None

    async def find_model(self) -> None:
        if self.model:
            return
        try:
            async with self.request("GET", "/v1/models") as response:
                if response.status != 200:
                    refused = response.status in (401, 403)
                    hint = "--api-key or --server-api-key" if refused else "--served-model-name"
                    raise SetupError(f"{self.url}/v1/models answers {response.status}. Give {hint}")
                listed: Any = await response.json(content_type=None)
            self.model = str(listed["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"Cannot reach {self.url}: {error or 'it does not answer'}") from None
        except (ValueError, LookupError, TypeError):
            raise SetupError(f"{self.url} lists no model. Give --served-model-name") from None

    async def metrics(self) -> Counter[str]:
        """Its metrics, by name with no prefix: NAME/MODE, NAME/SOURCE, or summed over labels.

        `remote_drafters` is 1 if the server knows of any.
        """
        named: dict[str, dict[str, float]] = {}
        with contextlib.suppress(ValueError):
            text = (await self._get("/metrics") or b"").decode()
            families = text_string_to_metric_families(text)
            for sample in (sample for family in families for sample in family.samples):
                prefix, _, name = sample.name.rpartition(":")
                if kind := sample.labels.get("mode") or sample.labels.get("source"):
                    name += f"/{kind}"
                if sample.labels.get("drafter", PRIVATE) != PRIVATE:
                    named["remote_drafters"] = {"spectre": 1}
                totals = named.setdefault(name, {})
                totals[prefix] = totals.get(prefix, 0) + sample.value
        # vLLM with our plugin counts some things under both prefixes.
        ours: Any = {name: each.get("spectre", max(each.values())) for name, each in named.items()}
        self.is_spectre |= "request_rounds_total" in ours
        return Counter(ours)

    async def new_rounds(self) -> list[Round]:
        """Those since the last call. The first call has the warm-up's too, which carry no time."""
        try:
            rounds = msgspec.json.decode(await self._get("/rounds") or b"", type=_Rounds).rounds
        except msgspec.DecodeError:
            return []
        new = [each for each in rounds if each.ended > self._last_ended]
        self._last_ended = max([self._last_ended, 0.0, *(each.ended for each in new)])
        return new

    async def follow_rounds(self, into: list[Round]) -> None:
        """Collects its rounds until cancelled."""
        pause = POLL_SECONDS
        while len(into) < MAX_ROUNDS:
            await asyncio.sleep(pause)
            into += (new := await self.new_rounds())
            pause = min(pause * ROUNDS_A_POLL / max(len(new), 1), MAX_POLL_SECONDS)
