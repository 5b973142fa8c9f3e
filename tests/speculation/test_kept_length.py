"""How much of a long context `auto` shows a drafter."""

import numpy as np
import pytest

from spectre.planner import fleet
from spectre.planner.fleet import Load, simulate
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import PROBE_JOBS, Estimates, SourceEstimates, Stepping
from spectre.speculation.policy.job_time import JobTime
from spectre.speculation.policy.kept_length import REGROW_SECONDS, KeptLength
from spectre.speculation.policy.plan import Source
from tests.support.profiles import profile

KV_SECONDS = 3e-8  # for a draft step to read one token of context


@pytest.mark.parametrize(("verify", "batch", "worse"), [(0.005, 16, "1"), (0.04, 2, "2048")])
def test_a_quick_targets_drafter_sees_little_and_a_slow_ones_all(verify, batch, worse, monkeypatch):
    monkeypatch.setattr(fleet, "MIN_TOKENS", 500)
    pair = profile(verify)
    pair.drafter.per_context = KV_SECONDS
    load = Load(batch, prompt=12_000, answer=2000)
    auto, other = (simulate(pair, load, 1, keep=keep).target.decode for keep in ("auto", worse))
    assert auto > 1.15 * other


def test_the_price_of_a_context_is_learned():
    time = JobTime()
    for sessions, context in [(16, 6000), (4, 0), (16, 1500), (1, 6000)] * 50:
        time.add(4 * (0.001 + sessions * context * 3 * KV_SECONDS), 4, sessions, context=context)
    expected = 4 * (0.001 + 8 * 30_000 * 3 * KV_SECONDS)
    assert time.with_context(30_000)(4, 8) == pytest.approx(expected, rel=0.1)


def chooser():
    """A function from requests to the kept length, for a slow target with a good drafter."""
    own, ones = SourceEstimates(), np.ones(64, np.int64)
    for _ in range(PROBE_JOBS):
        own.did_job(0.004, 4, 1)
        own.calibration.count(ones, np.full((64, 4), TOP_SCORE * 4 // 5), 4 * ones, 3 * ones)
    kept = KeptLength(Estimates(CostCurve({1: 0.04, 256: 0.04}), Stepping()))

    def choose(lengths, now=0.0, **source):
        kept.review([Source(own, **{"idle": True} | source)], np.array(lengths), 16, now)
        return kept.tokens

    return choose


@pytest.mark.parametrize(
    ("source", "tokens"),
    [({}, 32768), ({"idle": False}, 8192), ({"room": 9000}, 4096), ({"window": 16000}, 16384)],
)
def test_the_drafters_users_memory_and_context_length_bound_it(source, tokens):
    assert chooser()([60_000, 60_000], **source) == tokens


def test_a_length_that_has_shrunk_is_slow_to_grow():
    choose = chooser()
    assert choose([30_000] * 4, room=9000) == choose([30_000], REGROW_SECONDS - 1) == 2048
    assert choose([30_000], REGROW_SECONDS) == 32768
