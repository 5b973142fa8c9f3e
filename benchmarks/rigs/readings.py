"""What a server says of itself over one measurement, which shows what bounds its speed."""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rigs.servers import Server

PLAN_GAUGES = "policy_choice", "policy_estimate", "policy_expected_speedup"


class Readings:
    """Takes the pages when a measurement starts and ends, and parses them only afterwards."""

    def __init__(self, server: Server, prefix: str, *, has_rounds: bool, own_drafter: bool) -> None:
        self._server, self._prefix, self._has_rounds = server, prefix, has_rounds
        self._own_drafter = own_drafter
        self._pages: list[str] = []
        self._rounds = b""

    def start(self) -> None:
        self._pages = [self._server.http.get("/metrics").text]

    def stop(self) -> None:
        """Call it before the load ends, while the plan is still the one that was measured."""
        self._pages.append(self._server.http.get("/metrics").text)
        if self._has_rounds:
            self._rounds = self._server.http.get("/rounds").content

    def _samples(self, page: str) -> dict[str, Counter[str]]:
        """Each metric's values, by their labels other than those that name the server."""
        samples: dict[str, Counter[str]] = defaultdict(Counter)
        for family in text_string_to_metric_families(page):
            for name, labels, value, *_ in family.samples:
                prefix, _, short = name.partition(":")
                if prefix == self._prefix:
                    own = (labels[key] for key in ("of", "plan", "reason", "mode") if key in labels)
                    samples[short]["/".join(own)] += value
        return samples

    def line(self) -> str:
        before, after = map(self._samples, self._pages)
        gained = defaultdict(Counter, {name: after[name] - before[name] for name in list(after)})
        parts = [f"plan {name}" for name in +after["policy_plan"]]
        parts += (_listed(after[name]) for name in PLAN_GAUGES if after[name])
        if rounds := gained["spec_decode_num_drafts_total"].total():
            accepted, verified = (
                gained[f"spec_decode_num_{name}_tokens_total"].total() / rounds
                for name in ("accepted", "draft")
            )
            parts.append(f"acceptance length {1 + accepted:.2f} with {verified:.2f} drafts")
            if request_rounds := gained["request_rounds_total"].total():
                parts.append(f"{rounds / request_rounds:.0%} of requests' rounds had drafts")
        if steps := gained["rounds_total"]:
            parts.append(f"rounds: {_listed(steps)}")
            if self._rounds:
                latest = json.loads(self._rounds)["rounds"][-int(steps.total()) :]
                parts.append(_device_time(latest, own_drafter=self._own_drafter))
        return "; ".join(parts)


def _listed(values: dict[str, float]) -> str:
    return ", ".join(
        f"{name.removesuffix('_seconds')} {1000 * value:.2f} ms"
        if name.endswith("_seconds")
        else f"{name} {round(value, 2):g}"
        for name, value in values.items()
    )


def _device_time(rounds: list[dict[str, Any]], *, own_drafter: bool) -> str:
    """The time between two rounds' ends, less the second's own, is time that the device idled."""
    parts = []
    for name, with_prefill in ("decoding", False), ("with a prefill", True):
        pairs = [each for each in pairwise(rounds) if bool(each[1].get("prefill")) == with_prefill]
        if pairs:
            elapsed = sum(later["ended"] - earlier["ended"] for earlier, later in pairs)
            busy = sum(later.get("seconds", 0) for _, later in pairs)
            if own_drafter:  # its time is on the same device
                busy += sum(later.get("repair", 0) for _, later in pairs)
            mean = f"{len(pairs)} rounds of {1000 * elapsed / len(pairs):.2f} ms"
            parts.append(f"{name}, {mean}, {1 - busy / elapsed:.1%} idle")
    return "; ".join(parts)
