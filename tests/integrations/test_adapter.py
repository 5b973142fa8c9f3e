"""What both plugins share, driven by a loop of transformers' against a real drafter."""

import math
import os
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from prometheus_client.multiprocess import MultiProcessCollector

from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.engine.sequence import first_difference
from spectre.integrations.adapter import PASSING_ROUNDS, Adapter
from spectre.settings import Settings
from tests.support.models import VOCAB, blurred, byte_tokenizer, random_prompt, save

PROMPT, LIMIT = 12, 60


@dataclass(eq=False)
class Request:
    tokens: list[int]
    ended: bool = False


@pytest.fixture(scope="module")
def lender(model, tmp_path_factory):
    link = f"tcp://127.0.0.1:{free_port()}"
    folder = save(blurred(model, 0.02), tmp_path_factory.mktemp("drafter"))
    with Server(folder, "--lend", link) as server:
        server.link = link
        yield server.ready()


@pytest.fixture
def adapter(lender, request):
    policy, width = getattr(request, "param", ("ordinary", 0))
    settings = Settings("target", drafter=(lender.link,), policy=policy, num_speculative_tokens=3)
    depths = {width - 1: math.inf} if width else None
    made = Adapter(settings, byte_tokenizer(), VOCAB, lambda each: each.ended or None, depths)
    wait_until(
        lambda: any(made.stats.drafters.values()), "it connects with no call from the engine"
    )
    made.width = width
    yield made
    made.shutdown()


@torch.no_grad()
def decode(adapter, model, requests):
    """Returns how many rounds of a request there were, and the drafts verified and accepted."""
    rounds = verified = accepted = 0
    for request in requests:
        adapter.add(request, request.tokens, PROMPT, LIMIT)
    while running := [request for request in requests if len(request.tokens) < LIMIT]:
        offered = adapter.propose(running)
        drafts, committed = {request: offered.get(request, []) for request in running}, {}
        tokens = len(running) * adapter.width or len(running) + sum(map(len, drafts.values()))
        adapter.launched(drafts, tokens, 0)
        adapter.do_chores()
        for request, own in drafts.items():
            logits = model(torch.tensor([request.tokens + own])).logits[0, -len(own) - 1 :]
            truth = logits.argmax(-1).tolist()
            committed[request] = new = truth[: first_difference(own, truth) + 1]
            request.tokens += new
            rounds, verified, accepted = rounds + 1, verified + len(own), accepted + len(new) - 1
            if len(request.tokens) >= LIMIT:
                adapter.remove(request, finished=True)  # before the verdict is told, as vLLM does
        adapter.commit(committed)
    return rounds, verified, accepted


@pytest.mark.parametrize(
    "adapter",
    [("ordinary", 0), ("parallel", 0), ("hybrid", 0), ("auto", 0), ("auto", 4)],
    indirect=True,
    ids=str,
)
def test_drafts_arrive_fit_the_limit_and_are_counted(adapter, model):
    rng, totals, stats = random.Random(0), [], adapter.stats

    def accepts():
        requests = [Request(random_prompt(rng, PROMPT)) for _ in range(3)]
        totals.append(decode(adapter, model, requests))
        assert [len(request.tokens) for request in requests] == [LIMIT] * 3
        return totals[-1][2]

    wait_until(accepts, "drafts are accepted")
    rounds, verified, accepted = map(sum, zip(*totals, strict=True))
    # The last round is counted in the background, so that it keeps no device waiting.
    tokens = 3 * len(totals) * (LIMIT - PROMPT)
    wait_until(lambda: stats.generated_tokens == tokens, "every token is counted")
    assert (stats.draft_tokens, stats.accepted_tokens) == (verified, accepted)
    assert stats.request_rounds == rounds - 3 * len(totals)


def test_a_request_that_ends_while_the_engine_idles_is_freed(adapter, lender):
    request = Request([1] * PROMPT)
    adapter.add(request, request.tokens, PROMPT, LIMIT)
    adapter.launched({request: []}, PROMPT, PROMPT)
    wait_until(lambda: lender.metric("draft_sessions") == 1, "it has a session")
    request.ended = True
    wait_until(lambda: lender.metric("draft_sessions") == 0, "it is freed before it expires", 10)
    assert request not in adapter.requests


def test_metrics_reach_a_page_that_another_process_serves(tmp_path):
    publish = """if True:
        from spectre.engine.commands import Stats
        from spectre.metrics.shared import SharedMetrics
        metrics = SharedMetrics(stats := Stats(accepted_tokens=2, drafters={"old": True}))
        metrics.publish()
        stats.accepted_tokens, stats.drafters = 5, {"new": True}
        metrics.publish()"""
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", publish], env=environment, check=True)
    families = MultiProcessCollector(None, str(tmp_path)).collect()
    page = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert page["spectre:spec_decode_num_accepted_tokens_total",] == 5
    assert (page["spectre:drafter_up", "old"], page["spectre:drafter_up", "new"]) == (0, 1)
    assert ("spectre:num_requests_running",) not in page  # only the engine knows it


def plain_step(adapter, requests):
    """As a queued step of vLLM's with no drafts. Returns whether the speculator was spared it."""
    verifying = {request: [] for request in requests}
    if not (passed := adapter.pass_over(verifying, len(requests), 0)):
        adapter.chosen(dict.fromkeys(requests, 0))
        adapter.launched(verifying, len(requests), 0)
    adapter.do_chores()
    for request in requests:
        request.tokens.append(len(request.tokens))
    adapter.commit({request: request.tokens[-1:] for request in requests})
    return passed


def test_steps_that_are_passed_over_lose_no_token_and_no_count(monkeypatch):
    monkeypatch.setattr("spectre.integrations.adapter.PASSING_SECONDS", 3600)
    monkeypatch.setattr("spectre.integrations.adapter.BACKGROUND_SECONDS", 3600)
    settings = Settings("target", drafter=(f"tcp://127.0.0.1:{free_port()}",))
    adapter = Adapter(settings, byte_tokenizer(), VOCAB, lambda each: None)
    requests = [Request(list(range(PROMPT))) for _ in range(3)]
    for request in requests:
        adapter.add(request, request.tokens, PROMPT, 200)
    passed = [plain_step(adapter, requests) for _ in range(40)]
    adapter.remove(requests.pop(), finished=False)
    passed += [plain_step(adapter, requests) for _ in range(40)]
    adapter.propose(requests)
    adapter.do_chores()
    table = adapter.speculator.table
    held = [table.tokens[slot, : table.length[slot]].tolist() for slot in table.in_use()]
    adapter.shutdown()
    assert 0 < passed.count(False) <= 80 / PASSING_ROUNDS + 1
    assert held == [list(range(PROMPT + 80))] * 2
    assert (adapter.speculator.rounds, adapter.stats.generated_tokens) == ({"plain": 80}, 200)


def test_no_step_is_passed_over_while_a_drafter_could_be_used(adapter):
    request = Request(list(range(PROMPT)))
    adapter.add(request, request.tokens, PROMPT, LIMIT)
    assert not any(plain_step(adapter, [request]) for _ in range(10))
