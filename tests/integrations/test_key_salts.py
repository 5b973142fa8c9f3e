"""With several API keys, vLLM's caches are kept apart by key."""

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.testclient import TestClient

from spectre.integrations.key_salts import SECRET_VARIABLE, KeySalts
from tests.support.engines.tiny_vllm import serve, tiny_model
from tests.support.models import save


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "secret")
    app = FastAPI()
    app.add_middleware(KeySalts)

    @app.post("/")
    async def echo(request: Request):
        return Response(await request.body())

    return TestClient(app)


def test_a_salt_stands_for_the_key_and_the_requests_own(client):
    def sent(key, **fields):
        body, headers = {"prompt": "é"} | fields, {"authorization": f"Bearer {key}"}
        found = client.post("/", json=body, headers=headers).json()
        assert found["prompt"] == "é"
        return found["cache_salt"]

    first = sent("a")
    assert sent("a") == first
    assert len({first, sent("b"), sent("a", cache_salt="x"), sent("b", cache_salt=first)}) == 4


@pytest.mark.parametrize(
    "body", [b"", b"\xff{", b"[1]", b'{"cache_salt": 5}', b"[" * 9999], ids=len
)
def test_a_bad_body_is_left_for_vllm_to_refuse(client, body):
    assert client.post("/", content=body).content == body


@pytest.mark.engines
@pytest.mark.timeout(900)
def test_one_key_finds_nothing_of_anothers_in_vllms_prefix_cache(tmp_path):
    flags = "--dtype", "float32", "--api-key", "one", "--api-key", "two"
    details = ["--enable-prompt-tokens-details"]
    with serve(save(tiny_model(), tmp_path), *flags, engine_flags=details) as server:

        def cached(key):
            body, headers = (
                {"prompt": [5] * 70, "max_tokens": 1},
                {"authorization": f"Bearer {key}"},
            )
            usage = server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
            return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

        server.ready()
        assert [cached(key) for key in ("one", "two", "one")] == [0, 0, 64]
