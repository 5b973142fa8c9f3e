"""The engine's latest statistics, as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spectre.engine.commands import Stats
from spectre.metrics.choices import choice_metrics
from spectre.metrics.peers import peer_metrics
from spectre.speculation.arrays import Origin
from spectre.speculation.peers import PeerStats
from spectre.speculation.speedup import Speedup

PREFIX = "spectre:"
MODES = ("plain", "ordinary", "parallel", "lookup")
# Name, field of Stats, meaning.
COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Tokens of admitted prompts."),
    ("prefix_cache_queries", "prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    ("prompt_tokens_cached", "cached_tokens", "The same as prefix_cache_hits."),
    ("prefix_cache_hits", "cached_tokens", "Prompt tokens found in the prefix cache."),
    ("generation_tokens", "generated_tokens", "Tokens generated."),
    ("num_preemptions", "preemptions", "Requests put back to wait for KV memory."),
    ("spec_decode_num_drafts", "drafts", "Rounds of a request in which it verified drafts."),
    ("spec_decode_num_draft_tokens", "draft_tokens", "Draft tokens verified."),
    ("spec_decode_num_verified_tokens", "draft_tokens", "The same as num_draft_tokens."),
    ("spec_decode_num_accepted_tokens", "accepted_tokens", "Draft tokens accepted."),
    ("request_rounds", "request_rounds", "Rounds of a request after its first token."),
    ("rollbacks", "rollbacks", "Rounds of a request whose drafts made ahead were of no use."),
    ("lent_seconds", "lent_seconds", "Device time spent for targets."),
)
GAUGES = (
    ("num_requests_running", "running", "Requests that hold KV memory."),
    ("num_requests_waiting", "waiting", "Requests in the queue."),
    ("kv_cache_usage_perc", "kv_usage", "Share of the KV cache in use, from 0 to 1."),
    ("draft_sessions", "lent_sessions", "Sessions that this server holds for targets."),
    ("borrowed_sessions", "borrowed_sessions", "Sessions that drafters hold for this server."),
)


class StatsCollector(Collector):
    def __init__(self, latest: Callable[[], Stats]) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        stats = self._latest()
        for name, field, meaning in COUNTERS:
            yield CounterMetricFamily(PREFIX + name, meaning, getattr(stats, field))
        for name, field, meaning in GAUGES:
            yield GaugeMetricFamily(PREFIX + name, meaning, getattr(stats, field))
        rounds = CounterMetricFamily(PREFIX + "rounds", "Rounds, by how they ran.", labels=["mode"])
        for mode in MODES:
            rounds.add_metric([mode], stats.rounds.get(mode, 0))
        yield rounds
        for name, totals, meaning in (
            ("source_draft_tokens", stats.drafted_by, "Draft tokens verified, by their source."),
            ("source_accepted_tokens", stats.accepted_by, "Those that were accepted."),
        ):
            by_source = CounterMetricFamily(PREFIX + name, meaning, labels=["source"])
            for origin in Origin:
                by_source.add_metric([origin.name.lower()], totals[origin])
            yield by_source
        up = GaugeMetricFamily(PREFIX + "drafter_up", "1 if it can be used.", labels=["drafter"])
        for name, usable in stats.drafters.items():
            up.add_metric([name], usable)
        yield up
        yield from peer_metrics("drafter", stats.drafter_stats, PREFIX)
        yield from lending_metrics(stats.lending, stats.target_stats)
        yield from choice_metrics(stats.policy, stats.choices, PREFIX)
        yield from _speedup_metrics(stats.speedup)


def lending_metrics(enabled: bool | None, targets: Mapping[str, PeerStats]) -> Iterator[Metric]:
    """`enabled` is None on a server that does not lend, and then its gauge has no sample."""
    yield GaugeMetricFamily(PREFIX + "lending_enabled", "0 while it is stopped.", enabled)
    yield from peer_metrics("target", targets, PREFIX)


def _speedup_metrics(speedup: Speedup) -> Iterator[Metric]:
    for name, meaning, seconds in (
        ("busy_seconds", "Time in rounds, with their waits for drafts.", speedup.busy_seconds),
        ("plain_seconds", "What plain decoding would have taken instead.", speedup.plain_seconds),
    ):
        yield CounterMetricFamily(PREFIX + name, meaning, seconds)
    meaning = "Over plain decoding, in about the last minute of work."
    yield GaugeMetricFamily(PREFIX + "realised_speedup", meaning, speedup.recent)


class LabelledCollector(Collector):
    """Gives every metric the operator's prefix, and the labels that vLLM's dashboards select by."""

    def __init__(
        self, collectors: Sequence[Collector], prefix: str, labels: dict[str, str]
    ) -> None:
        self._collectors, self._prefix, self._labels = collectors, prefix, labels

    def _renamed(self, name: str) -> str:
        return f"{self._prefix}:{name.removeprefix(PREFIX)}"

    def collect(self) -> Iterator[Metric]:
        for collector in self._collectors:
            for family in collector.collect():
                renamed = Metric(self._renamed(family.name), family.documentation, family.type)
                for sample in family.samples:
                    # vLLM has no `_created` series, and they would double the page.
                    if not sample.name.endswith("_created"):
                        labels = self._labels | sample.labels
                        renamed.add_sample(self._renamed(sample.name), labels, sample.value)
                yield renamed
