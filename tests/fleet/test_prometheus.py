"""The dashboard and the alert rules, with the real Prometheus that `make clients` unpacks."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.rigs.servers import Server, wait_until

pytestmark = pytest.mark.clients
ROOT = Path(__file__).parents[2]
RULES = ROOT / "dashboards" / "alerts.yml"


def program(name):
    folders = [ROOT / ".clients" / "prometheus" / "usr" / "bin", os.environ["PATH"]]
    found = shutil.which(name, path=":".join(map(str, folders)))
    assert found, "Run `make clients`"
    return found


class Prometheus(Server):
    def __init__(self, folder, servers):
        scraped = [{"targets": [each.url.removeprefix("http://") for each in servers]}]
        jobs = [{"job_name": "spectre", "scrape_interval": "500ms", "static_configs": scraped}]
        (folder / "config.yml").write_text(json.dumps({"scrape_configs": jobs}))
        self._folder = folder
        super().__init__("")

    def start(self):
        self._command = [
            program("prometheus"),
            f"--config.file={self._folder}/config.yml",
            f"--storage.tsdb.path={self._folder}/data",
            f"--web.listen-address={self.url.removeprefix('http://')}",
        ]
        super().start()


def test_each_alert_fires_only_when_it_should():
    cases = Path(__file__).with_name("alerts_test.yml")
    done = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True)
    assert done.returncode == 0, done
    alerts = set(re.findall(r"alert: (\w+)", RULES.read_text()))
    assert alerts == set(re.findall(r'alertname="(\w+)"', cases.read_text()))


def test_every_panel_and_rule_finds_data_in_a_real_fleet(fleet, tmp_path):
    panels = json.loads((ROOT / "dashboards" / "speculation.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel.get("targets", [])}
    queries |= set(re.findall(r"spectre:(?!bridge)\w+", RULES.read_text()))
    variables = {"${prefix}": "spectre", "$model_name": ".*", "$__rate_interval": "1m"}

    def finds_data(query):
        for name, value in variables.items():
            query = query.replace(name, value)
        # A scrape may not happen to see an open session.
        answer = prometheus.http.post("/api/v1/query", data={"query": query.removesuffix(" > 0")})
        assert answer.status_code in (200, 503), answer.text  # 503 while it starts
        return answer.is_success and answer.json()["data"]["result"]

    def all_found():
        fleet.generate()
        queries.difference_update(list(filter(finds_data, queries)))
        return not queries

    fleet.change(fleet.target, "/policy", policy="auto")  # which has estimates to show
    with Prometheus(tmp_path, [fleet.target, fleet.drafter]) as prometheus:
        wait_until(lambda: "ready to receive" in prometheus.log, "Prometheus is up")
        try:
            wait_until(all_found, "every query has found data")
        finally:
            fleet.change(fleet.target, "/policy", policy="ordinary")
            assert not queries
