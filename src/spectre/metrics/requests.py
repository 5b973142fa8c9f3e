"""Metrics of single requests, with the names, meanings and buckets that vLLM gives them."""

import itertools
import time
from collections import Counter as Tally
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from spectre.engine.commands import Output, Submit
from spectre.metrics.stats import PREFIX

# fmt: off
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_BETWEEN_TOKENS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_PHASE = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
QUEUE_LIMITS = ("max_num_queued_reqs", "max_num_queued_tokens", "large_bodies")


class RequestMetrics(Collector):
    def __init__(self, window: int) -> None:
        self._registry = registry = CollectorRegistry()
        steps = (step * 10**power for power in itertools.count() for step in (1, 2, 5))
        sizes = list(itertools.takewhile(lambda size: size <= window, steps))

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _PHASE) -> Histogram:
            return Histogram(PREFIX + name, meaning, buckets=buckets, registry=registry)

        def counter(name: str, meaning: str, label: str, values: Sequence[str]) -> Counter:
            made = Counter(PREFIX + name, meaning, [label], registry=registry)
            for value in values:
                made.labels(value)
            return made

        self.first_token = histogram("time_to_first_token_seconds", "From arrival.", _FIRST_TOKEN)
        self.gap = histogram("inter_token_latency_seconds", "Between rounds.", _BETWEEN_TOKENS)
        self.per_token = histogram(
            "request_time_per_output_token_seconds", "Mean, after the first.", _BETWEEN_TOKENS
        )
        self.whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue = histogram("request_queue_time_seconds", "Waiting to be admitted.")
        self.prefill = histogram("request_prefill_time_seconds", "Admission to the first token.")
        self.decode = histogram("request_decode_time_seconds", "The first token to the last.")
        self.inference = histogram("request_inference_time_seconds", "Admission to the last token.")
        self.prompt = histogram("request_prompt_tokens", "Tokens of a prompt.", sizes)
        self.computed = histogram("request_prefill_kv_computed_tokens", "Those not cached.", sizes)
        self.answer = histogram("request_generation_tokens", "Tokens of an answer.", sizes)
        self.longest = histogram("request_max_num_generation_tokens", "The longest of n.", sizes)
        self.allowed = histogram("request_params_max_tokens", "The max_tokens in force.", sizes)
        self.n = histogram("request_params_n", "The n asked for.", (1, 2, 5, 10, 20))
        reasons = ("stop", "length", "abort", "error")
        self.finished = counter("request_success", "Requests ended.", "finished_reason", reasons)
        self.refused = counter("admission_rejections", "429s, by limit.", "reason", QUEUE_LIMITS)
        self._rounds: Tally[tuple[int, int]] = Tally()  # by drafts verified, and drafts accepted

    def count_round(self, verified: int, accepted: int) -> None:
        self._rounds[verified, accepted] += 1

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        deepest = max((drafted for drafted, _ in self._rounds), default=0)
        for column, what in enumerate(("verified", "accepted")):
            name = f"{PREFIX}spec_decode_num_{what}_tokens_per_pos"
            family = CounterMetricFamily(name, f"Drafts {what}, by depth.", labels=["position"])
            for position in range(deepest):
                total = sum(count for key, count in self._rounds.items() if key[column] > position)
                family.add_metric([str(position)], total)
            yield family


class ChoiceTimer:
    """Times one choice by when its outputs left the engine, however slowly they are read."""

    def __init__(self, metrics: RequestMetrics, arrived_at: float) -> None:
        self._metrics, self._arrived_at, self._cached = metrics, arrived_at, 0
        self._queued_at = self._admitted_at = self._first_at = self._last_at = time.monotonic()

    def record_output(self, output: Output) -> None:
        metrics, now = self._metrics, output.received_at
        if start := output.start:
            self._admitted_at, self._cached, self._first_at = start.admitted_at, start.cached, now
            metrics.first_token.observe(now - self._arrived_at)
        else:
            metrics.gap.observe(now - self._last_at)
        if output.drafted:
            metrics.count_round(output.drafted, output.accepted)
        self._last_at = now

    def record_finish(self, submit: Submit, tokens: int, finish: str) -> None:
        metrics, decoding = self._metrics, self._last_at - self._first_at
        metrics.finished.labels("length" if finish == "length" else "stop").inc()
        metrics.whole.observe(self._last_at - self._arrived_at)
        metrics.queue.observe(self._admitted_at - self._queued_at)
        metrics.prefill.observe(self._first_at - self._admitted_at)
        metrics.decode.observe(decoding)
        metrics.inference.observe(self._last_at - self._admitted_at)
        if tokens > 1:
            metrics.per_token.observe(decoding / (tokens - 1))
        metrics.prompt.observe(len(submit.prompt))
        metrics.computed.observe(len(submit.prompt) - self._cached)
        metrics.answer.observe(tokens)
        metrics.allowed.observe(submit.max_tokens)
