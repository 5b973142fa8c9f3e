"""A drafter for any model: it lends answers that it is given, with mistakes, over a real socket."""

import random
import threading
import time

import numpy as np

from benchmarks.rigs.servers import free_port
from spectre.link.address import parse
from spectre.link.drafter import DrafterLink, Listener
from spectre.models.checkpoint import hello_of
from spectre.protocol import messages as wire
from spectre.speculation.drafter.branches import Branch, to_arrays
from spectre.speculation.drafter.lender import Lender, Terms

MISTAKES = 0.1


class ScriptedDrafter:
    def __init__(self, tokenizer):
        self.link = f"tcp://127.0.0.1:{free_port()}"
        self.scripts = {}  # from a prompt to its answer
        self.prompts = set()  # that it has been sent
        self.salts = set()  # of its sessions
        self.delay = 0.0  # before each reply with drafts
        hello = hello_of("scripted", tokenizer)
        welcome = wire.Welcome(hello.version, hello.model, hello.fingerprint, 4096)
        self._lender, self._rng = Lender(welcome, Terms(), 256, 1 << 22), random.Random(0)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._lend)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _lend(self):
        lender, listener = self._lender, Listener(parse(self.link), None)
        link, jobs = DrafterLink(lender, listener), []
        while not self._stop.is_set():
            listener.socket.poll(5)
            link.receive(now := time.monotonic())
            lender.tick(now)
            jobs += [(now + self.delay * bool(job.length), job) for job in lender.take_jobs()]
            for job in (job for due, job in jobs if due <= now):
                rows = job.rows[lender.table.awaiting(job, job.rows)].tolist()
                branches = [self._branches(row, job) for row in rows]
                lender.answer(job, to_arrays(np.array(rows, np.int64), branches))
            jobs = [(due, job) for due, job in jobs if due > now]
            link.send(now)
        listener.close()

    def _branches(self, row, job):
        table, session = self._lender.table, self._lender.table.open[row]
        prompt = tuple(table.tokens[row, : session.answer_start].tolist())
        self.prompts.add(prompt)
        self.salts.add(session.salt)
        if not job.length:
            return []
        trunk = int(table.trunk[row])
        start = trunk - len(prompt)
        script = self.scripts.get(prompt, [])[start : start + job.length]
        script += [1] * (job.length - len(script))
        tokens = [token ^ (self._rng.random() < MISTAKES) for token in script]
        return [Branch(trunk - int(table.committed[row]), tokens, [1 - MISTAKES] * job.length)]
