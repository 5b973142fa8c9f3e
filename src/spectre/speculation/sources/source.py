"""The seam between the round and whatever drafts for it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from spectre.protocol import messages as wire
from spectre.protocol.packing import Replies
from spectre.speculation.policy.estimates import SourceEstimates
from spectre.speculation.sources.patience import Patience


class News(NamedTuple):
    """What a source has to say."""

    replies: list[Replies]
    seconds: float = 0.0  # that it worked on those replies
    ended: list[wire.Ended] = []


class Source(ABC):
    """Gives tokens, with a raw score each, for the sessions that it is asked about.

    The speculator counts what those scores are worth and what asking costs, in `estimates`. No call
    may block: a source that needs time answers through a later `take_news`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.estimates = SourceEstimates()
        self.patience = Patience()

    @abstractmethod
    def window(self, now: float, sessions: int) -> int:
        """The most tokens of one more session, beside so many open ones. 0 if it takes none."""

    @abstractmethod
    def ask(self, round_id: int, asks: list[wire.Ask]) -> None:
        """Each ask brings a session up to date, and may want drafts. docs/protocol.md has more."""

    @abstractmethod
    def close(self, session: int) -> None: ...

    @abstractmethod
    def take_news(self, awaited: Mapping[int, int]) -> list[News]:
        """Only replies to the `awaited` rounds matter. Each comes with its number of sessions."""

    # A source that lives in the target's process, and cannot fail, needs none of the rest.

    @property
    def usable(self) -> bool:
        """False takes its sessions away."""
        return True

    @property
    def trusted(self) -> bool:
        """False while its sessions only test whether it is back, and give no drafts."""
        return True

    @property
    def idle(self) -> bool:
        """Whether it has no users of its own, so that jobs may take all of its time."""
        return False

    @property
    def load(self) -> float:
        """How full it says it is, from 0 to 1."""
        return 0.0

    @property
    def stops_early(self) -> bool:
        """Whether it heeds `Ask.least`."""
        return False

    def has_noise(self, name: str) -> bool:
        """Whether it can sample with the noise of that name. Every source has Spectre's own."""
        return not name

    def receive(self, frame: bytes, now: float) -> None:  # noqa: B027
        """Bytes have come for it."""

    def outgoing(self) -> list[wire.ToDrafter]:
        return []

    def tick(self, now: float) -> None:  # noqa: B027
        """Time has passed."""

    def expect_verdict(self, seconds: float) -> None:  # noqa: B027
        """A step has begun, and repairs may be asked for when it ends."""

    def answered(self, *, on_time: bool, drafts: bool) -> None:  # noqa: B027
        """It has replied to an ask, which did or did not want `drafts`."""

    def lost_session(self, cause: str, sessions: int, now: float) -> None:  # noqa: B027
        """It has ended a session that was in use, and has `sessions` left."""

    def round_passed(self, now: float, *, overdue: bool) -> None:  # noqa: B027
        """A round has been launched, perhaps while it still owed a reply."""
