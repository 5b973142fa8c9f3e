import random

import numpy as np
import pytest

from benchmarks.rigs.common import first_difference
from spectre.speculation.arrays import MAX_DRAFTS, Origin, TokenRows
from spectre.speculation.proposers.lookups.history import TENANT_TOKENS
from spectre.speculation.proposers.lookups.search import INDEXED_AT_ONCE, Search
from spectre.speculation.proposers.lookups.texts import Texts
from spectre.speculation.requests import Hints
from spectre.speculation.selection import Candidates, better_of
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import GPU, PLUGIN, Request, Target, World, true_answer


def fresh(rng, count, first=0):
    return [first + rng.randrange(10_000) for _ in range(count)]


def holding(tokens, lookups=None, slot=0, **hints):
    lookups = lookups or Search(8, 0)
    lookups.add(slot, np.array(tokens, np.int32), len(tokens), Hints(**hints))
    while lookups.texts.index(INDEXED_AT_ONCE):
        pass
    return lookups


def drafts_of(lookups, slot=0):
    found = lookups.candidates(np.array([slot]), np.array([MAX_DRAFTS]))
    return found.tokens[0][found.chances[0] > 0].tolist() if found else []


def rounds_for(lookups, answer):
    """How many rounds the answer takes, if every draft is verified."""
    done = rounds = 0
    while done < len(answer):
        accepted = first_difference(drafts_of(lookups), answer[done:])
        lookups.append(np.array([0]), TokenRows.of([answer[done : done + accepted + 1]]))
        lookups.do_chores()
        done, rounds = done + accepted + 1, rounds + 1
    return rounds


@pytest.mark.parametrize("seed", range(10))
def test_a_long_match_beats_a_shorter_one_that_came_later(seed):
    rng = random.Random(seed)
    run, wanted, other = fresh(rng, 20), fresh(rng, 40), fresh(rng, 40)
    text = [*run, *wanted, *run[-3:], *other, *run]
    assert drafts_of(holding(text)) == wanted[:MAX_DRAFTS]


def test_a_text_with_no_repeat_gives_no_drafts():
    assert drafts_of(holding(list(range(5000)))) == []


@pytest.mark.parametrize("period", [[7], [7, 8, 9]])
def test_a_repeat_is_continued_past_the_end_of_the_text(period):
    assert drafts_of(holding(period * 100_000)) == (period * MAX_DRAFTS)[:MAX_DRAFTS]


def test_the_index_of_one_repeated_token_grows_in_proportion():
    texts, indexed = Texts(), 0
    text = np.array([texts.add([7])])
    for _ in range(100_000 // 32):
        texts.append(text, TokenRows.of([[7] * 32]))
        indexed += texts.index(INDEXED_AT_ONCE)
    assert texts.length[text] <= indexed < 3 * texts.length[text]
    assert texts.nbytes < 200 * texts.length[text]


def test_a_long_prompt_is_indexed_in_parts_after_a_short_one():
    rng, lookups = random.Random(0), Search(8, 0)
    short = fresh(rng, 100)
    for slot, tokens in enumerate([fresh(rng, 100_000), short + short[:8]]):
        lookups.add(slot, np.array(tokens, np.int32), len(tokens), Hints())
    assert lookups.texts.index(INDEXED_AT_ONCE) == INDEXED_AT_ONCE
    assert drafts_of(lookups, 1) == short[8:40]


NEWLINE = 10_000


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("removed", "added"), [(0, 0), (0, 1), (1, 0), (1, 1), (9, 0), (0, 9)])
def test_a_prediction_finds_its_place_again(seed, removed, added):
    rng = random.Random(seed)
    lines = [[*fresh(rng, 9), NEWLINE] for _ in range(40)]
    edited = lines[:20] + [[*fresh(rng, 9), NEWLINE] for _ in range(added)]
    edited += lines[20 + removed :]
    lookups = holding([1, 2, 3], prediction=[token for line in lines for token in line])
    rounds = rounds_for(lookups, [token for line in edited for token in line])
    # Beside the copying, a round for each new token, and a few to find the place.
    assert rounds <= 400 // MAX_DRAFTS + 10 * added + 4


def test_a_changed_token_costs_one_round():
    text = fresh(random.Random(0), 300)
    renamed = [NEWLINE if at % 10 == 9 else token for at, token in enumerate(text)]
    assert rounds_for(holding([1, 2, 3], prediction=text), renamed) == 30


def test_earlier_answers_serve_only_their_own_tenant():
    rng, lookups = random.Random(0), Search(8, 10_000)
    question, answer = fresh(rng, 30), fresh(rng, 40)
    lookups.remember(b"one", question + answer, len(question))
    lookups.remember(b"two", fresh(rng, 70), 30)
    for slot, tenant in enumerate([b"one", b"two", b"three"]):
        holding(question, lookups, slot, tenant=tenant)
    assert [drafts_of(lookups, slot) for slot in range(3)] == [answer[:MAX_DRAFTS], [], []]


