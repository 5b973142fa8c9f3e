"""Keeps the estimates in line with what steps, replies and verdicts show.

None of this is urgent, so the speculator leaves it until the next step is under way.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from spectre.protocol.messages import MAX_BRANCHES
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation import journal
from spectre.speculation.arrays import Ints, StepTime, TokenRows
from spectre.speculation.policy.agreement import NO_DRAFT
from spectre.speculation.policy.estimates import Estimates
from spectre.speculation.policy.mixing import Origin
from spectre.speculation.sources.source import Source
from spectre.speculation.target.gaps import Pause
from spectre.speculation.target.jobs import Guesses, Job
from spectre.speculation.target.slots import Offer

# About this many requests of a round have their drafts written in the journal.
JOURNAL_REQUESTS = 8


class Launch(NamedTuple):
    """A round whose step is under way."""

    record: journal.Round
    offer: Offer | None
    asked_ahead: list[Job]
    drafting_seconds: float  # that the sources are expected to work beside it
    may_queue: bool  # whether it could have been launched before the last verdict
    origins: Ints | None  # of the drafts that the offer's requests verify
    in_burst: bool  # whether the sources are reading many new sessions' prompts
    turnaround: float  # if it was queued, the seconds from its branches' offer until its asks

    @property
    def had_job(self) -> bool:
        return bool(self.record.repaired or self.asked_ahead)


class Ending(NamedTuple):
    """A round whose verdict has come."""

    launch: Launch
    slots: Ints
    committed: TokenRows
    step: StepTime
    pause: Pause
    beside_prefill: bool  # whether a source read a prompt during the step


def learn_step(estimates: Estimates, ending: Ending) -> None:
    launch, step = ending.launch, ending.step
    contention = estimates.contention
    # The sources' prefill has its own price. In the curve, it would make plain steps look slow.
    if not (ending.beside_prefill and contention.shares_device and estimates.cost.measured):
        contention.learn(step, launch.drafting_seconds, estimates.cost)
    if not launch.drafting_seconds:
        contention.fade(has_sessions=launch.offer is not None)
    _learn_host_times(estimates, ending)
    if step.lead:
        estimates.lead.add_time(step.lead)
    if launch.may_queue and launch.offer is not None:
        estimates.fade_drafted_gap()
    estimates.rounds_since_repair += 1
    if launch.record.repaired:
        estimates.rounds_since_repair = 0
    if launch.had_job:
        estimates.probe_rounds_left = max(estimates.probe_rounds_left - (not launch.in_burst), 0)
        estimates.seconds_without_drafts = 0.0


def _learn_host_times(estimates: Estimates, ending: Ending) -> None:
    launch, step, (idle, gap) = ending.launch, ending.step, ending.pause
    queued_drafts = launch.may_queue and bool(launch.offer or launch.asked_ahead)
    if not queued_drafts:
        estimates.fade_queued_times()
    if gap is None:
        return
    if queued_drafts:
        if launch.turnaround:
            estimates.learn_turnaround(step.seconds, idle, launch.turnaround)
        if not step.prefill:
            estimates.learn_host_round(step.seconds, gap)
        return
    average = estimates.plain_gap if launch.may_queue else estimates.drafted_gap
    # Admitting requests takes the host longer, but a crowd's arrival is soon over.
    if not (step.prefill and average.samples):
        average.add_time(gap)


def learn_drafts(
    estimates: Estimates, sources: Mapping[int, Source], ending: Ending, serials: Ints
) -> None:
    """A draft is judged by any token committed in its place, whether or not it was verified.

    `serials` has a number for each slot that tells its request from every other.
    """
    if (offer := ending.launch.offer) is None:
        return
    slots, offered, ended = np.intersect1d(offer.slots, ending.slots, True, return_indices=True)
    has_drafts = offer.scores[offered, 0] != NO_DRAFT
    if not has_drafts.any():
        return
    estimates.seconds_without_drafts = 0.0
    offered, committed = offered[has_drafts], ending.committed.take(ended[has_drafts])
    scores, numbers = offer.scores[offered], offer.sources[offered]
    width = min(scores.shape[1], committed.tokens.shape[1])
    met = (committed.present[:, :width] & (scores[:, :width] != NO_DRAFT)).cumprod(axis=1)
    same = offer.tokens[offered, :width] == committed.tokens[:, :width]
    right = (met * same).cumprod(axis=1).sum(axis=1)
    judged = np.minimum(met.sum(axis=1), right + 1)
    missed = right < judged
    # A length counts for a drafter only if the round verified drafts, and they were its own.
    verified = np.full(len(offered), ending.launch.record.drafts > 0)
    if ending.launch.origins is not None:
        verified &= ending.launch.origins[offered] == Origin.DRAFTER
    if verified.any():
        estimates.accepted_length.add(float(committed.counts[verified].mean()))
    for number in sources.keys() & numbers.tolist():
        own, theirs = sources[number].estimates, numbers == number
        own.calibration.count(scores[theirs], judged[theirs], right[theirs])
        if (theirs & verified).any():
            own.accepted_length.add(float(committed.counts[theirs & verified].mean()))

    # The same requests are chosen from round to round, so that a profile gets whole answers.
    serials = serials[slots[has_drafts]]
    every = 1 << max((len(ending.slots) // JOURNAL_REQUESTS).bit_length() - 1, 0)
    for row in np.flatnonzero((serials % every == 0) & (scores[:, 0] <= TOP_SCORE)).tolist():
        confidences = np.minimum(scores[row, : judged[row]] / TOP_SCORE, 1).round(3).tolist()
        entry = journal.Judged(int(serials[row]), confidences, bool(missed[row]))
        ending.launch.record.judged.append(entry)


def learn_guesses(guesses: Guesses) -> None:
    own, matches = guesses.source.estimates, guesses.branch_keys == guesses.verdict_keys[:, None]
    ranks = np.where(matches.any(axis=1), matches.argmax(axis=1), MAX_BRANCHES)
    own.branch_hits.count(guesses.outcomes, ranks)
    if guesses.overtaken and len(guesses.overtaken[0]):
        own.calibration.count(*guesses.overtaken)


def learn_job(job: Job, depth: int, took: float, working: float, *, awaited: bool) -> None:
    """The reply came `took` seconds after the ask, and its source says it spent `working` of them.

    A reply that no round `awaited` may have lain unread, so then `took` is only an upper bound.
    """
    own, sessions = job.source.estimates, len(job.slots)
    working = min(working, took) or (took if awaited else 0.0)
    if job.outcomes:
        if awaited:  # the source cannot see the time that its reply took to write and to travel
            working = max(working, took - own.round_trip.mean)
        elif working and took - working < own.round_trip.mean:
            own.round_trip.add(took - working)
        if working:
            own.ahead_time.add(working, depth + 1, sessions, job.outcomes, held_up=job.in_burst)
    else:
        working = working or took
        own.round_trip.add_time(took - working)
        own.repair_time.add(working, depth, sessions, held_up=job.in_burst)
