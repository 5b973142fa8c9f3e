"""What the engine is told of a request: its tenant, its priority and its noise."""

import itertools
from unittest.mock import Mock

import pytest

from benchmarks.rigs.servers import wait_until
from spectre.engine.commands import Ready
from spectre.engine.logits.grammars import GrammarCompiler
from spectre.engine.schedule.intake import Intake
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import CompletionRequest, MessagesRequest
from spectre.settings import Settings
from tests.support.models import VOCAB


@pytest.fixture
def prompter_with(target):
    return lambda **flags: Prompter(Settings("tiny", **flags), target, Ready(512, VOCAB))


def completion(**fields):
    return CompletionRequest.model_validate({"prompt": "a"} | fields)


def submit_of(prompter, account_id=b"", **fields):
    request = prompter.to_neutral(completion(**fields), account_id)
    return prompter.prepare_neutral(request, "", itertools.count().__next__).submits[0]


def test_each_key_and_salt_has_its_own_prefixes_and_earlier_answers(prompter_with):
    prompter, tenants = prompter_with(), itertools.product([b"one", b"two"], [None, "a", "b"])
    submits = [submit_of(prompter, key, cache_salt=salt) for key, salt in tenants]
    assert len({each.tenant for each in submits}) == 6


@pytest.mark.parametrize("wanted", [{"json": {"const": 1}}, {"regex": "a+"}])
def test_one_tenants_schema_is_new_to_another(prompter_with, wanted):
    prompter, body = prompter_with(), completion(structured_outputs=wanted)
    first, second = (prompter.to_neutral(body, key) for key in (b"one", b"two"))
    prompter.grammars.check(first)
    assert [prompter.grammars.needs_check(each) for each in (first, second)] == [False, True]


def test_the_engine_compiles_a_grammar_once_for_each_tenant(prompter_with, target, monkeypatch):
    prompter, build = prompter_with(), Mock(wraps=GrammarCompiler(target)._build)
    monkeypatch.setattr(GrammarCompiler, "_build", build)
    intake, builds = Intake(target, Mock(), 512), []
    for key in (b"one", b"one", b"two", b"one"):
        intake.submit(submit_of(prompter, key, structured_outputs={"regex": "a+"}))
        wait_until(lambda: not intake.take_compiled() and not intake.busy, "it is compiled")
        builds.append(build.call_count)
    assert builds == [1, 1, 2, 2]


def test_priority_reaches_the_engine(prompter_with):
    prompter = prompter_with()
    assert [submit_of(prompter, priority=each).priority for each in (None, -5, 7)] == [0, -5, 7]


def test_the_servers_seed_repeats_a_run_whose_requests_still_differ(prompter_with):
    def run(seed):
        prompter = prompter_with(seed=seed)
        return [submit_of(prompter).sampling for _ in range(2)]

    assert run(0) == run(0) != run(1)
    assert run(0)[0] != run(0)[1]
    assert run(None) != run(None)


def test_a_failed_status_is_told_to_the_model_and_between_tools_does_not_think():
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No.", "status": "failed"}
    body = {
        "messages": [{"role": "user", "content": [result]}],
        "thinking": {"type": "between_tools"},
    }
    chat = MessagesRequest.model_validate(body).to_neutral().prompt
    assert (chat.messages[-1].content, chat.thinks) == (["The tool failed.", "No."], False)
