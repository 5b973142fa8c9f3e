"""A made-up pair for the planner: a roofline, and agreement that comes in runs."""

import numpy as np

from spectre.planner.profile import Profile, StepTimes

SIZES = [1, 4, 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048]


def profile(verify=0.02, step=0.001, agreement=None):
    rng = np.random.default_rng(0)
    ease = np.repeat(rng.choice([0.15, 0.5, 1.0], 40), 50)
    confidence = rng.random(len(ease)) ** (ease / 2)
    agrees = rng.random(len(ease)) < (confidence if agreement is None else agreement)
    rank = np.where(agrees, 0, rng.choice([1, 1, 2, 9], len(ease)) if agreement is None else 9)
    target = StepTimes({size: verify * max(1, size / 128) for size in SIZES}, host=0.0003)
    drafter = StepTimes({size: step * (1 + size / 400) for size in SIZES}, host=0.0001)
    return Profile(1, "made up", 64, target, drafter, rank.tolist(), confidence.tolist())
