"""What both plugins share, driven by a loop of transformers' against a real drafter."""

import hashlib
import math
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from prometheus_client.multiprocess import MultiProcessCollector

from benchmarks.rigs.common import first_difference
from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.integrations.adapter import Adapter, Proposed
from spectre.integrations.vllm.branches import PADDING, BranchTable
from spectre.settings import Settings
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.proposers.remote.jobs import MAX_WAIT_SECONDS
from spectre.speculation.requests import Size
from spectre.speculation.speculator import Timing
from tests.support.engines.scripted import ScriptedDrafter
from tests.support.models import VOCAB, blurred, byte_tokenizer, random_prompt, save

PROMPT, LIMIT = 12, 60
SIZE = Size(rows=4, window=256, vocab=VOCAB)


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
    cost = CostCurve(depths=depths)
    made = Adapter(settings, byte_tokenizer(), SIZE, cost, Stepping(), lambda r: r.ended or None)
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
        proposed, committed = adapter.propose(running), {}
        drafts = dict(zip(running, proposed.selection.drafts.lists(), strict=True))
        tokens = len(running) * adapter.width or len(running) + sum(map(len, drafts.values()))
        adapter.launched(proposed, running, drafts, tokens, 0)
        adapter.do_chores()
        for request, own in drafts.items():
            logits = model(torch.tensor([request.tokens + own])).logits[0, -len(own) - 1 :]
            truth = logits.argmax(-1).tolist()
            committed[request] = new = truth[: first_difference(own, truth) + 1]
            request.tokens += new
            rounds, verified, accepted = rounds + 1, verified + len(own), accepted + len(new) - 1
        adapter.commit(running, list(committed.values()))
        for request in running:
            if len(request.tokens) >= LIMIT:
                adapter.remove(request, finished=True)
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


def test_a_request_with_an_image_gets_no_session(adapter, lender):
    seeing, reading = Request([1] * PROMPT), Request([2] * PROMPT)
    adapter.add(seeing, seeing.tokens, PROMPT, LIMIT, is_text=False)
    adapter.add(reading, reading.tokens, PROMPT, LIMIT)
    wait_until(lambda: lender.metric("draft_sessions"), "the other has a session")
    assert adapter.speculator.drafters.sessions.rows().tolist() == [1]


def test_a_request_that_ends_while_the_engine_idles_is_freed(adapter, lender):
    request = Request([1] * PROMPT)
    adapter.add(request, request.tokens, PROMPT, LIMIT)
    adapter.launched(Proposed.nothing(), [request], {}, PROMPT, PROMPT)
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


@contextmanager
def adapter_for(link, policy="auto", cost=None, **stepping):
    settings = Settings("target", drafter=(link,), policy=policy, num_speculative_tokens=3)
    made = Adapter(settings, byte_tokenizer(), SIZE, cost or CostCurve(), Stepping(**stepping))
    try:
        yield made
    finally:
        made.shutdown()


def texts_in(adapter):
    table = adapter.speculator.requests
    return [table.tokens[row, : table.length[row]].tolist() for row in table.in_use()]


class QueuingEngine:
    """Like vLLM, it launches a step before it reads the last one's verdict. It counts upwards."""

    # The adapter waits for a reply while a step lasts, and this is long enough for any.
    STEP = Timing(60.0)

    def __init__(self, adapter, names):
        self.adapter, self.texts = adapter, {name: list(range(PROMPT)) for name in names}
        self.verdict, self.queued_drafts, self.late_steps, self.accepted = None, 0, 0, 0
        self.busy_until = 0.0
        for name, text in self.texts.items():
            adapter.add(name, text, PROMPT, SIZE.window, cache_salt=name)

    def device_is_busy(self):
        return time.monotonic() < self.busy_until

    def read_verdict(self):
        if self.verdict:
            self.adapter.commit(list(self.verdict), list(self.verdict.values()), self.STEP)
        self.verdict = None

    def step(self, left_out=()):
        adapter, names = self.adapter, list(self.texts)
        if not (proposed := adapter.propose(names)):
            self.read_verdict()
            proposed = adapter.propose(names)
        if proposed.selection:
            drafts = dict(zip(proposed.requests, proposed.selection.drafts.lists(), strict=True))
        else:
            drafts = dict.fromkeys(names, (PADDING,) * 3)
        names = [name for name in reversed(names) if name not in left_out]
        adapter.launched(proposed, names, drafts, 4 * len(names), 0)
        if proposed.proposal.awaited:
            proposed, self.late_steps = adapter.receive(self.device_is_busy), self.late_steps + 1
        if not proposed.selection:
            table = BranchTable.of(proposed, VOCAB)
            drafts |= {n: table.follow(n, self.texts[n], [], 3) for n in table.names}
        adapter.do_chores()
        self.read_verdict()
        self.verdict = {}
        for name in sorted(names):
            text, own = self.texts[name], list(drafts.get(name, ()))
            truth = list(range(len(text), len(text) + len(own) + 1))
            self.verdict[name] = new = truth[: first_difference(own, truth) + 1]
            text += new
            self.accepted += len(new) - 1
            self.queued_drafts += not proposed.selection and any(each != PADDING for each in own)


