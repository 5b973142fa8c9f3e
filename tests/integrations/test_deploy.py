"""No cluster runs here, so this checks that the manifests agree with the commands."""

from pathlib import Path

import pytest
import typer
import yaml

from spectre.cli import app
from spectre.link.address import parse

FOLDER = Path(__file__).parents[2] / "deploy" / "kubernetes"
OBJECTS = [each for path in FOLDER.glob("*.yaml") for each in yaml.safe_load_all(path.read_text())]
PODS = {
    each["metadata"]["name"]: each["spec"]["template"]
    for each in OBJECTS
    if each["kind"] == "Deployment"
}


def flags_of(pod):
    name, *arguments = pod["spec"]["containers"][0]["args"]
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("name", ["small", "large", "bridge"])
def test_a_pod_listens_where_its_probes_and_peers_look(name):
    flags, (container,) = flags_of(PODS[name]), PODS[name]["spec"]["containers"]
    ports = {"http": flags["port"]} | ({"link": parse(flags["lend"]).port} if flags["lend"] else {})
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert flags["host"] == "0.0.0.0"
    assert str(Path(flags["link_key"]).parent) in [
        m["mountPath"] for m in container["volumeMounts"]
    ]


def test_the_targets_drafter_is_a_headless_service_over_every_lender():
    address = parse(flags_of(PODS["large"])["drafter"][0])
    (service,) = [
        each["spec"]
        for each in OBJECTS
        if each["kind"] == "Service" and each["metadata"]["name"] == address.host
    ]
    assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", address.port)
    for pod in PODS.values():
        selected = service["selector"].items() <= pod["metadata"]["labels"].items()
        assert selected == bool(flags_of(pod)["lend"])
