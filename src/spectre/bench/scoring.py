"""Scores drafters and lookups against answers that are already known, with no target running.

A greedy draft is accepted exactly when it is the answer's next token. So one prefill of a drafter
over each answer tells what every round would have committed.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spectre.bench.logged import Exchange
from spectre.bench.results import LOOKUPS, Score
from spectre.engine.commands import Submit
from spectre.engine.process.client import start_engine
from spectre.errors import SetupError
from spectre.models.checkpoint import Checkpoint
from spectre.planner.fit import MAX_POSITIONS, MIN_POSITIONS
from spectre.planner.profile import Profile, StepTimes
from spectre.protocol.messages import Hello
from spectre.settings import Settings
from spectre.speculation.arrays import Proposal, TokenRows
from spectre.speculation.drafter.outcomes import CANDIDATES
from spectre.speculation.journal import Round
from spectre.speculation.policy.estimates import Stepping
from spectre.speculation.requests import Hints, Size
from spectre.speculation.selection import select
from spectre.speculation.speculator import Speculator, Timing

log = logging.getLogger(__name__)

READ_AT_ONCE = 16  # answers in the drafter's engine


class Guesses(NamedTuple):
    """A drafter's guess at each token of one answer, from the second."""

    ranks: list[int]  # of the answer's token. It is 0 where the drafter was right
    confidences: list[float]
    category: str


class Tally(NamedTuple):
    """Of one answer."""

    accepted: int
    rounds: int
    category: str


async def read_answers(
    settings: Settings, drafter: Checkpoint, exchanges: Sequence[Exchange], done: Callable[[], None]
) -> list[Guesses]:
    async with start_engine(settings, drafter) as engine:
        window, turn = engine.ready.result().window, asyncio.Semaphore(READ_AT_ONCE)

        async def read(exchange: Exchange) -> Guesses:
            tokens = exchange.prompt + exchange.answer
            submit = Submit(engine.new_id(), tokens, 1, prompt_logprobs=CANDIDATES)
            async with turn:
                [output] = [output async for output in engine.generate(submit)]
            if not output.start:
                raise SetupError(f"{drafter.name} could not read an answer: {output.error}")
            done()
            scores = output.start.scores[len(exchange.prompt) :]
            pairs = zip(scores, exchange.answer[1:], strict=True)
            ranks = [[*score.top_tokens, token].index(token) for score, token in pairs]
            confidences = [round(math.exp(score.top_logprobs[0]), 2) for score in scores]
            return Guesses(ranks, confidences, exchange.category)

        fitting = [each for each in exchanges if len(each.prompt) + len(each.answer) < window]
        if not fitting:
            raise SetupError(f"No record fits the context length of {drafter.name}, {window}")
        if too_long := len(exchanges) - len(fitting):
            log.warning("Left out %d records that are too long for %s", too_long, drafter.name)
        return await asyncio.gather(*map(read, fitting))


def score_drafter(name: str, guesses: Sequence[Guesses], drafts: int) -> Score:
    """As under the policy `ordinary`, where each round has so many fresh drafts."""
    tallies, judged = [], 0
    for ranks, _, category in guesses:
        at = accepted = rounds = 0
        while at < len(ranks):
            offered = ranks[at : min(at + drafts, len(ranks) - 1)]  # the bonus token needs a place
            right = next((place for place, rank in enumerate(offered) if rank), len(offered))
            at, accepted, rounds = at + right + 1, accepted + right, rounds + 1
            judged += min(right + 1, len(offered))
        tallies.append(Tally(accepted, rounds, category))
    rate = sum(each.accepted for each in tallies) / judged if judged else None
    return _score(name, drafts, rate, tallies)


def score_lookups(
    exchanges: Sequence[Exchange], hello: Hello, times: StepTimes, done: Callable[[], None]
) -> Score:
    """The real search and `auto` draft for one request at a time, on a simulated clock."""
    texts = [each.prompt + each.answer for each in exchanges]
    size, cost = Size(1, max(map(len, texts)), max(map(max, texts)) + 1), times.cost_curve()
    speculator = Speculator(Settings(""), hello, size, cost, Stepping(overlaps=False))
    requests, row, now, tallies = speculator.requests, np.zeros(1, np.int64), 0.0, []
    for exchange, text in zip(exchanges, texts, strict=True):
        prompt, rounds = len(exchange.prompt), 0
        speculator.add(0, text[: prompt + 1], prompt, len(text), Hints())
        while (length := int(requests.length[0])) < len(text):
            speculator.tick(now)
            proposal = speculator.propose(row, requests.room(row), now)
            assert isinstance(proposal, Proposal)
            selection = select(proposal, requests.tokens, row, requests.length[row], size.vocab)
            [drafts] = selection.drafts.lists()
            wrong = (at for at, token in enumerate(drafts) if token != text[length + at])
            committed = text[length : length + next(wrong, len(drafts)) + 1]
            speculator.launched(row, 1 + len(drafts), 0)
            speculator.started(selection, now)
            step = Round(rows=1, context=length, attended=length * (1 + len(drafts)))
            seconds = times.seconds(cost(1 + len(drafts)), step)
            now, rounds = now + seconds, rounds + 1
            speculator.commit(row, TokenRows.of([committed]), Timing(seconds), now)
        speculator.remove(0, len(exchange.answer))
        tallies.append(Tally(len(exchange.answer) - 1 - rounds, rounds, exchange.category))
        done()
    return _score(LOOKUPS, None, None, tallies)


def _score(name: str, drafts: int | None, rate: float | None, tallies: list[Tally]) -> Score:
    def length(own: list[Tally]) -> float:
        return 1 + sum(each.accepted for each in own) / sum(each.rounds for each in own)

    groups: dict[str, list[Tally]] = {}
    for each in tallies:
        groups.setdefault(each.category, []).append(each)
    categories = {category: length(own) for category, own in groups.items() if any(groups)}
    return Score(name, drafts, length(tallies), rate, categories)


def profile_of(description: str, guesses: Sequence[Guesses], times: Profile) -> Profile:
    """A log says nothing about speed, so the step times are those of another profile."""
    rank = [rank for each in guesses for rank in each.ranks][:MAX_POSITIONS]
    confidence = [share for each in guesses for share in each.confidences][:MAX_POSITIONS]
    if len(rank) < MIN_POSITIONS:
        raise SetupError("The log's answers have too few tokens to save a profile")
    description += f", scored against a log. Its step times are borrowed: {times.description}"
    return Profile(
        1, description, times.largest_batch, times.target, times.drafter, rank, confidence
    )