@pytest.mark.parametrize("tenants", [1, 3, 1000])
def test_earlier_answers_stay_within_their_bound_and_keep_the_newest(tenants):
    rng, lookups = random.Random(0), Search(8, most := 16 * TENANT_TOKENS)
    for index in range(1000):
        lookups.remember(tenant := b"%d" % (index % tenants), text := fresh(rng, 100), 20)
        assert lookups.texts.length.sum() <= most
    assert lookups.texts.nbytes < 600 * most
    assert drafts_of(holding(text[:20], lookups, tenant=tenant)) == text[20:52]


@pytest.mark.parametrize("seed", range(3))
def test_no_request_is_ever_given_another_tenants_tokens(seed):
    rng, lookups, tenants, drafted = random.Random(seed), Search(8, 1500), {}, 0

    def words(tenant, count):
        """Tokens under 3 are common to all, so that there are matches to be had across tenants."""
        return [rng.choice([0, 1, 2, 100 * tenant + rng.randrange(3)]) for _ in range(count)]

    for _ in range(600):
        slot = rng.randrange(8)
        if (tenant := tenants.get(slot)) is None:
            tenant = tenants[slot] = rng.randrange(1, 9)
            hints = {"prediction": words(tenant, rng.randrange(40)), "tenant": bytes([tenant])}
            holding(words(tenant, rng.randrange(1, 300)), lookups, slot, **hints)
        elif rng.random() < 0.2:
            lookups.remove(slot)
            lookups.remember(bytes([tenants.pop(slot)]), words(tenant, rng.randrange(1, 900)), 1)
        else:
            lookups.append(np.array([slot]), TokenRows.of([words(tenant, rng.randrange(1, 34))]))
        lookups.do_chores()
        for slot, tenant in tenants.items():
            drafts = drafts_of(lookups, slot)
            assert {token // 100 for token in drafts} <= {0, tenant}
            drafted += len(drafts)
    assert drafted > 10_000


def run_of(origin, tokens, chances):
    return Candidates(np.array([origin]), np.array([tokens]), np.array([chances], float))


def test_a_lookup_continues_the_drafts_that_it_agrees_with():
    lent = run_of(Origin.DRAFTER, [1, 2, 0, 0], [0.9, 0.9, 0, 0])
    best = better_of(lent, run_of(Origin.LOOKUP, [1, 2, 3, 4], [0.3, 0.4, 0.5, 0.6]))
    assert (best.tokens.tolist(), best.chances.tolist()) == ([[1, 2, 3, 4]], [[0.9, 0.9, 0.5, 0.6]])
    best = better_of(lent, run_of(Origin.LOOKUP, [7, 2, 3, 4], [0.3, 0.4, 0.5, 0.6]))
    assert (best.origins.tolist(), best.chances.tolist()) == ([Origin.DRAFTER], [[0.9, 0.9, 0, 0]])


def quoting(first, count):
    """A request whose prompt has its answer in it."""
    return Request([first, *true_answer([first], count), first], count)


def served(kind, requests, drafters=("drafter",), **changes):
    world = World()
    drafter = world.add(Drafter, "drafter")
    target = world.add(
        Target, "target", drafters, batch=2, stepping=kind, **{"lookup": True} | changes
    )
    world.run(0.5)
    target.queue += requests
    while len(target.done) < len(requests):
        world.run(0.1)
    assert all(each.answer == true_answer(each.prompt, each.count) for each in requests)
    return target, drafter


@pytest.mark.parametrize(("kind", "deepest"), [(GPU, MAX_DRAFTS), (PLUGIN, 7)])
def test_sure_lookups_spare_the_drafter(kind, deepest):
    (mixed, spared), (_, busy) = (
        served(kind, [quoting(first, 600) for first in range(6)], lookup=lookup)
        for lookup in (True, False)
    )
    assert spared.lent_seconds < 0.1 * busy.lent_seconds
    assert mixed.speculator.rounds.total() < 1.1 * 3 * 600 / (deepest + 1)


def test_steps_queue_unless_lookups_pay():
    unquoted = [Request([first], 300) for first in range(4)]
    target, _ = served(PLUGIN, unquoted, ())
    assert target.queued_steps >= target.speculator.rounds.total() - 4
    target, _ = served(PLUGIN, [quoting(first, 300) for first in range(4)], ())
    assert target.accepted > 0.85 * target.committed  # 7 drafts and a token make a round


@pytest.mark.parametrize(
    "changes", [{"lookup": False}, {"policy": "off"}, {"policy": "ordinary"}], ids=str
)
def test_lookups_run_only_under_auto(changes):
    target, _ = served(GPU, [quoting(0, 100)], (), **changes)
    assert target.accepted == 0


def test_a_given_depth_bounds_lookups_too():
    target, _ = served(GPU, [quoting(0, 400)], (), num_speculative_tokens=3)
    assert 100 <= target.speculator.rounds.total() < 105


def test_a_busy_target_verifies_no_doubtful_lookup():
    def decoy(first):
        """Every two tokens of its answer are in its prompt, and go on otherwise there."""
        answer = true_answer([first], 100)
        return Request([t for at in range(99) for t in (*answer[at : at + 2], 0)] + [first], 100)

    for verify, verifies in ((lambda tokens: 0.02, True), (lambda tokens: 0.01 * tokens, False)):
        target, _ = served(GPU, [decoy(1), decoy(2)], (), verify=verify)
        assert (target.speculator.rounds["lookup"] > 0) == verifies
