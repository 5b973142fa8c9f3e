"""`--draft-model`: a small model that each round runs on the target's own rows, as it begins.

It reads the target's tables of tokens and pages, and has KV of its own under the same page numbers.
Its passes count from each request's length on the device, so they can be queued before the verdict.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from spectre.engine import sequence as sequences
from spectre.engine.device.batch import Room
from spectre.engine.device.head_passes import Drafted
from spectre.engine.device.passes import Passes
from spectre.engine.device.runner import Runner
from spectre.engine.device.transfer import download
from spectre.engine.proposers.in_round import InRound, Job
from spectre.engine.step import Kind, Spans
from spectre.kernels.layout import PAGE
from spectre.protocol.packing import scores_of
from spectre.speculation.arrays import MAX_DRAFTS, Floats, Ints, Offer, Origin
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.policy.planning import Planning
from spectre.speculation.proposers.proposer import Round
from spectre.speculation.requests import Requests

# A first pass that reads more tokens than one round can commit is reading a prompt.
FEW_TOKENS = 2 + MAX_DRAFTS


class DraftModel(InRound):
    origin = Origin.DRAFTER

    def __init__(
        self,
        runner: Runner,
        passes: Passes,
        sequence_in: Callable[[int], sequences.Sequence],
        requests: Requests,
        planning: Planning,
    ) -> None:
        super().__init__(runner, requests, planning)
        self._passes, self._sequence_in = passes, sequence_in
        # For each row: how many of its first tokens have their KV here, going by the verdicts seen;
        # the last round that this model drafted for it; and its drafts in the last round to start.
        columns = np.zeros((3, requests.size.rows), np.int64)
        self._computed, self._drafted_in, self._verifying = columns
        # A page in the prefix cache has KV here only if this model ran while it was written.
        self._page_hashes: dict[int, bytes] = {}
        self._started = self._prefilled_for = 0  # numbers of rounds

    def add(self, row: int) -> None:
        sequence, cached = self._sequence_in(row), 0
        if not self._passes.memory.states:  # no snapshots are kept of this model's state
            pairs = zip(sequence.pages, sequence.hashes, strict=False)
            found = [self._page_hashes.get(page) == digest for page, digest in pairs]
            cached = [*found, False].index(False)
        self._computed[row], self._passes.folded[row] = cached * PAGE, 0
        self._drafted_in[row] = self._verifying[row] = 0
        for page in sequence.pages[cached:]:
            self._page_hashes.pop(page, None)

    def remove(self, row: int, *, finished: bool) -> None:
        self._remember_pages(row)

    def _remember_pages(self, row: int) -> None:
        sequence = self._sequence_in(row)
        whole = sequence.hashes[: self._computed[row] // PAGE]
        self._page_hashes.update(zip(sequence.pages, whole, strict=False))

    def propose(self, upcoming: Round, covered: Floats, now: float) -> Offer | None:
        plan, rows = self._planning.plan, upcoming.rows
        if self._failed or not plan.in_round_requests:
            return None
        self.tick(now)
        unread = self._requests.length[rows] - self._computed[rows]
        places = np.flatnonzero(self._uncovered(covered) & self._worth_a_prefill(rows, unread))
        if len(places) > plan.in_round_requests:  # a probe takes the one that is least behind
            places = places[[unread[places].argmin()]]
        sizes = self._catch_up(rows[places], upcoming) if len(places) else places
        if self._failed or not sizes.any():
            return None
        places, sizes = places[sizes > 0], sizes[sizes > 0]
        rows, depth = rows[places], plan.in_round_depth
        # Only a lone request's depth follows its drafts, since a batch's chances average out. The
        # host then waits for each pass, which after a prompt would hold back the first token.
        may_stop = len(upcoming.rows) == 1 and not (self._runner.overlaps and sizes[0] > FEW_TOKENS)
        if least := plan.least_chance * may_stop:
            depth = min(2 * depth, self._planning.depth)
        settled = self._requests.length[rows] - 1
        first = Spans(rows, -sizes, sizes, np.ones_like(rows), settled, Kind.RELATIVE)
        draft = partial(self._draft, upcoming, first, least)
        return self._offer(upcoming, places, depth, draft, reads_a_prompt=sizes.max() > FEW_TOKENS)

    def _catch_up(self, rows: Ints, upcoming: Round) -> Ints:
        """How many of each request's last tokens the round's first pass must read.

        That is 0 for one that cannot be drafted for yet. What does not fit gets a prefill.
        """
        requests, step_tokens = self._requests, self._runner.capacity.step_tokens
        unseen = (upcoming.launch_by is not None) & (requests.round[rows] == self._started)
        # After a round that it drafted, the model lacks at most the last draft and the bonus token.
        follows_on = unseen & (self._drafted_in[rows] == self._started)
        lengths = requests.length[rows] + unseen
        sizes = np.where(follows_on, 2, lengths - self._computed[rows])
        if sizes.sum() > step_tokens and self._prefilled_for != upcoming.number:
            self._prefilled_for = upcoming.number
            with self._runner.on_stream():
                self._guarded(partial(self._prefill, rows[sizes > 2]))
            sizes = np.where(follows_on, 2, lengths - self._computed[rows])
        # If other drafts are being verified, the host cannot tell how many tokens it will lack.
        sizes *= follows_on | ~unseen | (self._verifying[rows] == 0)
        smallest_first = sizes.argsort()
        sizes[smallest_first] *= sizes[smallest_first].cumsum() <= step_tokens
        return np.asarray(sizes)

    def _prefill(self, rows: Ints) -> None:
        """Reads as much of these requests as fits in a step, all but the last token of each."""
        requests, starts = self._requests, self._computed[rows]
        ends = (requests.length[rows] - 1 - starts).cumsum()
        sizes = np.diff(np.minimum(ends, self._runner.capacity.step_tokens), prepend=0)
        rows, starts, sizes = rows[sizes > 0], starts[sizes > 0], sizes[sizes > 0]
        self._computed[rows] = starts + sizes
        spans = Spans(rows, starts, sizes, 0 * rows, starts + sizes)
        self._notice(self._passes.model.likely, rows, starts)
        self._passes.forward(self._passes.prepare([spans], [], Room()))

    def _draft(self, upcoming: Round, spans: Spans, least: float, depth: int) -> Drafted:
        """The device calls this as the round begins. It stops at a chance under `least`.

        A GPU has the next pass queued while the host reads the last, so that it is never idle.
        """
        passes, rows, on_host = self._passes, spans.lanes, not self._runner.overlaps
        by_score = self.estimates.calibration.at(self._requests.length[rows[0]]).by_score
        self._notice(passes.model.likely, rows, self._computed[rows])
        steps, unread, chance = [], [], 1.0
        for _ in range(depth):
            passes.forward(prepared := passes.prepare([spans], [], Room()))
            samples = passes.sample(prepared)
            assert samples is not None
            steps.append(samples[:, : len(rows)].clone())
            spans = spans.following()
            if least:
                unread.append((download(steps[-1][1 + CANDIDATES]), self._runner.mark()))
            if len(unread) > (0 if on_host else 1):
                confidences, copied = unread.pop(0)
                copied.wait()
                chance *= by_score[scores_of(confidences.view(np.float32))[0]]
                if chance < least:
                    break
        self._drafted_in[rows] = upcoming.number
        return Drafted(torch.stack(steps).permute(2, 0, 1)[:, :, None])

    def started(self, current: Round, now: float) -> None:
        self._started = current.number
        self._verifying[current.rows] = current.selection.drafts.counts

    def _judged(self, job: Job, rows: Ints, kept: Ints) -> None:
        # The last committed token is always run again.
        self._computed[rows] = np.minimum(kept, self._requests.length[rows] - 1)
        for row in rows.tolist() if job.reads_a_prompt else ():
            self._remember_pages(row)
