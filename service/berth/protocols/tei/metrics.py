"""TEI's `te_*` metrics, with its names, labels and buckets, for dashboards and autoscalers."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

_SECONDS = list(accumulate([1.5] * 35, lambda bound, factor: bound * factor, initial=0.00001))[1:]
_TOKENS = [2.0**power for power in range(20)]
_STAGES = {
    "duration": "Seconds to answer",
    "tokenization_duration": "Seconds to tokenize",
    "queue_duration": "Seconds in the queue for",
    "inference_duration": "Seconds to run",
}
_UNITS = {"request": "a request", "embed": "a text to embed", "predict": "a text to classify"}
_MEANINGS = {
    "te_request_count": "Requests received.",
    "te_request_success": "Requests answered.",
    "te_request_failure": "Requests refused or failed.",
    "te_request_input_length": "Tokens in an input.",
    "te_embed_count": "Texts to embed.",
    "te_embed_success": "Texts embedded.",
    "te_predict_count": "Texts to classify or rank.",
    "te_predict_success": "Texts classified or ranked.",
    **{f"te_{u}_{s}": f"{_STAGES[s]} {_UNITS[u]}." for u in _UNITS for s in _STAGES},
}
# The engine measures these already.
_BATCH_METRICS = {
    "berth_batch_rows": "te_batch_next_size",
    "berth_batch_tokens": "te_batch_next_tokens",
}
_ENDS = ("bucket", "count", "sum")
_QUEUE = "berth_queue_rows"
_COUNTER_COMMENT = re.compile(rb"^(# \w+ te_\w+)_total ", re.MULTILINE)
_OWN_LINE = re.compile(rb"^(?:# \w+ )?te_.*\n", re.MULTILINE)


class _Histogram:
    """prometheus_client's own cannot count one observation for each input of a batch."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, name: str) -> Metric:
        bounds = [*(f"{b:.0f}" if b.is_integer() else repr(b) for b in self._bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, _MEANINGS[name], buckets, self._sum)


class TeiMetrics(Collector):
    """Only the event loop records. As in TEI, a series appears when it is first used."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._counts: Counter[tuple[str, tuple[tuple[str, str], ...]]] = Counter()
        self._histograms: dict[str, _Histogram] = {}
        registry.register(self)

    def count(self, name: str, amount: int = 1, **labels: str) -> None:
        self._counts[name, tuple(labels.items())] += amount

    def observe_times(self, unit: str, seconds: Sequence[float], times: int) -> None:
        """`seconds` are the total, and then the time to tokenize, to wait and to run."""
        for stage, spent in zip(_STAGES, seconds, strict=True):
            self._histogram(f"te_{unit}_{stage}", _SECONDS).observe(spent, times)

    def observe_length(self, tokens: int) -> None:
        self._histogram("te_request_input_length", _TOKENS).observe(tokens)

    def _histogram(self, name: str, bounds: Sequence[float]) -> _Histogram:
        if name not in self._histograms:
            self._histograms[name] = _Histogram(bounds)
        return self._histograms[name]

    def collect(self) -> Iterator[Metric]:
        counters: dict[str, Metric] = {}
        for (name, labels), count in self._counts.copy().items():
            family = counters.setdefault(name, Metric(name, _MEANINGS[name], "counter"))
            family.add_sample(name, dict(labels), count)  # With no `_total`, as TEI names it.
        yield from counters.values()
        yield from (own.family(name) for name, own in self._histograms.copy().items())
        wanted = [_QUEUE, *(f"{name}_{end}" for name in _BATCH_METRICS for end in _ENDS)]
        for family in self._registry.restricted_registry(wanted).collect():
            if family.name == _QUEUE:
                yield GaugeMetricFamily("te_queue_size", "Inputs waiting.", family.samples[0].value)
            else:
                yield _without_labels(family, _BATCH_METRICS[family.name])


def _without_labels(histogram: Metric, name: str) -> Metric:
    """One histogram for all models, under another name."""
    totals: dict[tuple[str, str], float] = {}
    for sample in histogram.samples:
        key = sample.name.replace(histogram.name, name), sample.labels.get("le", "")
        totals[key] = totals.get(key, 0) + sample.value
    renamed = Metric(name, histogram.documentation, "histogram")
    for (sample_name, bound), total in totals.items():
        renamed.add_sample(sample_name, {"le": bound.removesuffix(".0")} if bound else {}, total)
    return renamed


def exposed(scrape: bytes, *, with_berths: bool) -> bytes:
    """A scrape as TEI writes it. prometheus_client adds `_total` to a counter's comments."""
    scrape = _COUNTER_COMMENT.sub(rb"\1 ", scrape)
    return scrape if with_berths else b"".join(_OWN_LINE.findall(scrape))
