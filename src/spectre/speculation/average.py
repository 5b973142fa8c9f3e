"""A running average."""

# How many samples an average remembers. Eight follow a change within a fraction of a second, and
# still smooth out one odd round.
MEMORY = 8
# One stall says little about the next wait, so a time counts for at most this many times the mean,
# plus what the operating system may take to wake a process.
STALL_FACTOR = 4
WAKE_UP_SECONDS = 0.004


class Average:
    """`mean` is 0 until the first sample."""

    def __init__(self, memory: int = MEMORY) -> None:
        self._memory = memory
        self.mean, self.samples = 0.0, 0

    def add(self, value: float) -> None:
        self.samples += 1
        self.mean += (value - self.mean) / min(self.samples, self._memory)

    def add_time(self, seconds: float) -> None:
        most = STALL_FACTOR * self.mean + WAKE_UP_SECONDS
        self.add(min(seconds, most) if self.samples else seconds)

    def discount(self) -> None:
        """From now on, all that it has seen counts as one sample."""
        self.samples = min(self.samples, 1)
