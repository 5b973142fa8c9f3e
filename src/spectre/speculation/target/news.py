"""Takes what the sources say into the slot table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from spectre.protocol import messages as wire
from spectre.protocol.packing import Replies
from spectre.speculation import journal
from spectre.speculation.arrays import Ints
from spectre.speculation.policy.average import Average
from spectre.speculation.sources.patience import longest_wait
from spectre.speculation.target.jobs import Jobs
from spectre.speculation.target.learning import learn_job
from spectre.speculation.target.planning import Planning
from spectre.speculation.target.sessions import Sessions
from spectre.speculation.target.slots import Offer, SlotTable
from spectre.speculation.target.states import Event, State


@dataclass(slots=True)
class NextRound:
    """The round that is being prepared."""

    number: int
    record: journal.Round = field(default_factory=journal.Round)
    offer: Offer | None = None
    origins: Ints | None = None  # of each request's drafts, if lookups found any
    waiting_since: float | None = None
    queued: bool = False  # whether its step was launched before the last verdict
    offered_at: float | None = None  # when its branches were offered for that


@dataclass
class NewsReader:
    table: SlotTable
    sessions: Sessions
    jobs: Jobs
    planning: Planning
    verification: Average
    learn_later: Callable[[Callable[[], None]], None]

    def read(self, number: int, upcoming: NextRound, now: float) -> None:
        """Takes all that the source with this number has to say."""
        for news in self.sessions.sources[number].take_news(self.jobs.sizes):
            for replies in news.replies:
                self._take_replies(number, replies, news.seconds, upcoming, now)
            if news.ended:
                self._take_ends(number, news.ended, now)

    def _take_ends(self, number: int, ended: list[wire.Ended], now: float) -> None:
        causes = {each.session: each.cause for each in ended}
        _, slots = self.sessions.find(number, np.array(list(causes)))
        sessions = self.table.session[slots].tolist()
        self.sessions.close(slots)
        for cause in {causes[session] for session in sessions}:
            if cause == wire.UNKNOWN:
                self.jobs.suspect_loss(number)
            self.sessions.sources[number].lost_session(cause, self.sessions.held[number], now)

    def _take_replies(
        self, number: int, replies: Replies, working: float, upcoming: NextRound, now: float
    ) -> None:
        if not (taken := self.jobs.take(number, replies, now)):
            return
        (job, slots, replies), table, plan = taken, self.table, self.planning.plan
        overdue = table.state[slots[0]] == State.OVERDUE
        waiting = upcoming.waiting_since is not None
        table.move(slots, Event.REPLY)
        job.source.answered(on_time=not overdue, drafts=job.depth > 0)
        if waiting and (overdue or not job.depth):
            # It has missed its turn for a repair. Otherwise one wait could follow another for ever.
            table.repaired_in[slots] = upcoming.number
        if not (depth := min(replies.scores.shape[2], job.depth)):
            return
        if plan.uses_late_replies or not overdue:
            table.store(slots, replies, self.planning.depth)
            table.late[slots] = job.late and plan.uses_late_replies
        if job.outcomes:
            upcoming.record.ahead = working
        else:
            upcoming.record.repair, upcoming.record.repair_depth = working, depth
        # Far past the longest wait, it makes no difference how late a reply is.
        waited = min(now - job.wait_began, 2 * longest_wait(self.verification.mean))
        job.source.patience.waited(max(waited, 0), depth, now, ahead=job.outcomes > 0)
        self.learn_later(
            partial(learn_job, job, depth, now - job.asked_at, working, awaited=waiting)
        )
