"""Starts, freezes, stops and kills each peer of a link at every stage of the other's life.

Run as `python -m tests.support.link_faults SEED FOLDER PORT`. It is a program of its own because
it forks hundreds of peers, which is quick and safe only in a small process with no threads.
"""

import itertools
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

from spectre.link.keys import make_keys
from tests.support.link_peers import FORK, PATIENCE_SECONDS, Drafter, Peer, Target

STAGES = ("absent", "loading", "serving", "frozen", "stopping")
FAULTS = ("start", "freeze", "stop", "kill")
ACTIONS = (*FAULTS, "start", "serve", "thaw")
RANDOM_ACTIONS = 6  # for each pair
# ZeroMQ has work on timers. Heartbeats every 2 s would abort a process at their second beat.
DWELL_SECONDS = 4.5


class Pair(NamedTuple):
    drafter: Drafter
    target: Target
    bystander: Peer  # which of the two is at `stage` when the other has the `fault`
    stage: str
    victim: Peer
    fault: str


def make_pairs(rng, folder, port):
    cases = itertools.product((make_keys(folder, ["one"]), [None, None]), (0, 1), STAGES, FAULTS)
    for index, (keys, side, stage, fault) in enumerate(cases, 1):
        # Connections come from 127.0.0.1, so none can take a drafter's port while it is down.
        address = rng.choice([f"tcp://127.0.1.{index}:{port}", f"ipc://{folder}/{index}"])
        case = f"({address}, keys: {bool(keys[0])}, {fault} while peer {side} is {stage})"
        peers = (
            Drafter(f"The drafter {case}", address, keys[0]),
            Target(f"The target {case}", address, keys[1]),
        )
        yield Pair(*peers, peers[side], stage, peers[1 - side], fault)


def wait_for(pair, condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition(pair.target):
        pair.drafter.check_alive()
        pair.target.check_alive()
        assert time.monotonic() < deadline, f"{pair.target.name} never {what}"
        time.sleep(0.01)


def apply_faults(pairs):
    for pair in pairs:
        if pair.stage != "absent":
            pair.bystander.start()
        if pair.stage != "loading":
            pair.bystander.serve()
        if pair.fault != "start":
            pair.victim.start()
            pair.victim.serve()
    for pair in pairs:
        if pair.stage != "absent" and pair.fault != "start":
            wait_for(pair, lambda target: target.flooded.value, "connected")
    for pair in pairs:
        if pair.stage == "frozen":
            pair.bystander.freeze()
        elif pair.stage == "stopping":
            pair.bystander.stop()
        getattr(pair.victim, pair.fault)()


def apply_random_actions(pairs, rng):
    """A few come close together, so that some fall within a handshake or a shutdown."""
    for pair in pairs:
        for _ in range(RANDOM_ACTIONS):
            getattr(rng.choice([pair.drafter, pair.target]), rng.choice(ACTIONS))()
            time.sleep(rng.uniform(0, 0.005))


def check_recovery(pairs, session):
    for pair in pairs:
        pair.target.wanted.value = session
        for peer in (pair.drafter, pair.target):
            peer.thaw()
            peer.start()
            peer.serve()
    for pair in pairs:
        wait_for(pair, lambda target: target.answered.value == session, "got a reply")


def main(seed, folder, port):
    rng = random.Random(seed)
    pairs = list(make_pairs(rng, Path(folder), port))
    peers = [peer for pair in pairs for peer in (pair.drafter, pair.target)]
    try:
        apply_faults(pairs)
        time.sleep(DWELL_SECONDS)
        check_recovery(pairs, 1)
        apply_random_actions(pairs, rng)
        check_recovery(pairs, 2)
        for peer in peers:
            peer.stop()
        for peer in peers:
            peer.wait()
    finally:
        for process in FORK.active_children():
            process.kill()
    print(len(pairs), "pairs recovered")


if __name__ == "__main__":
    main(*sys.argv[1:])
