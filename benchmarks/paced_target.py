"""A paced target: the real core and link, committing from the trace at measured verify times."""

import time
from typing import NamedTuple

import numpy as np
import zmq

from benchmarks.planted import VOCAB, Trace
from spectre.core.borrower import Borrower
from spectre.core.estimates import CostCurve
from spectre.core.messages import Hello, Sampling
from spectre.core.sessions import first_difference
from spectre.link.address import parse
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.settings import Settings

PROMPT, ANSWER = 384, 256
WARM_ROUNDS = 20


class Paced(NamedTuple):
    tokens_per_second: float
    round_ms: float
    length: float


def run(
    settings: Settings,
    hello: Hello,
    trace: Trace,
    verify_ms: dict[int, float],
    batch: int,
    first: int,
    rounds: int,
) -> Paced:
    """`verify_ms` maps a step's tokens to its time. Prefill on the target takes none."""
    cost = CostCurve({tokens: ms / 1000 for tokens, ms in verify_ms.items()})
    borrower, clock = Borrower(settings, hello, VOCAB, cost), time.monotonic
    link = TargetLink(borrower, Resolver([parse(text) for text in settings.drafter]), None)
    last, left, issued = {}, {}, first

    def admit(tokens: int) -> None:
        nonlocal issued
        prompt = trace.prompt(issued, PROMPT + ANSWER - tokens)
        borrower.open(issued, prompt, len(prompt), PROMPT + ANSWER, Sampling())
        last[issued], left[issued] = prompt[-1], tokens
        issued += 1

    def wait_for_drafts() -> None:
        while True:
            link.receive(clock())
            borrower.tick(clock())
            deadline = borrower.wait(clock())
            link.send(clock())
            if deadline is None:
                return
            zmq.zmq_poll([(socket, zmq.POLLIN) for socket in link.sockets], 1)

    for index in range(batch):
        admit(ANSWER * (index + 1) // batch)
    # Every run starts from the same state, so that runs can be compared round for round.
    patience, sessions = clock() + 2, borrower.roster.sessions.values()
    while clock() < patience and sum(session.ready for session in sessions) < batch:
        wait_for_drafts()
    committed, began = 0, 0.0
    for index in range(-WARM_ROUNDS, rounds):
        if index == 0:
            began, committed = clock(), 0
        wait_for_drafts()
        keys, launched = list(last), clock()
        drafts = borrower.drafts(keys)
        tokens = batch + sum(map(len, drafts))
        borrower.launched(keys, drafts, tokens, launched)
        link.send(clock())
        ends = launched + np.interp(tokens, list(verify_ms), list(verify_ms.values())) / 1000
        verdicts = []
        for key, own in zip(keys, drafts, strict=True):
            truth = [(last[key] + 1 + at) % len(trace) for at in range(len(own) + 1)]
            verdicts.append(truth[: first_difference(own, truth) + 1])
        while clock() < ends:
            link.receive(clock())
        borrower.commit(keys, verdicts, tokens, clock() - launched, clock())
        for key, new in zip(keys, verdicts, strict=True):
            last[key], left[key] = new[-1], left[key] - len(new)
            if not left[key]:
                del last[key], left[key]
                borrower.close(key)
                admit(ANSWER)
        committed += sum(map(len, verdicts))
    elapsed = clock() - began
    for key in last:
        borrower.close(key)
    link.send(clock())
    link.close()
    return Paced(committed / elapsed, 1000 * elapsed / rounds, committed / rounds / batch)
