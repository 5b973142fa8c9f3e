import json

import pytest

from spectre.errors import SetupError
from spectre.link.address import checked, parse
from spectre.link.keys import load_key, make_keys, revoke_keys
from spectre.settings import Settings


@pytest.mark.parametrize(
    "text",
    ["", "127.0.0.1:7100", "http://a:1", "tcp://a", "tcp://a:0", "tcp://a:70000", "tcp://a b:1",
     "tcp://a..b:1", "tcp://[nonsense]:1", "tcp://[1:2]:1", "tcp://a:1\n", "ipc://", "ipc:///a\0b"],
)  # fmt: skip
def test_a_malformed_address_is_refused(text):
    with pytest.raises(SetupError, match="tcp://HOST:PORT"):
        parse(text)


def test_an_ipc_path_past_the_limit_is_refused():
    assert parse("ipc:///" + "x" * 106).path
    with pytest.raises(SetupError, match=r"108 bytes.*107"):
        parse("ipc:///" + "x" * 107)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.9.9.9", "localhost", "[::1]"])
def test_loopback_needs_no_key(host):
    assert str(checked(f"tcp://{host}:7100", Settings("m"))) == f"tcp://{host}:7100"


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "192.0.2.1", "127.0.0.1.example"])
def test_anything_else_needs_a_key_or_an_opt_out(host):
    with pytest.raises(SetupError, match=r"--link-key.*--link-insecure"):
        checked(f"tcp://{host}:7100", Settings("m"))
    for allowed in (Settings("m", link_key="file"), Settings("m", link_insecure=True)):
        assert checked(f"tcp://{host}:7100", allowed).port == 7100


def test_keys_are_private_and_never_overwritten(tmp_path):
    drafter, one = make_keys(tmp_path / "keys", ["one"])
    assert {path.stat().st_mode & 0o777 for path in (drafter, one)} == {0o600}
    secret = load_key(drafter).secret
    with pytest.raises(SetupError, match="exists"):
        make_keys(tmp_path / "keys", ["one"])
    make_keys(tmp_path / "keys", ["two"])
    assert (load_key(drafter).secret, list(load_key(drafter).targets)) == (secret, ["one", "two"])


def test_revoking_is_all_or_nothing_and_frees_the_name(tmp_path):
    drafter, one = make_keys(tmp_path, ["one"])
    with pytest.raises(SetupError, match=r"no target 'two'\. It lists one"):
        revoke_keys(tmp_path, ["one", "two"])
    old = load_key(one).public.decode()
    assert load_key(drafter).targets == {"one": old}
    revoke_keys(tmp_path, ["one"])
    assert load_key(drafter).targets == {}
    make_keys(tmp_path, ["one"])
    assert load_key(drafter).targets["one"] != old


@pytest.mark.parametrize("name", ["drafter", "../up", "", ".hidden"])
def test_a_targets_name_is_a_plain_file_name(tmp_path, name):
    with pytest.raises(SetupError, match="cannot name a target"):
        make_keys(tmp_path, [name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_format_1_key_opens_as_editors_save_it(tmp_path, encoding):
    # The example pair of ZeroMQ's CURVE documentation.
    secret, public = (
        "JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6",
        "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7",
    )
    text = json.dumps({"version": 1, "secret": secret, "drafter": public, "targets": {}}, indent=1)
    (tmp_path / "key").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_key(tmp_path / "key", lending=True).public == public.encode()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 2}, "format 2"), ({"secret": "short"}, "not a key file"), ({}, "a target's key")],
)
def test_an_unusable_key_is_refused_with_the_cause(tmp_path, change, cause):
    path = make_keys(tmp_path, ["one"])[1]
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=cause):
        load_key(path, lending=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9].encode(),
        lambda text: text.replace('"secret": "', '"secret": "x').encode(),
        lambda text: text.replace("one", "café").encode("cp1252"),
        lambda text: b"[" * 100_000,
    ],
    ids=["cut short", "long secret", "not unicode", "nested"],
)
def test_a_damaged_key_file_is_refused_without_showing_its_secret(tmp_path, damage):
    path = make_keys(tmp_path, ["one"])[0]
    secret = load_key(path).secret
    path.write_bytes(damage(path.read_text()))
    with pytest.raises(SetupError, match="not a key file") as caught:
        load_key(path)
    assert secret not in str(caught.value)
