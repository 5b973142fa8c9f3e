"""The one owner of a round. The engine, both plugins and the simulations make the same calls:

    propose -> launched -> tick -> commit -> propose -> ...

or, where a verification is launched before the last verdict:

    propose_branches -> commit of the last step -> chosen -> launched -> tick -> ...

with `add` and `remove` as requests come and go, `receive` when bytes arrive, and `outgoing` after
any of them. No call blocks: `propose` returns a time to wait until instead. While it is `resting`,
one `catch_up` can stand for several whole rounds.

The device is idle from `commit` until `launched`, so those calls do a fixed number of array
operations and no more. Learning, planning and opening sessions wait for `tick`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from spectre.protocol import messages as wire
from spectre.settings import PolicyName, Settings
from spectre.speculation import journal
from spectre.speculation.arrays import PADDING, BranchOffer, Ints, PassedOver, StepTime, TokenRows
from spectre.speculation.policy import POLICIES
from spectre.speculation.policy.agreement import NO_DRAFT
from spectre.speculation.policy.budget import drafts_to_verify
from spectre.speculation.policy.contention import Sharing
from spectre.speculation.policy.cost import CostCurve
from spectre.speculation.policy.estimates import ONE_STEP_AT_A_TIME, Estimates, Stepping
from spectre.speculation.policy.mixing import Candidates, Origin, better_of
from spectre.speculation.policy.plan import Policy
from spectre.speculation.sources.breaker import Breaker
from spectre.speculation.sources.lookups import LOOKUP_DEPTH, NO_HINTS, Hints, Lookups
from spectre.speculation.sources.remote import RemoteDrafter
from spectre.speculation.sources.source import Source
from spectre.speculation.target import learning
from spectre.speculation.target.copying import Copying, select_mixed
from spectre.speculation.target.gaps import Gaps
from spectre.speculation.target.jobs import Job, Jobs
from spectre.speculation.target.news import NewsReader, NextRound
from spectre.speculation.target.planning import Planning
from spectre.speculation.target.sessions import Sessions
from spectre.speculation.target.slots import Offer, SlotTable
from spectre.speculation.target.states import State

# With nothing new, `tick` does its chores this often, in seconds.
CHORES_INTERVAL = 0.01


class Speculator:
    def __init__(
        self,
        settings: Settings,
        hello: wire.Hello,
        vocab_size: int,
        cost: CostCurve | None = None,
        sharing: Sharing = Sharing.UNKNOWN,
        policies: Mapping[PolicyName, Policy] = POLICIES,
        stepping: Stepping = ONE_STEP_AT_A_TIME,
    ) -> None:
        self._settings, self._hello, self._policies = settings, hello, policies
        self.table = SlotTable(vocab_size)
        self.estimates = Estimates(cost or CostCurve(), sharing, stepping)
        self.sessions = Sessions(self.table, settings.context_keep)
        self.planning = Planning(
            self.estimates, self.sessions, policies[settings.policy], settings.depth
        )
        self._jobs = Jobs(self.table, self.sessions, self.estimates.verification)
        self.lookups = Lookups(settings.lookup_history_tokens) if settings.lookup else None
        self._copying = Copying(self.lookups, self.table, self.estimates) if self.lookups else None
        self._lookup_depth = settings.num_speculative_tokens
        self._numbers: dict[str, int] = {}  # of the sources, by name
        self._chances = np.zeros((1, NO_DRAFT + 1))  # [source, score]
        self._branch_chances = np.zeros((1, wire.MAX_BRANCHES))  # [source, branch]
        self._next = NextRound(1)
        self._verdict_due = -math.inf  # when the last step that was launched should end
        self._gaps = Gaps()
        self._launches: deque[learning.Launch] = deque()
        self._lessons: deque[Callable[[], None]] = deque()
        self._chores_at = -math.inf
        self._news = NewsReader(
            self.table,
            self.sessions,
            self._jobs,
            self.planning,
            self.estimates.verification,
            self._lessons.append,
        )
        # For the metrics.
        self.rounds: Counter[str] = Counter()
        self.rollbacks = 0

    # Sources

    def add_drafter(self, name: str) -> RemoteDrafter:
        breaker = Breaker(self._settings.breaker_misses, self._settings.breaker_rounds)
        self.add_source(drafter := RemoteDrafter(name, self._hello, breaker))
        return drafter

    def add_source(self, source: Source) -> None:
        self._numbers[source.name] = number = self.sessions.add_source(source)
        if number == len(self._chances):
            self._chances = np.vstack([self._chances, self._chances[0]])
            self._branch_chances = np.vstack([self._branch_chances, self._branch_chances[0]])

    def remove_source(self, name: str) -> None:
        self.sessions.remove_source(self._numbers.pop(name))

    @property
    def sources(self) -> dict[str, Source]:
        return {name: self.sessions.sources[number] for name, number in self._numbers.items()}

    @property
    def drafting(self) -> bool:
        """Whether the next round may have drafts. If not, it need not wait for the last verdict."""
        return self._lookups_pay or self._borrowing

    @property
    def _lookups_pay(self) -> bool:
        return self._copying is not None and self._copying.pays

    @property
    def _borrowing(self) -> bool:
        held = self.sessions.held
        return any(held[n] and source.trusted for n, source in self.sessions.sources.items())

    def set_policy(self, name: PolicyName, depth: int | None) -> None:
        """Sessions start afresh, and what has been learned is kept."""
        self.sessions.close(self.sessions.slots())
        self._lookup_depth = depth
        depth = Settings("", policy=name, num_speculative_tokens=depth).depth
        self.planning.set_policy(self._policies[name], depth)
        self._chores_at = -math.inf

    # Requests

    def add(
        self,
        tokens: Sequence[int],
        prompt: int,
        limit: int,
        sampling: wire.Sampling,
        hints: Hints = NO_HINTS,
    ) -> int:
        """A request starts or resumes, and gets a slot. It ends when it has `limit` tokens."""
        self.estimates.prompt_tokens.add(len(tokens))
        self._chores_at = -math.inf
        slot = self.table.add(tokens, prompt, limit, sampling)
        if self.lookups:
            self.lookups.add(slot, self.table.tokens[slot, : len(tokens)], prompt, hints)
        return slot

    def remove(self, slot: int, *, finished: bool) -> None:
        """One that is aborted or preempted has not `finished`, and says nothing about answers."""
        table = self.table
        if finished:
            self.estimates.answer_tokens.add(int(table.length[slot] - table.prompt[slot]) + 1)
        if table.session[slot]:
            self.sessions.close(np.array([slot]))
        if self.lookups:
            self.lookups.remove(slot)
        table.remove(slot)

    # Messages

    def receive(self, name: str, frame: bytes, now: float) -> None:
        number = self._numbers[name]
        self.sessions.sources[number].receive(frame, now)
        self._news.read(number, self._next, now)

    def outgoing(self, name: str) -> list[wire.ToDrafter]:
        return self.sessions.sources[self._numbers[name]].outgoing()

    # The round

    def commit(self, slots: Ints, committed: TokenRows, step: StepTime, now: float) -> None:
        """The verdict of the oldest step under way, for the requests that are still there."""
        self._append(slots, committed)
        if not step.prefill:
            self.estimates.verification.add_time(step.seconds)
        launch = self._launches.popleft()
        self._jobs.verdict_came(launch.asked_ahead, now)
        pause = self._gaps.before(step.seconds, now, may_queue=launch.may_queue)
        self._gaps.restart(now, has_requests=bool(self.table.sampling))
        beside_prefill = self._jobs.syncing_since(now - step.seconds)
        ending = learning.Ending(launch, slots, committed, step, pause, beside_prefill)
        self._lessons.append(partial(self._learn_round, ending))
        self._chores_at = -math.inf

    def _append(self, slots: Ints, committed: TokenRows) -> None:
        if len(slots):
            self.table.append(slots, committed)
            if self.lookups:
                self.lookups.append(slots, committed)

    @property
    def resting(self) -> bool:
        """Whether an engine may keep a few plain rounds to itself, and then call `catch_up`."""
        sources = self.sessions.sources.values()
        may_open = self.planning.plan.most_sessions and any(each.usable for each in sources)
        return not (self.sessions.count or may_open or self._lookups_pay)

    def catch_up(self, slots: Ints, committed: TokenRows, passed: PassedOver) -> None:
        """The tokens of plain rounds for which neither `launched` nor `commit` was called."""
        self._append(slots, committed)
        self._next.number += passed.rounds
        self.rounds["plain"] += passed.rounds
        self._gaps.restart(passed.ended, has_requests=bool(self.table.sampling))
        self.planning.round_passed(passed.seconds, had_job=False)
        for source in list(self.sessions.sources.values()) * passed.rounds:
            source.round_passed(passed.ended, overdue=False)

    def propose(self, slots: Ints, now: float, prefill: int = 0) -> TokenRows | float:
        """The drafts that these requests should verify, in a step with so many prompt tokens too.

        Or a time: call again then, or when a message has come.
        """
        self._stop_waiting(now)
        table, plan, copying = self.table, self.planning.plan, self._copying
        if not len(slots):
            return TokenRows.empty(0)
        found = None
        if copying and plan.looks_up and (copying.adds_to_drafter or not self._borrowing):
            found = copying.candidates(slots, self._lookup_depth)
        if not self.sessions.count:
            return (
                self._select_mixed(slots, found, prefill) if found else TokenRows.empty(len(slots))
            )
        awaited = self._jobs.awaited(slots, now, ahead=plan.waits_for_ahead)
        offer = table.offer(slots)
        lacking = (offer.scores[:, 0] == NO_DRAFT) & ~awaited
        if copying and found:
            unsure = ~copying.sure(found)
            lacking, awaited = lacking & unsure, awaited & unsure
        if self._repair(slots[lacking], now):
            return self.propose(slots, now, prefill)
        if np.count_nonzero(awaited):
            self._next.waiting_since = now
            return float(table.deadline[slots[awaited]].min())
        self._next.offer = offer
        if found:
            chances = self._chances[offer.sources[:, None], offer.scores]
            lent = Candidates(np.full(len(slots), Origin.DRAFTER), offer.tokens, chances)
            return self._select_mixed(slots, better_of(lent.widened(LOOKUP_DEPTH), found), prefill)
        table.origin[slots] = Origin.DRAFTER
        return self._select(offer, prefill)

    def _stop_waiting(self, now: float) -> None:
        if self._next.waiting_since is not None:
            self._gaps.waited(now - self._next.waiting_since)
        self._next.waiting_since = self._next.offer = self._next.origins = None

    def propose_branches(
        self, slots: Ints, now: float, prefill: int = 0
    ) -> BranchOffer | float | None:
        """As `propose`, for a step that would queue behind these requests' last one.

        None means that it should not: take the verdict, and then call `propose`.
        """
        self._stop_waiting(now)
        table, plan, stepping = self.table, self.planning.plan, self.estimates.stepping
        if len(slots) and self._lookups_pay and stepping.may_wait:
            return None  # a lookup follows the verdict
        if not (len(slots) and self._borrowing):
            return BranchOffer.empty(len(slots))
        if not (plan.queues and stepping.queues):
            return None
        owing = table.state[slots] == State.DRAFTING_AHEAD
        if np.count_nonzero(owing):
            # Once the verdict is there, the usual deadlines apply. An engine that may not wait
            # needs the time before that to launch the step.
            until = self._verdict_due - (0 if stepping.may_wait else self.estimates.lead.mean)
            if now < until:
                self._next.waiting_since = now
                return until
            if stepping.may_wait:
                return None
            self._jobs.awaited(slots, now, ahead=False)  # finds those that are overdue
        keys, tokens, scores = table.open_branches(slots, max(plan.deepest_ahead, 1))
        sources = table.source[slots]
        chances = self._chances[sources[:, None, None], scores].cumprod(axis=2)
        expected = (chances * self._branch_chances[sources, : keys.shape[1], None]).sum(axis=1)
        counts = drafts_to_verify(expected, plan, self.estimates.cost, prefill)
        tokens = np.where(chances > 0, tokens, PADDING)[:, :, : counts.max()]
        self._next.offered_at = now
        return BranchOffer(counts, keys, tokens)

    def chosen(self, slots: Ints, counts: Ints) -> TokenRows:
        """The drafts that a queued step verifies, now that the verdict before it is committed."""
        self._next.queued = True
        if not np.count_nonzero(counts):
            return TokenRows.empty(len(slots))
        self._next.offer = offer = self.table.offer(slots)
        self.table.origin[slots] = Origin.DRAFTER
        drafted = (offer.scores != NO_DRAFT).cumprod(axis=1).sum(axis=1)
        return TokenRows(np.minimum(counts, drafted), offer.tokens)

    def _select(self, offer: Offer, prefill: int) -> TokenRows:
        chances = self._chances[offer.sources[:, None], offer.scores].cumprod(axis=1)
        counts = drafts_to_verify(chances, self.planning.plan, self.estimates.cost, prefill)
        return TokenRows(counts, offer.tokens)

    def _select_mixed(self, slots: Ints, best: Candidates, prefill: int) -> TokenRows:
        self.table.origin[slots] = self._next.origins = best.origins
        repaired = self._next.record.repaired > 0
        return select_mixed(best, self.planning.plan, self.estimates, prefill, repaired=repaired)

    def rehearse(self) -> None:
        """Runs the array operations of `commit` and `propose`, and changes nothing."""
        if self._launches and (offer := self._launches[-1].offer):
            # A verdict of no tokens writes only past the end of each request.
            self.table.append(offer.slots, TokenRows(0 * offer.slots, offer.tokens))
            self.table.offer(offer.slots)
            self._select(offer, 0)

    def _repair(self, lacking: Ints, now: float) -> bool:
        """Asks for drafts for those that lack them, if the plan says that they are worth a wait."""
        table, plan, record = self.table, self.planning.plan, self._next.record
        if not (len(lacking) and plan.repair_depth(len(lacking) + record.repaired)):
            return False
        unrepaired = table.repaired_in[lacking] != self._next.number
        slots = lacking[unrepaired & self._jobs.can_draft(lacking) & (table.room(lacking) > 0)]
        if not (len(slots) and (depth := plan.repair_depth(len(slots) + record.repaired))):
            return False
        # A lone request needs no set depth, because its source can stop when it grows unsure.
        source = self.sessions.sources[table.source[slots[0]]]
        least = plan.least_confidence if len(slots) == 1 and source.stops_early else 0.0
        if least:
            depth = min(self.planning.depth, int(table.room(slots)[0]))
        record.repaired += len(slots)
        record.rolled_back += int(np.count_nonzero(table.outcomes[slots]))
        table.repaired_in[slots] = self._next.number
        self._jobs.repair(slots, depth, least, now)
        self._read_quick_replies(now)
        return True

    def _read_quick_replies(self, now: float) -> None:
        """A source in this process may have answered as it was asked."""
        for number in self.sessions.sources:
            self._news.read(number, self._next, now)

    def launched(self, slots: Ints, drafts: TokenRows, tokens: int, now: float) -> journal.Round:
        """A step of `tokens` tokens has begun, and samples for these. Returns its record."""
        table, plan, estimates = self.table, self.planning.plan, self.estimates
        record, offer, origins = self._next.record, self._next.offer, self._next.origins
        drafting, turnaround = self.drafting, now - (self._next.offered_at or now)
        queued, self._next = self._next.queued, NextRound(self._next.number + 1)
        record.drafts = int(drafts.counts.sum())
        if len(slots):
            if origins is not None and np.count_nonzero(drafts.counts * table.origin[slots]):
                record.mode = "lookup"
            self._describe(record, offer)
            self._jobs.round_launched()
            overdue = set(table.source[table.state == State.OVERDUE].tolist())
            for number, source in self.sessions.sources.items():
                source.round_passed(now, overdue=number in overdue)
        asked = self._ask_ahead(slots, drafts, tokens, now) if plan.ahead_depth else []
        beside = plan.drafting_seconds if State.DRAFTING_AHEAD in table.state else 0.0
        if drafting:
            seconds = estimates.cost(tokens) + estimates.contention.share * beside
            seconds += 0 if queued else estimates.lead.mean
            self._verdict_due = now + seconds
            for number, source in self.sessions.sources.items():
                if self.sessions.held[number]:
                    source.expect_verdict(seconds)
        may_queue = queued or not (drafting or record.drafts)
        in_burst = self.sessions.in_burst
        self._launches.append(
            learning.Launch(record, offer, asked, beside, may_queue, origins, in_burst, turnaround)
        )
        self._chores_at = -math.inf
        return record

    def _ask_ahead(self, slots: Ints, drafts: TokenRows, tokens: int, now: float) -> list[Job]:
        table, plan = self.table, self.planning.plan
        wanted = self._jobs.can_draft(slots) & (table.room(slots) > drafts.counts + 1)
        if self._copying:
            # A long copy will probably go on, and may have more drafts than an ask can carry.
            long = drafts.counts > min(self._copying.drafters_yield, self.planning.depth)
            wanted &= ~long | (table.origin[slots] == Origin.DRAFTER)
        if not plan.waits_for_ahead:
            # A source gets one such job at a time, so that its sessions stay in step.
            busy = table.source[table.state == State.DRAFTING_AHEAD]
            wanted &= ~np.isin(table.source[slots], busy)
        if not np.count_nonzero(wanted):
            return []
        if plan.measures_contention and self.estimates.contention.takes_this_step_alone():
            return []
        depth, outcomes = plan.job_beside(self.estimates.cost(tokens))
        return self._jobs.ahead(slots[wanted], drafts.take(wanted), depth, outcomes, now)

    def _describe(self, record: journal.Round, offer: Offer | None) -> None:
        plan, had_drafts_ahead = self.planning.plan, record.rolled_back
        if offer is not None:
            ahead = self.table.outcomes[offer.slots] > 0
            had_drafts_ahead += int(np.count_nonzero(ahead))
            record.rolled_back += int(np.count_nonzero(offer.scores[ahead, 0] == NO_DRAFT))
        if had_drafts_ahead:
            record.mode = "parallel"
            record.ahead_depth, record.outcomes = plan.ahead_depth, plan.outcomes
        if record.repaired:
            record.mode = "ordinary"
        self.rollbacks += record.rolled_back
        self.rounds[record.mode] += 1

    # What can wait until the device is busy

    def tick(self, now: float) -> bool:
        """Learns, plans, pings the sources, and opens sessions. Call it while idle too.

        Returns whether there may be something new to send.
        """
        if now < self._chores_at:
            return False
        self._chores_at = now + CHORES_INTERVAL
        while self._lessons:
            self._lessons.popleft()()
        while self._jobs.guesses:
            learning.learn_guesses(self._jobs.guesses.pop())
        for number, source in self.sessions.sources.items():
            self._chances[number] = source.estimates.calibration.by_score
            if self.planning.plan.queues:
                self._branch_chances[number] = np.diff(source.estimates.branch_hits.foreseen())
            source.tick(now)
            if source.patience.forget_if_stale(now):
                source.estimates.accepted_length.reset()
            if self.sessions.held[number] and not source.usable:
                self.sessions.vacate(number)
        # A repair is short, and the device should not go on waiting while a plan is made.
        if self._next.waiting_since is None:
            self.planning.review(len(self.table.sampling))
            if self._copying:
                self._copying.review(self._next.number, self.planning.plan, self._lookup_depth)
        opened, asks = self.sessions.follow(
            self.planning.plan, self.planning.depth, self.estimates, now
        )
        if asks:
            self._jobs.sync(opened, now, asks)
        self._jobs.tidy(now)
        self._read_quick_replies(now)
        return True

    def _learn_round(self, ending: learning.Ending) -> None:
        learning.learn_step(self.estimates, ending)
        learning.learn_drafts(self.estimates, self.sessions.sources, ending, self.table.serial)
        self.planning.round_passed(ending.step.seconds, had_job=ending.launch.had_job)
