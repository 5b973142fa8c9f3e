"""The real lender and turns on a simulated clock, with arithmetic in place of a model."""

import numpy as np

from spectre.protocol import messages as wire
from spectre.speculation.drafter.branches import Branch, to_arrays
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.drafter.turns import Turn, Turns
from tests.support.network import DrafterEnd
from tests.support.simulation import VOCAB, true_next

POLL = 0.05


class Drafter:
    def __init__(self, world, name, agreement=0.8, step=0.002, window=4096, sessions=64, budget=64):
        self.world, self.name, self.agreement, self.step = world, name, agreement, step
        self.window, self.max_sessions, self.budget = window, sessions, budget
        self.frozen, self.native_prefill = False, False
        self.lent_seconds, self.native_steps, self.longest_run, self._run = 0.0, 0, 0, 0
        self.restart()

    @property
    def deaf(self):
        return self.frozen

    def restart(self, terms=None):
        welcome = wire.Welcome(wire.PROTOCOL_VERSION, self.name, "same", self.window)
        self.lender = Lender(welcome, terms or Terms(), self.max_sessions, 1 << 20)
        self.link = DrafterEnd(self.world.network, self.name, self.lender)
        self.turns = Turns(10)
        self.jobs = {}  # for each row, its job and the steps that it has left
        self.due, self.busy = self.world.clock.now, None

    def act(self, now):
        lender = self.lender
        if self.frozen:
            self.due = now + POLL
            return
        if self.busy is not None and now < self.due:  # as on a GPU, it listens during a step
            self.link.receive(now)
            return
        self.due = now + POLL
        self._finish_step()
        self.link.receive(now)
        lender.tick(now)
        for job in lender.take_jobs():
            self.jobs |= dict.fromkeys(job.rows.tolist(), (job, max(job.length, 1)))
        self.jobs = {row: work for row, work in self.jobs.items() if self._awaits(row, work[0])}
        if self.jobs or self.native_prefill:
            self._take_turn(now)
        self.link.send(now)

    def _awaits(self, row, job):
        return self.lender.table.job[row] == job.serial

    def _finish_step(self):
        finished = {}
        for row in self.busy or ():
            job, left = self.jobs[row]
            self.jobs[row] = job, left - 1
            if left == 1 and self._awaits(row, job):
                finished.setdefault(job.serial, (job, []))[1].append(row)
        for job, rows in finished.values():
            branches = [self._branches(row, job) for row in rows]
            self.lender.answer(job, to_arrays(np.array(rows), branches))
        self.busy = None

    def _take_turn(self, now):
        verdicts = (peer.verdict_at for peer in self.lender.peers.values())
        waiting = self.native_prefill
        turn = self.turns.choose(
            now, drafts=bool(self.jobs), prefill=waiting, queued=0, verdicts=verdicts
        )
        if turn is Turn.HOLD:
            self.due = self.turns.hold_until
            return
        self.turns.launched(turn, left_waiting=waiting)
        self.busy, self.due = [], now + self.step
        self._run = self._run + 1 if turn is Turn.DRAFT and waiting else 0
        self.longest_run = max(self.longest_run, self._run)
        if turn is Turn.NATIVE:
            self.native_steps += 1
            self.turns.timed(self.step, prefill=True)
            return
        peers = {row: job.peer for row, (job, _) in self.jobs.items()}
        self.busy = sorted(peers, key=lambda row: peers[row].served_at)[: self.budget]
        self.lender.served(map(peers.get, self.busy), now)
        self.lent_seconds += self.step
        for row in self.busy:
            self.lender.charge(peers[row], self.step / len(self.busy))

    def _branches(self, row, job):
        if not job.length:
            return []
        table, rng = self.lender.table, self.world.rng
        trunk, tokens, confidences = int(table.trunk[row]), [], []
        last = [int(table.tokens[row, trunk - 1])]
        for _ in range(job.length):
            index = trunk + len(tokens) - table.open[row].answer_start
            confidences.append(self.agreement and rng.random() ** (1 / self.agreement - 1))
            wrong = rng.random() >= confidences[-1]
            tokens.append((true_next(tokens or last, index) + wrong) % VOCAB)
        return [Branch(trunk - int(table.committed[row]), tokens, confidences)]
