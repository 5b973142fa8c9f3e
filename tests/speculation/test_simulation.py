"""Fleets under seeded schedules of every fault."""

import logging

import msgspec
import numpy as np
import pytest

from spectre.protocol import messages as wire
from spectre.protocol.packing import Drafted, pack_reply, unpack_reply
from spectre.speculation.drafter.lender import EXPIRY, Terms
from spectre.speculation.proposers.remote.jobs import longest_wait
from tests.support.network import Weather
from tests.support.simulated_drafter import Drafter
from tests.support.simulation import CPU, GPU, LOCKSTEP, PLUGIN, VOCAB, Target, World, true_answer

SCHEDULES, PARTS = 2000, 8
PACKED_ARRAYS = "sessions", "passed", "tokens", "scores"


def corrupt(rng, message):
    if rng.random() < 0.3:
        return rng.randbytes(rng.randrange(30))
    if not isinstance(message, wire.Reply):
        return message
    if rng.random() < 0.5:
        name = rng.choice(PACKED_ARRAYS)
        damaged = bytes(
            byte if rng.random() < 0.8 else rng.randrange(256) for byte in getattr(message, name)
        )
        return msgspec.structs.replace(message, **{name: damaged})
    sessions, passed, tokens, scores = unpack_reply(message)
    # It has more branches and tokens than were asked for, or fewer.
    size = np.s_[:, : rng.randrange(1, 17), : rng.randrange(18)]
    tokens, scores = (np.tile(each, (1, 2, 2))[size] for each in (tokens, scores))
    lies = [rng.choice([token, VOCAB, 2**31 - 1, 0, -7]) for token in tokens.ravel().tolist()]
    sessions = sessions + (rng.random() < 0.1)
    lie = Drafted(sessions, np.tile(passed, 2)[size[:2]], np.reshape(lies, tokens.shape), scores)
    return pack_reply(message.id, lie, rng.choice([0, message.seconds, wire.MAX_SECONDS]))


def strike(world, targets, drafters, liars):
    rng, network = world.rng, world.network
    drafter, target = rng.choice(drafters), rng.choice(targets)
    match rng.choice(["freeze", "kill", "cut", "lie", "pause", "cap", "abort", "preempt", "crash"]):
        case "freeze":
            drafter.frozen = not drafter.frozen
        case "kill":
            drafter.restart()
        case "cut":
            network.cut ^= {rng.choice([drafter, target]).name}
        case "lie":
            liars ^= {drafter.name}
        case "pause":
            drafter.lender.set_terms(Terms(enabled=not drafter.lender.terms.enabled))
        case "cap":
            drafter.lender.set_terms(Terms(True, rng.uniform(0.05, 1), rng.choice([2e-4, 0.5])))
        case "abort" if target.running:
            target.stop(rng.choice(list(target.running)))
        case "preempt" if target.running:
            target.queue.append(target.stop(rng.choice(list(target.running))))
        case "crash" if len(targets) > 1:  # its sessions are never closed
            targets.remove(target)
            world.actors.remove(target)


def play(seed):
    world, liars = World(seed), set()
    rng, network = world.rng, world.network
    network.weather = Weather(*(rng.choice([0, top]) for top in (0.1, 0.1, 0.01, 0.08)))
    network.tamper = lambda source, message: corrupt(rng, message) if source in liars else message
    drafters = [
        world.add(
            Drafter,
            f"drafter{index}",
            agreement=rng.choice([0, 0.6, 0.9, 1]),
            step=rng.choice([0.002, 0.005, 0.03]),
            window=rng.choice([48, 4096]),
            sessions=rng.choice([2, 64]),
        )
        for index in range(rng.randint(1, 3))
    ]
    targets = [
        world.add(
            Target,
            f"target{index}",
            [drafter.name for drafter in drafters],
            policy=rng.choice(["ordinary", "parallel", "hybrid", "auto"]),
            num_speculative_tokens=rng.choice([1, 3, 6, None]),
            stepping=rng.choice([GPU, GPU, CPU, PLUGIN, LOCKSTEP]),
            window=512,
            lookup=True,
            breaker_rounds=rng.choice([2, 32]),
            draft_context_keep=rng.choice(["auto", "0.1"]),
        )
        for index in range(rng.randint(1, 3))
    ]
    for _ in range(5):
        for target in targets:
            world.load(target, 1, rng.randint(1, 40), rng.choice([1, 12, 300]))
            if rng.random() < 0.3:  # its prompt quotes the start of its answer
                prompt = target.queue[-1].prompt
                prompt += [*true_answer(prompt, rng.randint(1, 40)), prompt[-1]]
        rng.choice(drafters).native_prefill = rng.random() < 0.3
        world.run(rng.uniform(0.01, 0.25))
        strike(world, targets, drafters, liars)
    for drafter in drafters:
        drafter.native_prefill = False
    while any(target.queue or target.running for target in targets):
        world.run(0.2)
        assert world.clock.now < 120, "a request stalled"

    for target in targets:
        assert all(r.answer == true_answer(r.prompt, r.count) for r in target.done)
        # One wait for drafts made ahead, and one for repairs.
        assert target.longest_wait <= 2 * longest_wait(0.02) + 1e-6
        assert target.speculator.drafters.sessions.count == 0
        assert not any(target.sessions.values())
    for drafter in drafters:
        assert drafter.longest_run <= 10, "native work starved"
        drafter.lender.tick(world.clock.now + EXPIRY + 1)
        assert (drafter.lender.session_count, drafter.lender.peers) == (0, {})
    return sum(target.accepted for target in targets), sum(len(t.done) for t in targets)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(part, marks=pytest.mark.long) for part in range(1, PARTS))]
)
def test_every_answer_is_exact_and_nothing_starves_or_leaks(part, caplog):
    caplog.set_level(logging.CRITICAL, "spectre")
    accepted = finished = 0
    for seed in range(part, SCHEDULES, PARTS):
        try:
            more_accepted, more_finished = play(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        accepted, finished = accepted + more_accepted, finished + more_finished
    assert accepted > finished > SCHEDULES / PARTS  # so that the schedules did speculate
