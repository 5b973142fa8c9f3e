"""Puts Spectre's metrics on an engine's own /metrics page, which another process serves."""

from collections.abc import Hashable

from prometheus_client import Counter, Gauge
from prometheus_client.core import Metric

from spectre.engine.commands import Stats
from spectre.metrics.stats import PREFIX, StatsCollector
from spectre.speculation.drafter.targets import OTHERS

# The engine reports its own queue, cache and latencies.
SHOWN = (
    "borrowed_sessions", "busy_seconds", "drafter_", "generation_tokens", "plain_seconds",
    "policy_", "realised_speedup", "request_rounds", "rollbacks", "rounds", "source_",
    "spec_decode_",
)  # fmt: skip
# Replicas come and go, and their series stay. Any drafters after so many are added up as one.
MAX_NAMED_DRAFTERS = 256


class SharedMetrics:
    """Copies values to the files that prometheus_client keeps in PROMETHEUS_MULTIPROC_DIR."""

    def __init__(self, stats: Stats) -> None:
        self._collector = StatsCollector(lambda: stats)
        self._metrics: dict[str, Counter | Gauge] = {}
        self._named_drafters: set[str] = set()
        self._counts: dict[Hashable, float] = {}
        self._gauges: dict[Gauge, float] = {}

    def publish(self) -> None:
        # A series cannot be taken out of those files, so a gauge that has gone reads 0.
        counts: dict[Hashable, float] = {}
        gauges = dict.fromkeys(self._gauges, 0.0)
        for family in self._collector.collect():
            if not family.name.removeprefix(PREFIX).startswith(SHOWN):
                continue
            for sample in family.samples:
                series, value = self._series(family, sample.labels), sample.value
                if isinstance(series, Gauge):
                    gauges[series] = gauges.get(series, 0) + value
                    continue
                counts[key := (family.name, *sample.labels.values())] = value
                before = self._counts.get(key, 0)
                # A drafter that was removed and added again counts from 0.
                series.inc(value - before if value >= before else value)
        for gauge, value in gauges.items():
            if value != self._gauges.get(gauge):
                gauge.set(value)
        self._counts, self._gauges = counts, gauges

    def _series(self, family: Metric, labels: dict[str, str]) -> Counter | Gauge:
        if family.name not in self._metrics:
            about = family.name, family.documentation, list(labels)
            self._metrics[family.name] = (
                Counter(*about, registry=None)
                if family.type == "counter"
                else Gauge(*about, registry=None, multiprocess_mode="livemostrecent")
            )
        if drafter := labels.get("drafter"):
            if len(self._named_drafters) < MAX_NAMED_DRAFTERS:
                self._named_drafters.add(drafter)
            if drafter not in self._named_drafters:
                labels = labels | {"drafter": OTHERS}
        metric = self._metrics[family.name]
        return metric.labels(**labels) if labels else metric
