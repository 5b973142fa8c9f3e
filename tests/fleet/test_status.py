"""`spectre status` on pages that are not a healthy engine's, and the metrics behind it."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from typer.testing import CliRunner

from spectre.cli import app
from spectre.engine.commands import Stats
from spectre.errors import SetupError
from spectre.metrics.shared import MAX_NAMED_DRAFTERS
from spectre.metrics.stats import LabelledCollector, StatsCollector
from spectre.speculation.journal import PolicyChoices
from spectre.speculation.peers import PeerStats
from spectre.speculation.speedup import Speedup

# A plugin's publisher. Drafter "a" is removed, and comes back with new counts.
PLUGIN = """
from spectre.engine.commands import Stats
from spectre.metrics.shared import SharedMetrics
from spectre.speculation.peers import PeerStats

metrics = SharedMetrics(stats := Stats(policy="hybrid"))
churn = [{f"gone-{number}": PeerStats("up", judged=1)} for number in range(300)]
for drafters in [{"a": PeerStats("up", judged=60)}, *churn, {"a": PeerStats("late", 0, 40, 25)}]:
    stats.drafter_stats = drafters
    metrics.publish()
"""


def status_of(page, code=200):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(code)
            self.end_headers()
            self.wfile.write(page)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        result = CliRunner().invoke(app, ["status", url], env={"COLUMNS": "80"})
    return result.exit_code, " ".join(result.stdout.replace(url, "URL").split())


def test_it_puts_the_figures_into_words_under_any_prefix_and_passes_on_no_escape():
    estimates = {"agreement": 0.2, "plain_step_seconds": 0.02, "draft_step_seconds": 0.002}
    stats = Stats(
        running=3,
        generated_tokens=200,
        accepted_by=[100, 20, 0, 0, 0],
        speedup=Speedup(10, 15, 0.99),
        policy="auto",
        choices=PolicyChoices("rest", "low_agreement", {}, {"wait": 1.01}, estimates),
        drafter_stats={"\x1b[2J[/b]\n": PeerStats("up", 2, 50, 10, 4, 0.01, 7.25)},
    )
    collector = LabelledCollector([StatsCollector(lambda: stats)], "vllm", {"model_name": "\x07m"})
    assert status_of(generate_latest(collector)) == (
        0,
        "URL ?m Requests 3 running, 0 waiting Speed-up 0.99× lately, 1.50× since the start "
        "Tokens 50% from drafter, 10% from lookup, 40% from the model itself "
        "Policy auto has paused drafting, because too few drafts are accepted "
        "Forecast 1.01× while decoding, from an acceptance rate of 20%, a step of 20.0 ms, "
        "a draft step of 2.0 ms and a round trip of 0.0 ms "
        "borrows from state sessions accepted latency time lent ?[2J[/b]? up 2 20% 2.5 ms 7.2 s",
    )


def test_an_idle_targets_old_plan_does_not_deny_that_its_drafter_is_up():
    stats = Stats(policy="auto", choices=PolicyChoices("lookup", "no_drafter"))
    for up, words in (False, "no drafter that is up"), (True, "at the next request"):
        stats.drafters = {"small": up}
        assert status_of(generate_latest(StatsCollector(lambda: stats)))[1].endswith(words)


def test_a_plugins_page_shows_its_drafters_and_names_a_bounded_number(tmp_path):
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PLUGIN], env=environment, check=True)
    page = generate_latest(MultiProcessCollector(None, str(tmp_path)))
    assert page.count(b"\nspectre:drafter_judged_tokens_total{") == MAX_NAMED_DRAFTERS + 1
    assert b'spectre:drafter_judged_tokens_total{drafter="(others)"} 45.0' in page
    assert status_of(page + b'vllm:num_requests_running{model_name="big"} 5\n') == (
        0,
        "URL big Requests 5 running, 0 waiting Policy hybrid "
        "borrows from state sessions accepted latency time lent a late 0 25% – 0.0 s",
    )


@pytest.mark.parametrize(
    ("page", "code", "cause"),
    [
        (b"", 404, "gives status 404"),
        (b"<html>Hello there</html>", 200, "is not in Prometheus's format"),
        (b"\xff", 200, "is not in Prometheus's format"),
        (b"vllm:num_requests_running 1\n", 200, "has none of Spectre's metrics"),
        (b"#" * (17 << 20), 200, "has over 16 MiB"),
    ],
    ids=range(5),
)
def test_another_kind_of_server_is_named_as_such(page, code, cause):
    assert status_of(page, code) == (1, f"URL cannot be read: its /metrics {cause}")


@pytest.mark.parametrize("url", ["tcp://127.0.0.1:1", "127.0.0.1:x", "", "me:hunter2@127.0.0.1:1"])
def test_a_bad_url_is_refused_and_no_password_is_shown(url):
    error = CliRunner().invoke(app, ["status", url]).exception
    assert isinstance(error, SetupError)
    assert "hunter2" not in str(error)


def test_each_alert_has_advice():
    root = Path(__file__).parents[2]
    lines = (root / "dashboards" / "alerts.yml").read_text().splitlines()
    alerts = [line.split()[-1] for line in lines if "- alert:" in line]
    assert alerts
    assert all(f"`{name}`" in (root / "docs" / "troubleshooting.md").read_text() for name in alerts)
