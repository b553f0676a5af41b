"""TEI's routes under `berth tei`, where the server has one model and behaves as TEI's router."""

from dataclasses import replace
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry

from berth.errors import (
    BerthError,
    InvalidRequestError,
    LimitExceededError,
    OverloadedError,
    WrongTaskError,
)
from berth.protocols.compat.calls import CompatCall, Translate, handler
from berth.protocols.http import Endpoint, Handler, HttpRequest, HttpResponse, Purpose
from berth.protocols.tei import endpoints, handlers, schema
from berth.protocols.tei.metrics import TeiMetrics, exposed
from berth.protocols.tei.options import RouterOptions
from berth.tasks.base import validate

_OVERFLOW_KEYS = ("truncate", "truncation", "overflow")


class BatchSizeError(LimitExceededError):
    """More inputs than `--max-client-batch-size`."""


# The values of `err` in `te_request_failure`. The first that fits counts.
_FAILURES: dict[type[BerthError], str] = {
    BatchSizeError: "batch_size",
    LimitExceededError: "tokenization",
    WrongTaskError: "model_type",
    InvalidRequestError: "validation",
    OverloadedError: "overloaded",
    BerthError: "inference",
}


class Standalone:
    """Adds the router's defaults, limits and metrics to TEI's routes."""

    def __init__(self, options: RouterOptions, registry: CollectorRegistry) -> None:
        self._options, self._metrics = options, TeiMetrics(registry)
        self._unit = "predict" if options.is_classifier else "embed"
        self._in_progress = 0

    def in_place_of_teis(self, api: list[Endpoint]) -> list[Endpoint]:
        """The endpoints of `berth serve`, with the router's in place of any on the same path."""
        own = self._endpoints(next(endpoint for endpoint in api if endpoint.path == "/metrics"))
        paths = {endpoint.path for endpoint in own}
        return [*own, *(e for e in api if e.tag != "TEI" and e.path not in paths)]

    def _endpoints(self, metrics: Endpoint) -> list[Endpoint]:
        options = self._options
        info = {
            "served_model_name": options.served_model_name,
            "max_concurrent_requests": options.max_concurrent_requests,
            "max_client_batch_size": options.max_client_batch_size,
            "auto_truncate": options.auto_truncate,
        }
        root = {own.path: own for own in endpoints.at_root(info, self._around)}
        embed_all = replace(
            root["/embed_all"],
            handler=handler(self._around(self._embed_all)),
            summary="A vector for each token",
            request_type=schema.TeiSparseRequest,
            reply_type=list[list[list[float]]],
            is_supported=True,
        )
        vertex = replace(
            root["/"],
            path="/vertex",
            handler=handler(self._vertex),
            summary="Several requests to /, as Vertex AI sends them",
            request_type=schema.TeiVertexRequest,
            reply_type=schema.TeiVertexReply,
        )
        return [
            *(root | {"/embed_all": embed_all}).values(),
            vertex,
            replace(root["/embeddings"], path="/v1/embeddings"),
            replace(root["/health"], path="/"),
            # TEI's scrapers and autoscalers send no API key.
            replace(metrics, handler=partial(_scrape, metrics.handler), purpose=Purpose.HEALTH),
        ]

    def _around(self, translate: Translate) -> Translate:
        async def answer(call: CompatCall) -> object:
            try:
                size = self._prepare(call)
                if translate in (handlers.tokenize, handlers.decode):
                    return await translate(call)
                reply = await self._run(translate, call, size)
            except BerthError as error:
                kind = next(name for own, name in _FAILURES.items() if isinstance(error, own))
                self._metrics.count("te_request_failure", err=kind)
                raise
            if translate is handlers.embeddings and isinstance(reply, dict):
                reply["model"] = self._options.served_model_name
            return reply

        return answer

    def _prepare(self, call: CompatCall) -> int | None:
        """Adds the flags' defaults, and returns the size of the request if it is a batch."""
        options = self._options
        call.path_params = {"name": options.name}
        call.body["model"] = None  # TEI takes any name.
        call.defaults = {"prompt": options.default_prompt}
        if not options.auto_truncate and all(call.body.get(key) is None for key in _OVERFLOW_KEYS):
            call.body["truncate"] = False
        size = _batch_size(call.body, has_pairs=options.is_classifier)
        if (size or 0) > (limit := options.max_client_batch_size):
            raise BatchSizeError(
                f"batch size {size} > maximum allowed batch size {limit} (--max-client-batch-size)"
            )
        return size

    async def _run(self, translate: Translate, call: CompatCall, size: int | None) -> object:
        metrics, inputs = self._metrics, size or 1
        method = "single" if size is None else "batch"
        metrics.count("te_request_count", method=method)
        limit = self._options.max_concurrent_requests
        if self._in_progress and self._in_progress + inputs > limit:
            raise OverloadedError(
                f"Model is overloaded: at most {limit} inputs may be in progress "
                "(--max-concurrent-requests)",
                1,
            )
        metrics.count(f"te_{self._unit}_count", inputs)
        self._in_progress += inputs
        try:
            reply = await translate(call)
        finally:
            self._in_progress -= inputs
        trace = call.trace
        seconds = trace.elapsed, trace.tokenize, trace.queue, trace.inference
        metrics.count("te_request_success", method=method)
        metrics.count(f"te_{self._unit}_success", inputs)
        metrics.observe_times("request", seconds, 1)
        metrics.observe_times(self._unit, seconds, inputs)
        for prepared in call.prepared:
            for length in prepared.longest().values():
                metrics.observe_length(length)
        return reply

    async def _embed_all(self, call: CompatCall) -> object:
        return await handlers.token_vectors(call, self._options.unpooled)

    async def _vertex(self, call: CompatCall) -> object:
        instances = validate(schema.TeiVertexRequest, call.body).instances
        if len(instances) > (limit := call.engine.settings.limits.max_inputs):
            raise LimitExceededError(f"over the limit of {limit}", field="instances")
        predictions = []
        for instance in instances:
            own = CompatCall(call.engine, call.trace, {}, instance, call.in_use)
            predictions.append(await self._around(endpoints.by_model)(own))
            call.results += own.results
            call.truncated += own.truncated
        return schema.TeiVertexReply(predictions=predictions)


def _batch_size(body: dict[str, Any], *, has_pairs: bool) -> int | None:
    """The inputs in a request that has not been validated yet, or None for a single input."""
    given = (body.get(key) for key in ("inputs", "input", "texts", "ids"))
    inputs = next(filter(None, given), None)
    if isinstance(inputs, dict):
        inputs = inputs.get("sentences")
    if not (isinstance(inputs, list) and inputs) or isinstance(inputs[0], int):
        return None
    is_one_pair = has_pairs and "inputs" in body and isinstance(inputs[0], str)
    return None if is_one_pair and len(inputs) <= 2 else len(inputs)


async def _scrape(berths: Handler, request: HttpRequest) -> HttpResponse:
    """Berth's own metrics name labels and API keys, so only `te_*` are shown without a key."""
    response = await berths(request)
    return replace(response, body=exposed(response.body, with_berths=request.is_authorized))
