"""What a draft model and a head share: from their samples to candidates, and what those teach."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spectre.engine.device.head_passes import Drafted
from spectre.engine.device.rounds import HostRounds
from spectre.engine.device.runner import Runner
from spectre.engine.device.transfer import download, upload
from spectre.models.likely import LikelyHead
from spectre.protocol.packing import TOP_SCORE
from spectre.speculation import trees
from spectre.speculation.arrays import (
    MAX_NODES,
    NO_STATE,
    Branches,
    Floats,
    Ints,
    Lattice,
    Offer,
    Origin,
    TokenRows,
)
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.policy.acceptance import Calibration
from spectre.speculation.policy.estimates import SourceEstimates
from spectre.speculation.policy.plan import Source
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Proposer, Round
from spectre.speculation.requests import Requests

log = logging.getLogger(__name__)

# The host grows a tree of its own in one of so many rounds, which takes it half a millisecond. The
# last few of them tell how large a tree is worth verifying.
ROUNDS_A_SAMPLE, SAMPLED_TREES = 4, 16


class Job(NamedTuple):
    """Its arrays are filled once its round has started."""

    round: Round
    rows: Ints
    serials: Ints
    reads_a_prompt: bool
    chain: NDArray[Any]  # [token or score, row, pass, candidate], along its first choices
    lattice: list[NDArray[Any]]  # of one request, if it is a sample


class InRound(Proposer):
    """A model that drafts on the target's device, after the last verdict."""

    origin: Origin

    def __init__(self, runner: Runner, requests: Requests, planning: Planning) -> None:
        super().__init__(requests, planning)
        self._runner, self._failed = runner, False
        self.estimates = SourceEstimates()
        self._source = Source(self.estimates, in_round=True, shares_device=True)
        self._runners_up = Calibration()  # their chances, given that the first choice is wrong
        self._trees: deque[Floats] = deque(maxlen=SAMPLED_TREES)
        self._jobs: deque[Job] = deque()

    def sources(self) -> Sequence[Source]:
        return [] if self._failed else [self._source]

    def _guarded(self, work: Callable[[], Drafted | None]) -> Drafted | None:
        try:
            return work()
        except Exception:
            log.exception("The draft model failed; serving goes on without it")
            self._failed = True
            return None

    def _notice(self, likely: LikelyHead | None, rows: Ints, starts: Ints) -> None:
        """A model that drafts only likely tokens follows the texts that it drafts for."""
        if likely:
            counts = self._requests.length[rows] - starts
            texts = TokenRows(counts, self._requests.read(rows, starts, counts.max()))
            likely.notice(texts.tokens[texts.present])

    def _offer(
        self,
        upcoming: Round,
        places: Ints,
        depth: int,
        draft: Callable[[int], Drafted],
        *,
        reads_a_prompt: bool = False,
    ) -> Offer:
        """`draft` queues passes for so many drafts."""
        rows = upcoming.rows[places]

        def candidates(needed: int) -> Branches | Lattice | None:
            began, found = time.monotonic(), None
            if needed > 0 and (drafted := self._guarded(lambda: draft(min(depth, needed)))):
                found, chain, sample = self._candidates(drafted, upcoming, rows)
                serials = self._requests.serial[rows]
                self._jobs.append(Job(upcoming, rows, serials, reads_a_prompt, chain, sample))
            upcoming.host_proposing_seconds = time.monotonic() - began
            return found

        expected = self.estimates.calibration.typical(self._requests.length[rows])[:, :depth]
        if upcoming.trees and self._trees:
            expected = np.tile(np.mean(self._trees, axis=0), (len(rows), 1))
        most = MAX_NODES if upcoming.trees else depth
        return Offer(places, np.full(len(rows), self.origin), candidates, most, expected)

    def _candidates(
        self, drafted: Drafted, upcoming: Round, rows: Ints
    ) -> tuple[Branches | Lattice, NDArray[Any], list[NDArray[Any]]]:
        """Also returns the copies that a `Job` holds."""
        samples, calibration = drafted.samples, self.estimates.calibration
        width = CANDIDATES if upcoming.trees else 1
        tokens = samples[..., 1 : 1 + width]
        shares = samples[..., 1 + CANDIDATES : 1 + CANDIDATES + width].view(torch.float32)
        if upcoming.trees:  # a runner-up's score is its share of what the first choice leaves
            left = (1 - shares[..., :1]).clamp_(min=1e-6)
            shares = torch.cat([shares[..., :1], shares[..., 1:] / left], dim=3)
        scores = (shares * TOP_SCORE).round_().clamp_(0, TOP_SCORE).int()
        chain = download(torch.stack([tokens[:, :, 0], scores[:, :, 0]]))

        # The first row of the table is for runners-up, and then there is one for each request.
        own = calibration.by_score[calibration.band_of(self._requests.length[rows])]
        table = upload(np.vstack([self._runners_up.by_score, own]), samples.device, torch.float32)
        chances = table[1:].gather(1, scores[..., 0].flatten(1).long()).view_as(scores[..., :1])
        if not upcoming.trees:
            parts = [each.flatten(1)[:, None] for each in (tokens, chances)]
            return Branches(None, *map(self._usable, parts)), chain, []
        chances = torch.cat([chances, table[0][scores[..., 1:]].mul_(1 - chances)], dim=3)
        parts = [each.flatten(1, 2) for each in (tokens, chances, _leads_to(drafted))]
        is_sample = upcoming.number % ROUNDS_A_SAMPLE == 0 or not self._trees
        sample = [download(each[upcoming.number % len(rows)]) for each in parts if is_sample]
        return Lattice(*map(self._usable, parts)), chain, sample

    def _usable(self, tensor: Tensor) -> Tensor | NDArray[Any]:
        """On a CPU, numpy selects."""
        return tensor.numpy() if isinstance(self._runner.rounds, HostRounds) else tensor

    def tick(self, now: float) -> None:
        while self._jobs and self._jobs[0].round.ended <= now:
            self._learn(self._jobs.popleft())

    def _learn(self, job: Job) -> None:
        ended, requests, depth = job.round, self._requests, job.chain.shape[2]
        if not job.reads_a_prompt:  # which the policy prices apart
            effort = self._source.effort(self._planning.estimates.cost, depth, len(job.rows))
            self.estimates.did_job(ended.proposing_seconds, *effort)
        if not ended.record.ahead:
            ended.record.mode, ended.record.repair = "ordinary", ended.proposing_seconds
            ended.record.repaired, ended.record.repair_depth = len(job.rows), depth
        if job.lattice:
            choices = trees.Choices(self.origin, *(each.tolist() for each in job.lattice))
            nodes = trees.grow([choices], MAX_NODES, depth, requests.size.vocab)
            self._trees.append(np.pad([node.chance for node in nodes], (0, MAX_NODES - len(nodes))))

        there = requests.still_there(job.rows, job.serials)
        rows, (tokens, scores) = job.rows[there], job.chain[:, there].astype(np.int64)
        lengths = np.zeros_like(requests.length)
        lengths[ended.rows] = ended.lengths
        starts, calibration = lengths[rows], self.estimates.calibration
        firsts = tokens[..., 0], scores[..., 0]
        _, right = self._calibrate(calibration, ended.record, rows, starts, *firsts)
        missed = np.flatnonzero((right < depth) & (starts + right < requests.length[rows]))
        if len(missed) and tokens.shape[2] > 1:
            others = missed, right[missed], slice(1, None)
            hits = tokens[others] == requests.read(rows[missed], (starts + right)[missed], 1)
            self._runners_up.count(scores[others].reshape(-1, 1), np.ones(hits.size), hits.ravel())
        self._judged(job, rows, starts + np.minimum(right, depth - 1))

    def _judged(self, job: Job, rows: Ints, kept: Ints) -> None:
        """It has run so many of each request's first tokens that turned out to be committed."""


def _leads_to(drafted: Drafted) -> Tensor:
    """The state that follows each candidate. There is one for each path of each pass."""
    rows, passes, width, _ = drafted.samples.shape
    following = torch.arange(width, (passes + 1) * width, device=drafted.samples.device).int()
    following = following.view(1, passes, width).expand(rows, -1, -1)
    if drafted.in_blocks:
        return following[..., None].expand(-1, -1, -1, CANDIDATES)
    taken = torch.zeros_like(following) if drafted.taken is None else drafted.taken
    leads_to: Tensor = following.new_full((rows, passes, width * CANDIDATES), NO_STATE)
    return leads_to.scatter_(2, taken.long(), following).view(rows, passes, width, CANDIDATES)
