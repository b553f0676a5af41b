"""Prometheus metrics. Labels come from the repository and from Berth, never from a request."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from berth.engine.trace import Trace
from berth.errors import BerthError, ClientLeftError
from berth.repository.layout import Reference
from berth.tasks import AnyTask
from berth.tasks.classification import Classification
from berth.tasks.entities import Entities

_access = logging.getLogger("berth.access")

_VERSION = ("model", "version")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_POWERS_OF_TWO = tuple(2**power for power in range(15))
_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class _ReadCounter(Collector):
    """A counter that is read from a function. The library can do that only for a gauge."""

    def __init__(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._name, self._meaning, self._read = name, meaning, read

    def collect(self) -> list[CounterMetricFamily]:
        return [CounterMetricFamily(self._name, self._meaning, self._read())]


class _Release(Collector):
    def __init__(self, read: Callable[[], Iterable[tuple[Reference, str, float]]]) -> None:
        self._read = read

    def collect(self) -> list[GaugeMetricFamily]:
        meaning = (
            "A version's share of its model's requests. The role is live, canary, shadow or pinned."
        )
        family = GaugeMetricFamily("berth_release", meaning, labels=[*_VERSION, "role"])
        for model, role, share in self._read():
            family.add_metric([model.name, str(model.version), role], share)
        return [family]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        # Each gives a function from label values to a series, cached because `labels` is slow.
        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(
                Counter(f"berth_{name}", meaning, [*_VERSION, *labels], registry=registry).labels
            )

        def histogram(
            name: str, meaning: str, buckets: Sequence[float] = _SECONDS
        ) -> Callable[..., Histogram]:
            return cache(
                Histogram(
                    f"berth_{name}", meaning, _VERSION, registry=registry, buckets=buckets
                ).labels
            )

        self._requests = counter(
            "requests",
            (
                "Finished requests. The code is ok, cancelled, or the error's code. A label "
                "that was not yet known is empty."
            ),
            "task",
            "code",
        )
        self._key_requests = counter(
            "key_requests",
            "Finished requests, by the name of their API key. Only with --api-key-file.",
            "key",
            "code",
        )
        self._request_seconds = histogram("request_seconds", "Time to answer a request.")
        self._tokenize_seconds = histogram("tokenize_seconds", "Time to tokenize a request.")
        self._queue_seconds = histogram(
            "queue_seconds", "Time that a request waited in the queue before it started to run."
        )
        self._inference_seconds = histogram("inference_seconds", "Time to run a batch.")
        self._decode_seconds = histogram("decode_seconds", "Time to decode a batch's outputs.")
        self._batch_rows = histogram(
            "batch_rows",
            "Sequences in a batch. A long text has one for each window.",
            _POWERS_OF_TWO[:9],
        )
        self._batch_tokens = histogram("batch_tokens", "Tokens in a batch.", _POWERS_OF_TWO[3:])
        self._truncated = counter("truncated_inputs", "Inputs that were truncated.")
        self._margin_checks = counter(
            "margin_checks", "Inputs that ran in int8, on a model exported with --recheck."
        )
        self._rechecks = counter("rechecks", "Close calls that --recheck ran again in fp32.")
        self._predictions = counter(
            "predictions",
            (
                "Predictions by label: a classifier's best label, or an entity's label. A "
                "shift shows drift."
            ),
            "label",
        )
        self._confidence = histogram(
            "confidence", "Confidence of a classifier's best label, or of an entity.", _CONFIDENCES
        )
        self._thresholded = counter(
            "thresholded_results",
            "Single-label results that had a threshold, whether or not they reached it.",
        )
        self._unsure = counter(
            "unsure_results", "Results that were unsure, because they were below their threshold."
        )
        self._captured = counter(
            "captured_inputs",
            "Inputs chosen for --capture. The outcome is written or dropped.",
            "outcome",
        )
        self._loads = counter("model_loads", "Times that a version was loaded into memory.")
        self._unloads = counter("model_unloads", "Times that a version was unloaded from memory.")
        self._load_seconds = histogram("model_load_seconds", "Time to load and verify a version.")
        self._shadowed = counter(
            "shadow_inputs",
            "Inputs offered to a shadow. The outcome is agreed, differed, failed or skipped.",
            "outcome",
        )

    def release(self, read: Callable[[], Iterable[tuple[Reference, str, float]]]) -> None:
        """Registers `berth_release`. `read` gives each serving version, its role and its share."""
        self.registry.register(_Release(read))

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"berth_{name}", meaning, registry=self.registry).set_function(read)

    def counter(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self.registry.register(_ReadCounter(f"berth_{name}", meaning, read))

    @contextmanager
    def counting(self, trace: Trace) -> Iterator[None]:
        """Counts a request and times it, however it ends."""
        code = BerthError.code
        try:
            yield
            code = "ok"
            self._request_seconds(trace.model, trace.version).observe(trace.elapsed)
            self._tokenize_seconds(trace.model, trace.version).observe(trace.tokenize)
            self._queue_seconds(trace.model, trace.version).observe(trace.queue)
        except BerthError as error:
            code = error.code
            raise
        except asyncio.CancelledError:
            code = ClientLeftError.code
            raise
        finally:
            self.count(trace, code)

    def count(self, trace: Trace, code: str) -> None:
        self._requests(trace.model, trace.version, trace.task, code).inc()
        if trace.key_name:
            self._key_requests(trace.model, trace.version, trace.key_name, code).inc()
        if _access.isEnabledFor(logging.DEBUG):
            ms = round(trace.elapsed * 1000, 1)
            version = int(trace.version) if trace.version else None
            fields = {"model": trace.model, "version": version, "task": trace.task, "code": code}
            extra = {**fields, "ms": ms, "request_id": trace.request_id}
            caller = ""
            if trace.key_name:
                extra["key"], caller = trace.key_name, f" for {trace.key_name}"
            model = Reference(trace.model, version)
            _access.info("%s %s %s %s ms%s", code, model, trace.task, ms, caller, extra=extra)

    def expect_loads(self, model: Reference) -> None:
        """Starts a version's series at 0, since `rate()` misses the first value of a series."""
        for series in (self._loads, self._unloads, self._load_seconds):
            series(model.name, model.version)

    def observe_load(self, model: Reference, seconds: float) -> None:
        self._loads(model.name, model.version).inc()
        self._load_seconds(model.name, model.version).observe(seconds)

    def count_unload(self, model: Reference) -> None:
        self._unloads(model.name, model.version).inc()

    def count_shadowed(self, model: Reference, outcome: str, inputs: int) -> None:
        self._shadowed(model.name, model.version, outcome).inc(inputs)

    def count_captured(self, model: Reference, outcome: str, inputs: int) -> None:
        self._captured(model.name, model.version, outcome).inc(inputs)

    def observe_batch(self, model: Reference, rows: int, tokens: int, seconds: float) -> None:
        self._batch_rows(model.name, model.version).observe(rows)
        self._batch_tokens(model.name, model.version).observe(tokens)
        self._inference_seconds(model.name, model.version).observe(seconds)

    def observe_decoding(self, model: Reference, seconds: float) -> None:
        self._decode_seconds(model.name, model.version).observe(seconds)

    def count_rechecks(self, model: Reference, checked: int, close: int) -> None:
        self._margin_checks(model.name, model.version).inc(checked)
        self._rechecks(model.name, model.version).inc(close)

    def observe_results(
        self, model: Reference, task: AnyTask, results: Sequence[Mapping[str, Any]]
    ) -> None:
        if truncated := sum([result["truncated"] for result in results]):
            self._truncated(model.name, model.version).inc(truncated)
        verdicts = [result["unsure"] for result in results if "unsure" in result]
        if verdicts and task.reports_confidences:
            self._thresholded(model.name, model.version).inc(len(verdicts))
            self._unsure(model.name, model.version).inc(sum(verdicts))
        if predictions := _predictions(task, results):
            observe = self._confidence(model.name, model.version).observe
            by_label: dict[str, int] = {}
            for prediction in predictions:
                by_label[prediction["label"]] = by_label.get(prediction["label"], 0) + 1
                observe(prediction["confidence"])
            for label, count in by_label.items():
                self._predictions(model.name, model.version, label).inc(count)


def _predictions(task: AnyTask, results: Sequence[Any]) -> Sequence[Any]:
    """The parts of the results that have a confidence and one of the model's own labels.

    A zero-shot label comes from a request, and a subclass's scores may be raw logits.
    """
    if type(task) is Entities:
        return [entity for result in results for entity in result["entities"]]
    return results if type(task) is Classification else ()
