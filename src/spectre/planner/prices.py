"""What a fleet earns for each GPU."""

import msgspec


class Prices(msgspec.Struct, frozen=True):
    """Dollars for a million output tokens, and the GPUs that each model takes."""

    target: float = 1.0
    drafter: float = 0.1
    target_gpus: float = 1
    drafter_gpus: float = 1

    def benefit(self, target_rate: float, native_rate: float, gpus: float) -> float:
        """Dollars in 1,000 s for each GPU, from rates in tokens a second."""
        return (target_rate * self.target + native_rate * self.drafter) / 1000 / gpus