def test_queued_steps_with_no_drafter_lose_no_token_and_no_count():
    with adapter_for(f"tcp://127.0.0.1:{free_port()}") as adapter:
        engine = QueuingEngine(adapter, "abc")
        for _ in range(40):
            engine.step()
        adapter.remove("c", finished=False)
        del engine.texts["c"]
        for _ in range(40):
            engine.step()
        engine.read_verdict()
        adapter.do_chores()
        assert texts_in(adapter) == [list(range(PROMPT + 80))] * 2
        assert (adapter.speculator.rounds, adapter.stats.generated_tokens) == ({"plain": 80}, 200)


@pytest.mark.parametrize("has_mailbox", [False, True])
def test_the_host_knows_what_a_queued_step_verified_though_its_rows_change(has_mailbox):
    with (
        ScriptedDrafter(byte_tokenizer()) as drafter,
        adapter_for(drafter.link, "parallel", has_mailbox=has_mailbox) as made,
    ):
        drafter.scripts = {tuple(range(PROMPT)): list(range(PROMPT, SIZE.window))}
        wait_until(lambda: made.has_a_drafter, "it connects")
        # A reply that came before the next proposal would leave no step to launch early.
        engine, drafter.delay = QueuingEngine(made, "abc"), 0.02 * has_mailbox
        for number in range(40):
            engine.step(left_out="b" if number % 5 == 0 else "")
        engine.read_verdict()
        made.do_chores()
        assert texts_in(made) == list(engine.texts.values())
        assert engine.queued_drafts > 40
        assert bool(engine.late_steps) == has_mailbox
        assert made.stats.accepted_tokens == engine.accepted < made.stats.draft_tokens
        assert drafter.salts == {hashlib.sha256(name.encode()).digest() for name in "abc"}


def test_a_launched_step_waits_for_branches_while_the_device_works_and_not_much_longer():
    with (
        ScriptedDrafter(byte_tokenizer()) as drafter,
        adapter_for(drafter.link, "parallel", has_mailbox=True) as made,
    ):
        drafter.scripts = {tuple(range(PROMPT)): list(range(PROMPT, SIZE.window))}
        wait_until(lambda: made.has_a_drafter, "it connects")
        engine, drafter.delay = QueuingEngine(made, "a"), 0.05
        engine.STEP = Timing(0.05)
        wait_until(lambda: engine.step() or engine.late_steps > 2, "steps are launched early")
        # Each of these replies is past any deadline, but the device has not missed it yet.
        drafter.delay, engine.busy_until, late = 2 * MAX_WAIT_SECONDS, math.inf, engine.late_steps
        for _ in range(3):
            engine.step()
        assert engine.late_steps == late + 3
        drafter.delay, engine.busy_until, began = 3600, 0.0, time.monotonic()
        for _ in range(10):
            engine.step()
        assert time.monotonic() - began < 10 * MAX_WAIT_SECONDS
        assert engine.late_steps <= late + 3 + 2
        engine.read_verdict()
        assert texts_in(made) == list(engine.texts.values())


def test_the_ask_that_follows_a_sessions_opening_is_sent_before_its_reply_is_awaited():
    with (
        ScriptedDrafter(byte_tokenizer()) as drafter,
        adapter_for(drafter.link, "parallel", CostCurve({1: 60.0}), has_mailbox=True) as made,
    ):
        made.speculator.estimates.verification.add(60.0)  # so the opening is waited for
        wait_until(lambda: made.has_a_drafter, "it connects")
        with made.lock:  # or the background thread might send it
            made.add("a", [1] * PROMPT, PROMPT, LIMIT)
            made.launched(Proposed.nothing(), ["a"], {}, PROMPT, PROMPT)
            made.do_chores()
            # This is the session's opening, or else the answer to a ping that came before it.
            assert made._link.sockets[0].poll(10_000)
            made.launched(made.propose(["a"]), ["a"], {}, 4, 0)
            assert not made.speculator.drafters.connections[drafter.link].outgoing()
            proposed = made.receive(lambda: True)
        assert BranchTable.of(proposed, VOCAB).starts.max() == PROMPT - 1


def test_drafts_after_a_stop_are_not_counted():
    with (
        ScriptedDrafter(byte_tokenizer()) as drafter,
        adapter_for(drafter.link, "ordinary") as made,
    ):
        wait_until(lambda: made.has_a_drafter, "it connects")
        made.add("a", [1] * PROMPT, PROMPT, LIMIT)
        wait_until(lambda: made.propose(["a"]).proposal.drafts == 3, "it has drafts")
        [drafts] = (proposed := made.propose(["a"])).selection.drafts.lists()
        made.launched(proposed, ["a"], {"a": drafts}, 4, 0)
        with made.lock:
            made.commit(["a"], [new := [*drafts, 7]])
            del new[2:]
        made.do_chores()
        stats = made.stats
        assert (stats.generated_tokens, stats.draft_tokens, stats.accepted_tokens) == (2, 2, 2)


def test_a_request_that_finds_no_free_row_gets_no_drafts_and_is_counted():
    with adapter_for(f"tcp://127.0.0.1:{free_port()}") as adapter:
        engine = QueuingEngine(adapter, "abcde")
        engine.step()
        engine.read_verdict()
        adapter.do_chores()
        assert (list(adapter.requests), adapter.stats.generated_tokens) == (list("abcd"), 5)
