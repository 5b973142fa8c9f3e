"""Metrics on each drafter of a target, and on each target of a drafter."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from spectre.speculation.peers import PeerStats

# Name, field of PeerStats, meaning.
_COUNTERS = (
    ("judged_tokens", "judged", "Drafts that the target compared with its own tokens."),
    ("accepted_tokens", "accepted", "Those that were equal."),
    ("replies", "replies", "Replies to asks for drafts."),
    ("reply_seconds", "reply_seconds", "Time from those asks to their replies."),
    ("lent_seconds", "lent_seconds", "Time that the drafter spent for the target."),
)


def peer_metrics(role: str, peers: Mapping[str, PeerStats], prefix: str) -> Iterator[Metric]:
    """`role` is what the peers are, "drafter" or "target". It begins each name, and is a label."""
    start = f"{prefix}{role}_"
    states = GaugeMetricFamily(start + "state", "1 for its state.", labels=[role, "state"])
    sessions = GaugeMetricFamily(start + "sessions", "Sessions that are open.", labels=[role])
    for peer, stats in peers.items():
        states.add_metric([peer, stats.state], 1)
        sessions.add_metric([peer], stats.sessions)
    yield from (states, sessions)
    for name, field, meaning in _COUNTERS:
        family = CounterMetricFamily(start + name, meaning, labels=[role])
        for peer, stats in peers.items():
            family.add_metric([peer], getattr(stats, field))
        yield family
