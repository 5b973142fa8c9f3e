"""Metrics on what the policy chose, and why."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from spectre.speculation.journal import PolicyChoices


def choice_metrics(policy: str, choices: PolicyChoices, prefix: str) -> Iterator[Metric]:
    named = GaugeMetricFamily(prefix + "policy_name", "1 for the policy.", labels=["policy"])
    if policy:
        named.add_metric([policy], 1)
    yield named
    plan = GaugeMetricFamily(
        prefix + "policy_plan", "1 for the plan in force.", labels=["plan", "reason"]
    )
    if choices.plan:
        plan.add_metric([choices.plan, choices.reason], 1)
    yield plan
    for name, label, meaning, values in (
        ("policy_choice", "of", "What the plan asks for.", choices.chosen),
        ("policy_expected_speedup", "plan", "Over plain decoding.", choices.speedups),
        ("policy_estimate", "of", "What the plans are worked out from.", choices.estimates),
    ):
        family = GaugeMetricFamily(prefix + name, meaning, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        yield family
