import numpy as np
import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from spectre.kernels.reference.draw import draw
from spectre.protocol.messages import Sampling
from spectre.protocol.noise import gumbel, noise_key
from tests.support.rig import Rig

FILTERS = [(1.0, 0, 1.0, 0.0), (0.6, 0, 0.95, 0.0), (1.3, 12, 0.8, 0.0), (0.9, 0, 1.0, 0.1)]


def warped(logits, temperature, top_k, top_p, min_p):
    """The scores that transformers would sample from."""
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or logits.shape[-1])]
    for warper in [*warpers, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]:
        logits = warper(None, logits)
    return logits


def fits(counts, chances):
    assert counts[chances == 0].sum() == 0
    expected = chances / chances.sum() * counts.sum()
    common = expected >= 5
    observed, expected = (np.append(x[common], x[~common].sum() + 1) for x in (counts, expected))
    return stats.chisquare(observed, expected).pvalue > 0.001


@pytest.mark.parametrize("filters", FILTERS)
def test_a_draw_is_the_gumbel_max_of_what_transformers_keeps(filters):
    torch.manual_seed(0)
    logits = 2 * torch.randn(300, 500)
    for index, (row, kept) in enumerate(zip(logits, warped(logits, *filters), strict=True)):
        expected = (kept.numpy() + gumbel(9, index, np.arange(500))).argmax()
        assert draw(row.numpy(), *filters, 9, index)[0][0] == expected


@pytest.mark.parametrize("filters", FILTERS[:3])
def test_answers_with_a_drafter_have_the_models_distribution(model, target, drafter, filters):
    """The third token is a verified draft or its correction."""
    rig, prompt, count = Rig(), [1, 2, 3], 1200
    rig.add("drafter", drafter, lend="memory", lend_max_sessions=128)
    engine = rig.add("target", target, drafter=("drafter",), policy="ordinary", max_num_seqs=64)
    rig.step(5)
    requests = [
        rig.submit(prompt, 4, sampling=Sampling(*filters, noise_key(seed))) for seed in range(count)
    ]
    rig.finish()
    answers = torch.tensor([rig.tokens(request) for request in requests])
    assert count / 2 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor(prompt).expand(count, -1), answers], 1)).logits
    for place in range(4):
        chances = warped(logits[:, len(prompt) - 1 + place], *filters).double().softmax(1)
        assert chances.gather(1, answers[:, place, None]).min() > 0
        # By rank under each answer's own distribution, which a bias towards drafts would skew.
        ordered, order = chances.sort(descending=True)
        counts = (order == answers[:, place, None]).sum(0).numpy()
        assert fits(counts, ordered.mean(0).numpy())
