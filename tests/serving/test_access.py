"""Who may use a server that has no API keys, and who may steer one."""

import pytest
from starlette.datastructures import Headers
from starlette.requests import Request

from spectre.errors import SetupError
from spectre.serving.errors import ApiError
from spectre.serving.http.access import admit
from spectre.serving.http.keys import Keyring
from spectre.settings import Settings

SITE = "https://chat.example"


def status(route, headers, client="127.0.0.1", **flags):
    method, path = route.split()
    pairs = [(k.encode(), v.encode()) for k, v in ({"host": "localhost:8000"} | headers).items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs}
    settings = Settings("m", **flags)
    try:
        admit(Request(scope | {"client": (client, 1)}), Keyring(settings), settings.allowed_origins)
    except ApiError as refusal:
        return refusal.status
    return 200


@pytest.mark.parametrize(
    ("headers", "allowed", "expected"),
    [
        ({}, (), 200),
        ({"host": "models.internal"}, (), 200),
        ({"origin": "http://localhost:8000"}, (), 200),
        ({"origin": SITE}, (SITE,), 200),
        ({"origin": SITE}, ("*",), 200),
        ({"origin": SITE}, (), 403),
        ({"origin": "null"}, (SITE,), 403),
        ({"origin": "http://localhost:3000"}, (), 403),
        ({"origin": "http://rebound.example:8000", "host": "rebound.example:8000"}, (), 403),
    ],
)
def test_a_page_generates_only_if_its_site_is_allowed(headers, allowed, expected):
    assert status("POST /v1/completions", headers, allowed_origins=allowed) == expected


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1:8000", "[::1]:80", "0.0.0.0:8000"])
def test_curl_on_the_servers_host_steers_it(host):
    assert status("PUT /lending", {"host": host}, client="::ffff:127.0.0.1") == 200


@pytest.mark.parametrize(
    "header", ["host", "origin", "via", "forwarded", "x-forwarded-for", "x-real-ip"]
)
@pytest.mark.parametrize("route", ["PUT /lending", "PUT /policy"])
def test_no_page_or_proxy_steers_it(route, header):
    assert status(route, {header: "localhost.example"}, allowed_origins=("*",)) == 403


def test_an_operators_key_is_then_needed_and_works_from_afar():
    far, boss = "192.0.2.1", {"x-api-key": "boss"}
    assert status("PUT /policy", boss, far) == 403
    assert status("PUT /policy", boss, far, operator_key=("boss",)) == 200
    assert status("PUT /policy", {}, operator_key=("boss",)) == 403
    assert status("POST /v1/completions", {}, far, operator_key=("boss",)) == 200


def test_a_users_key_never_steers():
    assert status("PUT /lending", {"x-api-key": "user"}, api_key=("user",)) == 403
    with pytest.raises(SetupError, match="must differ"):
        Settings("m", api_key=("user",), operator_key=("user",))


def test_only_the_operators_key_names_a_drafter_since_a_drafter_reads_the_prompts():
    assert status("PUT /drafters", {}) == 403
    keys = {"api_key": ("user",), "operator_key": ("boss",)}
    statuses = [status("PUT /drafters", {"x-api-key": key}, **keys) for key in ("user", "boss")]
    assert statuses == [403, 200]


def test_the_status_is_open_only_on_a_server_with_no_keys():
    assert status("GET /status.json", {}) == 200
    assert status("GET /status.json", {"origin": SITE}) == 403
    assert status("GET /status.json", {}, operator_key=("boss",)) == 401
    assert status("GET /status.json", {"x-api-key": "user"}, api_key=("user",)) == 403


def test_a_key_keeps_its_label_and_no_other_key_ever_gets_it():
    keys = Keyring(Settings("m", api_key=("a", "b"), operator_key=("c",)))
    changes = keys.replace(Settings("m", api_key=("c", "b"), operator_key=("d",)))
    labels = [keys.label_of(Headers({"x-api-key": key})) for key in "abcd"]
    assert labels == [None, "key-2", "key-3", "operator-2"]
    assert changes["labels"] == "key-3,key-2,operator-2"
