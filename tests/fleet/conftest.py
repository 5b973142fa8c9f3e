"""A keyed target and its drafter, as real processes, with markup in every name."""

import json
import tempfile
from typing import NamedTuple

import pytest

from benchmarks.rigs.servers import Server, wait_until
from spectre.link.keys import make_keys
from tests.support.models import blurred, random_model, save


class Fleet(NamedTuple):
    target: Server
    drafter: Server
    address: str  # the drafter's
    key_name: str  # the target's
    operator: dict[str, str]  # the headers with the operator's key

    def generate(self):
        return self.target.chat("Hello", max_tokens=60, ignore_eos=True).text

    def change(self, server, path, **body):
        return server.http.put(path, json=body, headers=self.operator)

    def until_drafter_is(self, state):
        wait_until(lambda: self.target.metric("drafter_state", state=state), f"it is {state}")


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    model = random_model(max_position_embeddings=4096)
    large, small = (save(m, tmp_path_factory.mktemp("m")) for m in (model, blurred(model, 0.01)))
    drafter_key, target_key = make_keys(tmp_path_factory.mktemp("keys"), ["chat"])
    key_name, content = '<img src=x onerror="alert(1)">[red]', json.loads(drafter_key.read_text())
    drafter_key.write_text(
        json.dumps(content | {"targets": {key_name: content["targets"]["chat"]}})
    )
    keys = {"SPECTRE_API_KEY": "alices-secret,bobs-secret", "SPECTRE_OPERATOR_KEY": "boss-secret"}
    with tempfile.TemporaryDirectory() as folder:
        address, name = f"ipc://{folder}/<b>[bold]&amp;", "<script>alert(2)</script>[/big]"
        borrow = ["--drafter", address, "--link-key", target_key, "--policy", "ordinary"]
        with (
            Server(small, "--lend", address, "--link-key", drafter_key, env=keys) as drafter,
            Server(large, *borrow, "--served-model-name", name, env=keys) as target,
        ):
            target.model = name
            operator = {"authorization": "Bearer boss-secret"}
            fleet = Fleet(target.connected(), drafter.ready(), address, key_name, operator)
            wait_until(
                lambda: fleet.generate() and drafter.metric("target_accepted_tokens_total"),
                "both ends have counted drafts",
            )
            yield fleet
            assert "Traceback" not in target.log + drafter.log
            assert "-secret" not in target.log + drafter.log
