"""`spectre run-batch` as a process, on a small random model."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from benchmarks.rigs.servers import wait_until
from spectre.cli import app
from spectre.errors import SetupError
from tests.support.models import greedy_answer, random_model, save

pytestmark = pytest.mark.long
COMMAND = [sys.executable, "-m", "spectre", "run-batch"]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model(max_position_embeddings=4096), tmp_path_factory.mktemp("model"))


def row(custom_id, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}) + "\n"


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_killed_run_loses_no_answer_and_the_next_ends_in_order(folder, model, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        row("slow", prompt=[1], max_tokens=1500, **GREEDY)
        + row("greedy", prompt=[2, 3], max_tokens=8, model="tiny", **GREEDY)
        + row("sampled", messages=[{"role": "user", "content": "Hi"}], max_tokens=20, n=2)
        + '{"custom_id": "cut", "bo\n'
        + row("model", prompt="a", model="gpt-4o")
        + row("stream", prompt="a", stream=True)
        + row("stuck", prompt="a", structured_outputs={"regex": "x"}, bad_words=["x"])
    )
    command = [*COMMAND, "-i", source, f"--output_file={out}", "--model", folder]
    command += ["--served-model-name", "tiny", "-tp", "1", "--no-lookup"]
    with subprocess.Popen(command) as first:
        try:
            wait_until(lambda: out.exists() and b'"sampled"' in out.read_bytes(), "it answers", 200)
        finally:
            first.kill()
    kept = {each["custom_id"]: each for each in rows_of(out.read_text())}
    assert "slow" not in kept

    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Wrote 3 answers and 4 error rows" in second.stderr
    slow, greedy, sampled, *bad = rows_of(out.read_text())
    assert (greedy, sampled) == (kept["greedy"], kept["sampled"])
    assert slow["response"]["body"]["usage"]["completion_tokens"] == 1500
    [choice] = Completion.model_validate(greedy["response"]["body"]).choices
    assert (choice.token_ids, greedy["error"]) == (greedy_answer(model, [2, 3], 8), None)
    assert len(ChatCompletion.model_validate(sampled["response"]["body"]).choices) == 2
    found = [(each["custom_id"], each["response"]["status_code"]) for each in bad]
    assert found == [("cut", 400), ("model", 404), ("stream", 400), ("stuck", 400)]
    assert sorted(tmp_path.iterdir()) == [source, out]


def test_urls_are_read_and_written_and_a_failed_upload_loses_nothing(folder, tmp_path):
    uploads = []

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(row("a", prompt="a").encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(403 if len(uploads) == 1 else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        command = [*COMMAND, folder, "-i", f"{url}/in", "--output-tmp-dir", tmp_path, "-o"]
        refused, done = (
            subprocess.run([*command, f"{url}/out?sig={secret}"], capture_output=True, text=True)
            for secret in ("hunter2", "renewed")
        )
        server.shutdown()
    assert (refused.returncode, done.returncode) == (1, 0), done.stderr
    assert "HTTP Error 403" in refused.stderr and "hunter2" not in refused.stderr
    assert uploads[0] == uploads[1] and json.loads(uploads[1])["error"] is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m -i in.jsonl -o ./in.jsonl", "would overwrite the input"),
        ("m -i missing -o out", "Cannot read missing: No such file"),
        ("m -i in.jsonl -o missing/out", "Cannot write missing/out: No such file"),
        ("m -i in.jsonl -o out -tp 2", "Only vLLM can honour --tensor-parallel-size"),
        ("-i in.jsonl -o out", "needs a model"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_looked_for(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(row("a", prompt="a"))
    with pytest.raises(SetupError, match=message):
        CliRunner().invoke(app, ["run-batch", *words.split()], catch_exceptions=False)
