"""Which branch is valid, which drafts are selected, and the seam for proposers."""

import numpy as np
import pytest

from spectre.speculation.arrays import NO_BRANCH, Branches, Offer, Origin, Proposal
from spectre.speculation.proposers.proposer import Proposer
from spectre.speculation.selection import select
from tests.support.simulation import Target, World, true_answer, true_next

ROW = np.array([0])


def selected(committed, most=9, limit=99, vocab=99):
    """After so much has followed [1, 2, 3, 4]. The branches guessed [6], and [5, 7]."""
    text = np.array([[1, 2, 3, 4, *committed, *[0] * 9]])
    tokens = np.array([[[4, 6, 1, 0, 0], [5, 7, 8, 9, 10], [0] * 5]])
    branches = Branches(np.array([[3, 4, NO_BRANCH]]), tokens, 0.9 * (tokens > 0))
    offer = Offer(ROW, ROW, branches, 4, np.ones((1, 4)))
    proposal = Proposal([offer], ROW + most, ROW + limit, np.zeros(10))
    return select(proposal, text, ROW, ROW + 4 + len(committed), vocab).drafts.lists()[0]


def test_the_branch_that_guessed_the_verdict_is_selected():
    assert (selected([6]), selected([5, 7]), selected([2])) == ([1], [8, 9, 10], [])


def test_a_branch_holds_for_as_long_as_the_committed_tokens_agree_with_it():
    assert (selected([5]), selected([5, 7, 8])) == ([7, 8, 9, 10], [9, 10])
    for committed in ([5, 7, 9], [6, 7], [5, 7, 8, 9, 10]):
        assert selected(committed) == []


def test_drafts_stop_at_the_end_of_the_answer_the_pages_and_the_vocabulary():
    assert (
        selected([5, 7], limit=9)
        == selected([5, 7], most=2)
        == selected([5, 7], vocab=10)
        == [8, 9]
    )


class Oracle(Proposer):
    """Follows each verdict on the device, as a head would."""

    def propose(self, upcoming, covered, now):
        rows, requests = upcoming.rows, self._requests

        def draft(most):
            chains = []
            for row in rows.tolist():
                text = requests.tokens[row, : requests.length[row]].tolist() or [0]
                for _ in range(4):
                    text.append(true_next(text, len(text) - requests.prompt[row]))
                chains.append([text[-4:]])
            return Branches(None, np.array(chains), np.ones((len(rows), 1, 4)))

        origins = np.full(len(rows), Origin.DRAFTER)
        return Offer(np.arange(len(rows)), origins, draft, 4, np.ones((len(rows), 4)))

    def tick(self, now):
        pass


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid", "auto"])
def test_a_proposer_needs_only_to_propose(policy):
    world = World()
    target = world.add(Target, "target", [], policy=policy, on_device=Oracle)
    world.load(target, 4, count=200)
    world.run(2)
    assert [each.answer for each in target.done] == [
        true_answer(r.prompt, 200) for r in target.done
    ]
    assert (len(target.done), target.longest_wait) == (4, 0)
    assert target.accepted == 0.8 * target.committed
