"""What passes between the HTTP process and the engine's: commands in, one report a round out."""

from typing import Literal

import msgspec

from spectre.protocol.messages import Sampling
from spectre.settings import PolicyName
from spectre.speculation.arrays import Origin
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.journal import PolicyChoices, Round
from spectre.speculation.peers import PeerStats
from spectre.speculation.speculator import Speculator
from spectre.speculation.speedup import Speedup

Finish = Literal["stop", "length", "error"]
MAX_LOGPROBS = 20


class Penalties(msgspec.Struct, frozen=True):
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


class ThinkingBudget(msgspec.Struct, frozen=True):
    """A thought that is still open after so many of the answer's tokens is closed there."""

    tokens: int
    opener: str  # empty if the prompt has opened the thought
    closer: str
    closing: list[int]  # the closer's tokens
    # The text of each token that can be part of a tag, since a model may spell one in many ways.
    pieces: dict[int, str]


class Submit(msgspec.Struct, tag=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = msgspec.field(default_factory=Sampling)
    ignore_eos: bool = False
    logit_bias: dict[int, float] = {}
    grammar: str | None = None
    speculate: bool = True
    penalties: Penalties | None = None
    min_tokens: int = 0
    stop_tokens: list[int] = []
    logprobs: int | None = None  # how many of the likeliest tokens to score, beside the sample
    prompt_logprobs: int | None = None  # the same, beside each token of the prompt
    rank_prompt: bool = False  # whether the prompt's scores need their `rank`
    # The choices of one API request share a group, and groups take turns at admission.
    group: int | None = None
    thinking_budget: ThinkingBudget | None = None
    prediction: list[int] = []
    tenant: bytes = b""  # cached prefixes, grammars and earlier answers are shared only within one
    priority: int = 0  # lower runs first
    bad_words: list[list[int]] = []  # runs of tokens that the answer must not hold


class Abort(msgspec.Struct, tag=True):
    id: int
    # The length of an answer that its text has finished, as a stop string does. The engine may have
    # run past that end. None if the answer was given up.
    answer_tokens: int | None = None


class SetTerms(msgspec.Struct, tag=True):
    terms: Terms


class SetPolicy(msgspec.Struct, tag=True):
    policy: PolicyName
    depth: int | None


class ChangeDrafters(msgspec.Struct, tag=True):
    add: list[str]
    remove: list[str]


Command = Submit | Abort | SetTerms | SetPolicy | ChangeDrafters


class Score(msgspec.Struct, array_like=True, gc=False):
    """A token's logprob, and those of the likeliest tokens in its place."""

    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]
    rank: int = 0  # how many tokens are at least as likely as this one. 0 unless it was asked for


class Start(msgspec.Struct, array_like=True, gc=False):
    """Comes with a request's first token."""

    admitted_at: float  # on time.monotonic, which the two processes share
    cached: int
    scores: list[Score] = []  # of the prompt, from its second token


class Output(msgspec.Struct, array_like=True, gc=False):
    id: int
    tokens: list[int]
    accepted: int = 0  # how many of the first tokens were drafts
    finish: Finish | None = None
    error: str = ""
    drafted: int = 0
    scores: list[Score] | None = None
    start: Start | None = None
    received_at: float = 0.0  # set by the client
    origin: int = Origin.DRAFTER  # of its drafts


class Stats(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # The last two, for each `Origin`.
    drafted_by: list[int] = msgspec.field(default_factory=lambda: [0] * len(Origin))
    accepted_by: list[int] = msgspec.field(default_factory=lambda: [0] * len(Origin))
    request_rounds: int = 0
    rollbacks: int = 0
    rounds: dict[str, int] = {}
    borrowed_sessions: int = 0
    drafters: dict[str, bool] = {}
    drafter_stats: dict[str, PeerStats] = {}
    lending: bool | None = None  # on a server that lends, whether that is enabled
    target_stats: dict[str, PeerStats] = {}
    lent_sessions: int = 0
    lent_seconds: float = 0.0
    policy: str = ""
    choices: PolicyChoices = msgspec.field(default_factory=PolicyChoices)
    speedup: Speedup = msgspec.field(default_factory=Speedup)

    def count_drafts(self, origin: int, drafted: int, accepted: int) -> None:
        """Those of one request in one round."""
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        self.drafted_by[origin] += drafted
        self.accepted_by[origin] += accepted

    def follow(self, speculator: Speculator) -> None:
        """Takes over what the speculator counts."""
        self.rounds, self.rollbacks = dict(speculator.rounds), speculator.rollbacks
        self.borrowed_sessions = speculator.drafters.sessions.count
        self.policy, self.speedup = speculator.planning.policy_name, speculator.speedup
        self.choices = speculator.planning.plan.choices
        self.drafters = speculator.drafters_up()
        connections = speculator.drafters.connections
        self.drafter_stats = {name: each.stats for name, each in connections.items()}

    def follow_lender(self, lender: Lender) -> None:
        self.lending, self.lent_sessions = lender.terms.enabled, lender.session_count
        self.target_stats = lender.targets.stats


class Report(msgspec.Struct, tag=True):
    outputs: list[Output]
    stats: Stats
    rounds: list[Round] = []


class Ready(msgspec.Struct, tag=True):
    window: int
    vocab_size: int


class Failed(msgspec.Struct, tag=True):
    reason: str


Event = Report | Ready | Failed
