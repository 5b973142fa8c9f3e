"""The host's side of a round. The engine, both plugins and the simulations make the same calls:

    propose -> launched -> started -> commit

A round may be proposed for and launched before the last one's `commit`. `add` and `remove` are
called as requests come and go, and `tick` whenever the device is busy or there is nothing to do.
No call blocks: `propose` returns a time to wait until instead.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from spectre.protocol import messages as wire
from spectre.settings import PolicyName, Settings
from spectre.speculation import journal
from spectre.speculation.arrays import Ints, Offer, Proposal, Selection, TokenRows, from_a_model
from spectre.speculation.policy import POLICIES
from spectre.speculation.policy.budget import budget
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import Estimates, Stepping
from spectre.speculation.policy.plan import TREE_ROWS, TREE_TOKENS, Policy
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.lookups.proposer import Lookups
from spectre.speculation.proposers.proposer import Proposer, Round
from spectre.speculation.proposers.remote.jobs import longest_wait
from spectre.speculation.proposers.remote.proposer import Drafters
from spectre.speculation.requests import Hints, Requests, Size
from spectre.speculation.speedup import Speedup

# With nothing new, `tick` does its chores this often, in seconds.
CHORES_INTERVAL = 0.01


class Timing(NamedTuple):
    """The seconds that a round took."""

    verifying: float
    proposing: float = 0.0  # on the device
    launching: float = 0.0  # on the host, which an idle device would have had to wait for


class Speculator:
    def __init__(
        self,
        settings: Settings,
        hello: wire.Hello,
        size: Size,
        cost: CostCurve | None = None,
        stepping: Stepping | None = None,
        on_device: Callable[[Requests, Planning], Proposer] | None = None,
        policies: Mapping[PolicyName, Policy] = POLICIES,
    ) -> None:
        """`on_device` makes a proposer that runs beside the target."""
        self._policies = policies
        self.requests = requests = Requests(size)
        self.estimates = Estimates(cost or CostCurve(), stepping or Stepping())
        self.planning = planning = Planning(self.estimates, policies[settings.policy], settings)
        self.drafters = Drafters(requests, planning, settings, hello)
        # The cheapest come first, so that the others can leave out the rows that those cover.
        self._proposers: list[Proposer] = [self.drafters]
        if settings.lookup:
            self._proposers.insert(0, Lookups(requests, planning, settings.lookup_history_tokens))
        if on_device:
            self._proposers.append(on_device(requests, planning))
        self._upcoming = Round(1)
        self._under_way: deque[Round] = deque()
        self._ended: list[tuple[Round, Ints, Ints, Timing]] = []  # not yet learned from
        self._chores_at = 0.0
        # For the metrics.
        self.rounds: Counter[str] = Counter()
        self.rollbacks = 0
        self.speedup = Speedup()
        self._last_verdict_at = -math.inf

    def drafters_up(self) -> dict[str, bool]:
        """For the metrics: whether each can be used."""
        up = {name: each.usable for name, each in self.drafters.connections.items()}
        if (last := self._proposers[-1]) is not self.drafters:
            up[journal.PRIVATE] = bool(last.sources())
        return up

    def set_policy(self, name: PolicyName, depth: int | None) -> None:
        """Sessions start afresh, and what has been learned is kept."""
        self.drafters.sessions.close(self.drafters.sessions.rows())
        settings = Settings("", policy=name, num_speculative_tokens=depth)
        self.planning.set_policy(self._policies[name], settings)
        self._chores_at = 0.0

    def add(self, row: int, tokens: Sequence[int], prompt: int, limit: int, hints: Hints) -> None:
        """A request starts or resumes in a free row. It ends when it has `limit` tokens."""
        self.estimates.prompt_tokens.add(len(tokens))
        self.requests.add(row, tokens, prompt, limit, hints)
        for proposer in self._proposers:
            proposer.add(row)
        self._chores_at = 0.0

    def remove(self, row: int, answer_tokens: int | None = None) -> None:
        """One that is given up or preempted has no `answer_tokens`."""
        if answer_tokens is not None:
            self.estimates.answer_tokens.add(answer_tokens)
        for proposer in self._proposers:
            proposer.remove(row, finished=answer_tokens is not None)
        self.requests.remove(row)
        if not self.requests.hints:  # the idle time that follows is no round's
            self._upcoming.proposed_at = math.inf

    @property
    def launch_by(self) -> float:
        """The last moment at which a launch would keep the device busy, if a round is under way."""
        if not self._under_way:
            return 0.0
        # Drafters are waited for until then, so an estimate that a stall has inflated is cut.
        last, estimates = self._under_way[-1], self.estimates
        excess = max(last.expected_seconds - longest_wait(estimates.verification.mean), 0)
        return last.due - excess - estimates.launch.mean

    def propose(
        self, rows: Ints, room: Ints, now: float, prefill: int = 0, *, trees: bool = False
    ) -> Proposal | float:
        """The candidates for these rows, which have memory for `room` drafts each.

        The step will also have `prefill` tokens of prompts, and these requests may allow `trees`.
        A time in place of a proposal means: call again then, or as soon as a message or a verdict
        has come.
        """
        if not len(rows):
            return Proposal.nothing(0)
        upcoming, under_way = self._upcoming, self._under_way
        upcoming.rows, upcoming.launch_by = rows, None
        upcoming.proposed_at = min(upcoming.proposed_at, now)
        if under_way and self.requests.round[rows].max() >= under_way[0].number:
            upcoming.launch_by = self.launch_by
        plan, depth = self.planning.plan, self.estimates.stepping.tree_depth
        upcoming.trees = bool(trees and plan.trees and depth and len(rows) <= TREE_ROWS)
        upcoming.trees &= not prefill
        offers: list[Offer] = []
        covered = np.zeros(len(rows))
        for proposer in self._proposers:
            offer = proposer.propose(upcoming, covered, now)
            upcoming.speculates |= offer is not None
            if isinstance(offer, float):
                return offer
            if offer:
                offers.append(offer)
                sure = offer.expected.sum(axis=1) * offer.valid_share
                covered[offer.places] = np.maximum(covered[offer.places], sure)
        if not offers:
            return Proposal.nothing(len(rows))
        most, prices = budget(offers, room, prefill, plan, self.estimates)
        proposal = Proposal(offers, most, self.requests.limit[rows], prices)
        # It takes runners-up, which only a model in the round has, or else two proposers.
        if upcoming.trees and (len(offers) > 1 or callable(offers[0].branches)):
            return proposal._replace(prices=prices[: 1 + TREE_TOKENS - len(rows)], tree_depth=depth)
        return proposal

    def launched(self, rows: Ints, tokens: int, prefill: int) -> journal.Round:
        """A step of `tokens` tokens is queued, which gives each of these rows a verdict."""
        current, self._upcoming = self._upcoming, Round(self._upcoming.number + 1)
        current.rows, current.serials = rows, self.requests.serial[rows]
        current.record.tokens, current.record.prefill = tokens, prefill
        current.expected_seconds = self.estimates.cost(tokens)
        self.requests.round[rows] = current.number
        self._under_way.append(current)
        return current.record

    def started(self, selection: Selection, now: float) -> None:
        """The drafts of the oldest round that had not started, for the rows it was launched with.

        Its rows must have had their earlier verdicts.
        """
        current = next(each for each in self._under_way if each.due == np.inf)
        there = self.requests.still_there(current.rows, current.serials)
        if not there.all():
            current.rows, current.serials = current.rows[there], current.serials[there]
            selection = selection.take(there)
        current.selection, current.lengths = selection, self.requests.length[current.rows]
        current.due = now + current.expected_seconds
        for proposer in self._proposers:
            proposer.started(current, now)
        self._chores_at = 0.0

    def commit(self, rows: Ints, committed: TokenRows, timing: Timing, now: float) -> None:
        """The verdict of the oldest round under way, for the requests that are still there."""
        self.requests.append(rows, committed)
        current = self._under_way.popleft()
        current.ended, current.proposing_seconds = now, timing.proposing
        self._ended.append((current, rows, committed.counts, timing))
        self._chores_at = 0.0

    def tick(self, now: float) -> None:
        """Learns and plans, and lets the proposers do the same."""
        if now < self._chores_at:
            return
        self._chores_at = now + CHORES_INTERVAL
        sources = [source for proposer in self._proposers for source in proposer.sources()]
        ended, self._ended = self._ended, []
        for current, rows, counts, timing in ended:
            self._learn(current, rows, counts, timing)
            self._count_speedup(current, counts, timing)
            self.planning.round_passed(timing.verifying, sources)
        lengths = self.requests.length[self.requests.in_use()]
        for source in sources if len(lengths) else ():
            source.estimates.calibration.follow(lengths)
        self.planning.review(len(lengths), sources)
        for proposer in self._proposers:
            proposer.tick(now)
        for current, *_ in ended:
            self.rounds[current.record.mode] += 1
            self.rollbacks += current.record.rolled_back

    def _count_speedup(self, ended: Round, counts: Ints, timing: Timing) -> None:
        """A round's time begins when it is first proposed for, or else at the last verdict."""
        began = min(ended.proposed_at, ended.ended - timing.verifying - timing.proposing)
        busy = ended.ended - max(began, self._last_verdict_at)
        accepted = int(counts.sum()) - int(np.count_nonzero(counts))
        self.speedup.add(ended, accepted, busy, timing.verifying, self.estimates.cost)
        self._last_verdict_at = ended.ended

    def _learn(self, current: Round, rows: Ints, counts: Ints, timing: Timing) -> None:
        estimates, record, (drafts, origins, _) = self.estimates, current.record, current.selection
        estimates.cost.add(record.tokens, timing.verifying, prefill=record.prefill > 0)
        if not record.prefill:
            estimates.verification.add_time(timing.verifying)
            estimates.launch.add_time(max(timing.launching - current.host_proposing_seconds, 0))
        record.drafts = int(current.selection.verified.sum())
        if not record.drafts:
            return
        by_a_model = np.zeros(self.requests.size.rows, np.bool_)
        by_a_model[current.rows] = from_a_model(origins) & (drafts.counts > 0)
        if len(lengths := counts[by_a_model[rows]]):
            estimates.acceptance_length.add(float(lengths.mean()))
        if record.mode == "plain":
            record.mode = "ordinary" if by_a_model.any() else "lookup"
