"""The real vLLM and SGLang as targets, with real weights.

The smallest model is the target, because its heads divide among three ranks. A larger one drafts
for it, so that some drafts are wrong.
"""

from functools import cache

import pytest

from benchmarks.rigs.servers import Server, free_port, wait_until
from spectre.link.keys import make_keys
from tests.support.engines.servers import ANSWER, PROMPTS, answers, stock, stream, text_of
from tests.support.models import MEDIUM, SMALL

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

ENGINES = ("vllm", "sglang")
LAYOUTS = [pytest.param(e, ranks, id=f"{e}-tp{ranks}") for e in ENGINES for ranks in (1, 3)]
SMALL_CACHE = "--max-model-len", 256, "--kv-cache-memory-bytes", 1 << 28
PREEMPTIONS = {"vllm": "num_preemptions_total", "sglang": "num_retracted_requests_total"}
# SGLang admits too warily to run out of memory, so its own switch makes it retract.
RETRACT = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    keys, link = tmp_path_factory.mktemp("keys"), f"tcp://127.0.0.1:{free_port()}"
    make_keys(keys, ["target"])
    lend = "--lend", link, "--link-key", keys / "drafter.key"
    with Server(MEDIUM, *lend, *SMALL_CACHE) as server:
        # The second drafter is never there. A miss on a busy machine must not drop the first.
        server.borrow = [
            *("--drafter", link, "--drafter", f"tcp://127.0.0.1:{free_port()}"),
            *("--link-key", keys / "target.key", "--breaker-misses", 50),
        ]
        yield server


@cache
def plain_answers(engine, ranks):
    with stock(engine, SMALL, ranks=ranks) as server:
        texts = answers(server.ready())
        # The plugin is installed there, and was not asked for.
        assert "spectre:" not in server.http.get("/metrics").text
        return texts


@pytest.fixture(scope="module")
def our_length(lender):
    flags = *lender.borrow, "--policy", "ordinary", "--dtype", "float32", *SMALL_CACHE
    lender.ready()
    with Server(SMALL, *flags) as target:
        answers(target.connected())
        return accepted_length(target)


def accepted(server):
    return server.metric("spec_decode_num_accepted_tokens_total")


def accepted_length(server):
    wait_until(lambda: not server.metric("borrowed_sessions"), "the last round is counted")
    return 1 + accepted(server) / server.metric("spec_decode_num_drafts_total")


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid", "auto"])
@pytest.mark.parametrize(("engine", "ranks"), LAYOUTS)
def test_drafts_are_accepted_and_change_no_answer(engine, ranks, policy, lender, request):
    expected = plain_answers(engine, ranks)
    flags, env = (*lender.borrow, "--policy", policy), RETRACT if policy == "hybrid" else {}
    with stock(engine, SMALL, *flags, ranks=ranks, env=env) as target:
        lender.ready()
        count = len(PROMPTS) if policy == "ordinary" else 3
        assert answers(target.connected(), PROMPTS[:count]) == expected[:count]
        length = accepted_length(target)
        print(f"{engine}, {ranks} ranks, {policy}: acceptance length {length:.3f}")
        assert 0 < accepted(target) < target.metric("spec_decode_num_draft_tokens_total")
        assert target.metric("generation_tokens_total", engine) > 0
        if policy == "ordinary":
            print(f"Spectre's engine: {(ours := request.getfixturevalue('our_length')):.3f}")
            assert length == pytest.approx(ours, rel=0.05)
            assert target.metric("rounds_total", mode="parallel") == 0
        elif policy == "parallel":
            assert target.metric("rounds_total", mode="parallel") > 0
            assert target.metric("rounds_total", mode="ordinary") == 0
        elif policy == "hybrid":  # on this start, because each takes a minute or two
            survives_aborts(target, lender, expected)
            survives_preemption(target, engine, expected)
            survives_the_drafters_death(target, lender, expected)
        assert "spectre/" not in target.log.partition("Connected to drafter")[2]  # no traceback


@pytest.mark.parametrize("engine", ENGINES)
def test_lookups_need_no_drafter_and_change_no_answer(engine):
    quote = "The old grey heron stood by the river and waited for a fish. "
    prompts = [f"{quote * 2}The old", PROMPTS[0]]
    with stock(engine, SMALL) as server:
        expected = answers(server.ready(), prompts)
    with stock(engine, SMALL, "--lookup") as target:
        assert answers(target.ready(), prompts) == expected
        wait_until(
            lambda: target.metric("source_accepted_tokens_total", source="lookup") > ANSWER / 3,
            "the quotation's drafts are counted",
            10,
        )
        assert target.metric("rounds_total", mode="lookup") > 0
        takes_a_prediction(target, engine, prompts[1], expected[1])


def takes_a_prediction(target, engine, prompt, expected):
    def answer(content):
        field = {"prediction": {"type": "content", "content": content}}
        if engine == "sglang":
            field = {"custom_params": {"prediction": content}}
        body = {"model": target.model, "prompt": prompt, "max_tokens": ANSWER, "temperature": 0}
        reply = target.http.post("/v1/completions", json=body | field, timeout=240)
        return reply.json()["choices"][0]["text"]

    assert answer(expected) == expected
    wait_until(
        lambda: target.metric("source_accepted_tokens_total", source="prediction") > ANSWER / 3,
        "the prediction's drafts are counted",
        10,
    )
    assert answer(expected.replace("e", "a")) == answer(7) == expected


def survives_aborts(target, lender, expected):
    with stream(target, PROMPTS[0]) as kept:
        for prompt, chunks in zip(PROMPTS[1:], (0, 1, 3), strict=False):
            with stream(target, prompt, 80) as aborted:
                list(zip(range(chunks), aborted, strict=False))
        assert text_of(stream(target, PROMPTS[1], 1)) in expected[1]  # it ends at prefill
        assert text_of(kept) == expected[0]
    # Sooner than they would expire.
    wait_until(lambda: not target.metric("borrowed_sessions"), "the target forgets them", 20)
    wait_until(lambda: not lender.metric("draft_sessions"), "the drafter frees them", 5)


def survives_preemption(target, engine, expected):
    counter = PREEMPTIONS[engine]
    before = target.metric(counter, engine), accepted(target)
    assert answers(target, at_once=len(PROMPTS)) == expected
    wait_until(lambda: target.metric(counter, engine) > before[0], "a preemption is counted", 10)
    assert accepted(target) > before[1]


def survives_the_drafters_death(target, lender, expected):
    chunks = stream(target, PROMPTS[2])
    start = text_of(next(chunks) for _ in range(3))
    assert lender.metric("draft_sessions") == 1
    lender.kill()
    assert start + text_of(chunks) == expected[2]
    wait_until(lambda: not target.metric("drafter_up"), "the idle target notices")
    assert target.http.get("/health").is_success
    before = accepted(target)
    lender.start()
    lender.ready()
    assert text_of(stream(target.connected(), PROMPTS[3])) == expected[3]
    assert accepted(target) > before


@pytest.mark.parametrize(
    ("engine", "flags", "cause"),
    [
        ("vllm", "--worker-cls other.Worker", "leave out --worker-cls"),
        ("sglang", "--pp-size 2", "pipeline parallelism"),
        ("sglang", "--enable-lora --max-lora-rank 8 --lora-target-modules all", "with LoRA"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_with_the_reason(engine, flags, cause):
    borrow = "--drafter", f"tcp://127.0.0.1:{free_port()}"
    with stock(engine, SMALL, *borrow, engine_flags=flags.split()) as server:
        assert server.process.wait(300) != 0
        assert cause in server.log
