"""Real servers, started with vLLM's command lines."""

import os
import subprocess
import sys

import pytest

from benchmarks.rigs.servers import Process, free_port
from tests.cli.vllm_lines import STARTING, filled
from tests.support.models import random_model, save

pytestmark = pytest.mark.long
SERVE = [sys.executable, "-m", "spectre", "serve"]
# Python runs this in each new process. It makes one function refuse every model.
REFUSING = """
import sys
if sys.argv[0] == {first_argument!r}:
    import {module}
    from spectre.errors import NeedsVllm
    def refuse(*_):
        raise NeedsVllm("It has wings.")
    {module}.{function} = refuse
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model(max_position_embeddings=4096), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("source", STARTING)
def test_a_usual_command_line_starts_a_server_that_answers(source, folder, tmp_path):
    with Process(folder, [*SERVE, *filled(STARTING[source], tmp_path, folder)]) as server:
        body = {"messages": [{"role": "user", "content": "ab" * 20}], "max_tokens": 30}
        headers = {"authorization": "Bearer token-abc123"}
        answer = server.ready().http.post(
            "/v1/chat/completions", json=body | {"ignore_eos": True}, headers=headers
        )
        assert answer.json()["usage"]["completion_tokens"] == 30
        if source == "docs: tool calling":  # its template shows only the text
            assert answer.json()["usage"]["prompt_tokens"] == 40
        if source == "docs: draft models":
            assert "--seed" not in server.log
            server.connected()
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("first_argument", "module", "function"),
    [
        ("-m", "spectre.models.checkpoint", "open_models"),
        ("-c", "spectre.engine.build", "build_engine"),
    ],
    ids=["in the server's process", "in the engine's process"],
)
def test_a_model_that_needs_vllm_is_refused_with_the_command(
    folder, tmp_path, first_argument, module, function
):
    code = REFUSING.format(first_argument=first_argument, module=module, function=function)
    (tmp_path / "sitecustomize.py").write_text(code)
    path, port = os.pathsep.join([str(tmp_path), *sys.path]), free_port()
    command = [*SERVE, folder, "--port", str(port), "--api-key", "hunter2", "--trust-remote-code"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert done.stderr.endswith(
        f"Error: It has wings. Use --engine vllm:\n\n  spectre serve {folder} --engine vllm "
        f'--port {port} --api-key "$API_KEY" -- --trust-remote-code\n\n'
        "No secret is shown, so first set API_KEY.\n"
    )
