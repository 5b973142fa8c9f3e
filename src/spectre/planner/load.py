"""The traffic of a simulated fleet."""

from dataclasses import dataclass

from spectre.settings import PolicyName


@dataclass(frozen=True)
class Load:
    concurrency: int = 32  # of each target
    prompt: int = 384
    answer: int = 256
    native_rate: float = 0.0  # requests a second to the drafter, with the same lengths
    round_trip: float = 0.0002
    policy: PolicyName = "auto"
    depth: int | None = None
