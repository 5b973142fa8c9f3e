"""Puts a server's metrics into words, for `spectre status` and for the server's own page.

It reads nothing but metrics, so it serves for a plugin and a bridge as for Spectre's engine.
"""

from collections import defaultdict
from collections.abc import Iterable

import msgspec
from prometheus_client.core import Metric

from spectre.errors import SetupError

UNKNOWN = "–"
_PLANS = {
    "wait": "waits for fresh drafts in each round",
    "ahead": "has drafts made during each verification",
    "rest": "has paused drafting",
    "lookup": "drafts only by lookups",
}
_REASONS = {
    "fastest": "that is the fastest way",
    "measuring": "it is still measuring a drafter",
    "no_drafter": "it has no drafter that is up",
    "dip": "that has paid until a moment ago",
    "awaiting_probe": "it has yet to time the drafter again",
    "low_agreement": "too few drafts are accepted",
    "busy_target": "the target is compute-bound at this batch size",
    "slow_drafter": "the drafter is too slow",
    "slow_link": "the link is too slow",
}


class Overview(msgspec.Struct):
    model: str
    facts: list[tuple[str, str]]  # each has a title and a text
    tables: list[list[list[str]]]  # the first row of each is its header


class _Samples:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name = defaultdict(list)
        for family in families:
            for sample in family.samples:
                self._by_name[sample.name].append(sample)
        # The prefix can be changed, and a plugin's page has its engine's metrics too.
        ours = [name for name in self._by_name if name.endswith((":rounds_total", ":bridge_up"))]
        if not ours:
            raise SetupError("its /metrics has none of Spectre's metrics")
        self._prefix = ours[0].partition(":")[0]

    @property
    def model(self) -> str:
        names = (each[0].labels.get("model_name") for each in self._by_name.values())
        return next(filter(None, names), "")

    def total(self, name: str, prefix: str = "") -> float | None:
        samples = self._by_name.get(f"{prefix or self._prefix}:{name}")
        return sum(each.value for each in samples) if samples else None

    def by(self, name: str, label: str) -> dict[str, float]:
        values: dict[str, float] = defaultdict(float)
        for sample in self._by_name.get(f"{self._prefix}:{name}", ()):
            values[sample.labels.get(label, "")] += sample.value
        return values

    def in_force(self, name: str) -> list[dict[str, str]]:
        """The labels of a gauge's samples that are not 0."""
        samples = self._by_name.get(f"{self._prefix}:{name}", ())
        return [defaultdict(str, each.labels) for each in samples if each.value]


def overview(families: Iterable[Metric]) -> Overview:
    samples = _Samples(families)
    facts = {
        "Requests": _requests(samples),
        "Speed-up": _speedup(samples),
        "Tokens": _shares(samples),
        "Policy": _policy(samples),
        "Forecast": _forecast(samples),
        "Lending": _lending(samples),
    }
    tables = [_peers(samples, "drafter", "borrows from"), _peers(samples, "target", "lends to")]
    shown = [(title, text) for title, text in facts.items() if text]
    return Overview(samples.model, shown, [table for table in tables if len(table) > 1])


def _requests(samples: _Samples) -> str:
    for prefix in "", "vllm":
        if (running := samples.total("num_requests_running", prefix)) is not None:
            waiting = samples.total("num_requests_waiting", prefix) or 0
            return f"{running:.0f} running, {waiting:.0f} waiting"
    return ""


def _speedup(samples: _Samples) -> str:
    if not (busy := samples.total("busy_seconds_total")):
        return ""
    recent, plain = (
        samples.total(name) or 0 for name in ("realised_speedup", "plain_seconds_total")
    )
    return f"{recent:.2f}× lately, {plain / busy:.2f}× since the start"


def _shares(samples: _Samples) -> str:
    if not (tokens := samples.total("generation_tokens_total")):
        return ""
    accepted = samples.by("source_accepted_tokens_total", "source")
    accepted["the model itself"] = tokens - sum(accepted.values())
    shares = [f"{count / tokens:.0%} from {source}" for source, count in accepted.items() if count]
    return ", ".join(shares)


def _policy(samples: _Samples) -> str:
    if not (policies := samples.in_force("policy_name")):
        return ""
    name = policies[0]["policy"]
    if not (plans := samples.in_force("policy_plan")):
        return name
    plan, reason = plans[0]["plan"], plans[0]["reason"]
    if reason == "no_drafter" and samples.total("drafter_up"):  # an idle server makes no new plan
        return f"{name} will plan for its drafter at the next request"
    return f"{name} {_PLANS.get(plan, plan)}, because {_REASONS.get(reason, reason)}"


def _forecast(samples: _Samples) -> str:
    known = samples.by("policy_estimate", "of")
    if not known["plain_step_seconds"]:
        return ""
    speedups = samples.by("policy_expected_speedup", "plan")
    times = ("plain_step_seconds", "draft_step_seconds", "round_trip_seconds")
    step, draft_step, round_trip = (_milliseconds(known[name]) for name in times)
    return (
        f"{max(speedups['wait'], speedups['ahead']):.2f}× while decoding, from an acceptance rate "
        f"of {known['agreement']:.0%}, a step of {step}, a draft step of {draft_step} and a round "
        f"trip of {round_trip}"
    )


def _lending(samples: _Samples) -> str:
    if (enabled := samples.total("lending_enabled")) is None:
        return ""
    return "on" if enabled else "stopped"


def _peers(samples: _Samples, role: str, title: str) -> list[list[str]]:
    sessions = samples.by(f"{role}_sessions", role)
    judged, accepted, replies, waited, lent = (
        samples.by(f"{role}_{name}_total", role)
        for name in ("judged_tokens", "accepted_tokens", "replies", "reply_seconds", "lent_seconds")
    )
    states = sorted((each[role], each["state"]) for each in samples.in_force(f"{role}_state"))
    return [[title, "state", "sessions", "accepted", "latency", "time lent"]] + [
        [
            name,
            state,
            f"{sessions[name]:.0f}",
            f"{accepted[name] / judged[name]:.0%}" if judged[name] else UNKNOWN,
            _milliseconds(waited[name] / replies[name]) if replies[name] else UNKNOWN,
            f"{lent[name]:,.1f} s",
        ]
        for name, state in states
    ]


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"
