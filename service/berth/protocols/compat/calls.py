"""Translates a request in another service's shape, and passes it to the engine."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, model_validator

from berth.engine.engine import Engine, Reply
from berth.engine.model import LoadedModel
from berth.engine.trace import Trace
from berth.errors import InvalidRequestError, LimitExceededError, moved
from berth.protocols.bodies import written
from berth.protocols.compat import options
from berth.protocols.http import Handler, HttpRequest, HttpResponse, json_response
from berth.registry.catalog import check_fits
from berth.tasks import AnyTask
from berth.tasks.defaults import resolve
from berth.tasks.prepared import Prepared


class CompatRequest(BaseModel):
    # The base of another service's request types. A docstring here would show in the schema.
    # Undeclared fields pass, for `options.py` to honour or refuse.

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: object) -> object:
        """A null is the same as no field."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


def with_parameters(body: dict[str, Any]) -> dict[str, Any]:
    """The body, with its `parameters` also at the top level. Clients put options in both places."""
    if not isinstance(parameters := body.get("parameters") or {}, dict):
        raise InvalidRequestError("must be an object", field="parameters")
    return body | parameters | {"inputs": body.get("inputs")}


@dataclass
class CompatCall:
    """One request to another service's route, which may make several requests to the engine."""

    engine: Engine
    trace: Trace
    path_params: Mapping[str, str]
    body: dict[str, Any]
    in_use: ExitStack
    model: LoadedModel | None = None
    results: int = 0
    truncated: int = 0
    tokens: int = 0
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The route's defaults, for options that neither the request nor the version sets."""
    request: dict[str, Any] = field(default_factory=dict)
    """The request under Berth's field names, with all defaults applied."""
    headers: dict[str, str] = field(default_factory=dict)
    prepared: list[Prepared[Any]] = field(default_factory=list)
    """Each request to the engine, as it was tokenized."""

    async def use(self, wanted: str | None, task: type[AnyTask] | None = None) -> LoadedModel:
        """Choose the version that answers the whole call, and hold it in memory until the end."""
        if not self.model:
            lease = await self.engine.router.lease(wanted, self.trace, task)
            self.model = self.in_use.enter_context(lease)
        if task:
            check_fits(task, self.model.name, self.model.manifest)
        return self.model

    async def ask(
        self, task: type[AnyTask], given: Mapping[str, Any], names: Mapping[str, str]
    ) -> Reply[Any]:
        """Run `task` on the `given` fields. `names` maps the route's own fields to Berth's."""
        self.trace.task = task.name
        given, fields = options.flattened(given), options.honoured_fields(task, names)
        request, given_as = options.translate(task, given, fields)
        model = await self.use(request.get("model"), task)
        manifest = model.manifest
        if manifest.defaults.get("return_windows") and "return_windows" in task.options():
            request["return_windows"] = False  # No other service's reply can list them.
        self.request = resolve(task, request, manifest, self.defaults)
        options.refuse_others(given, fields, self.request, manifest)
        length = given.get("max_length")
        if isinstance(length, int) and length > manifest.limits.max_length:
            request.pop("max_length", None)  # Here it is an upper bound, and not a window's size.
        trace = self.trace
        before = trace.tokenize, trace.queue, trace.inference
        try:
            reply = await self.engine.predict(
                task,
                request,
                trace,
                model=model,
                route_defaults=self.defaults,
                on_prepared=self.prepared.append,
            )
        except InvalidRequestError as error:
            raise moved(error, given_as.get(error.field or "", error.field), error.index) from None
        trace.tokenize += before[0]  # The engine times one request, and a call may make two.
        trace.queue += before[1]
        trace.inference += before[2]
        self.results += len(reply["results"])
        self.tokens += reply["usage"]["tokens"]
        # Only this check runs after inference, since only a result shows if it was truncated.
        cut_side = self.request.get("truncation_side", manifest.tokenizing.truncation_side)
        if request.get("overflow") == "window":  # Then only the request's own limits cut a text.
            given = {name: v for name, v in given.items() if fields.get(name) != "overflow"}
        truncated = [result["truncated"] for result in reply["results"]]
        self.truncated += sum(truncated)
        if broken := options.first_broken(given, self.prepared[-1], truncated, cut_side):
            raise LimitExceededError(
                f"too long, and this route cannot truncate it as {broken[1]} asks. Shorten it.",
                field=given_as["inputs"],
                index=broken[0],
            )
        return reply


Translate = Callable[[CompatCall], Awaitable[object]]
"""Validates a call's body, asks the engine, and returns the content of the reply."""


def handler(
    translate: Translate, parse: Callable[[HttpRequest], object] = HttpRequest.json
) -> Handler:
    """Make an endpoint's handler from the function that translates its calls."""

    async def handle(request: HttpRequest) -> HttpResponse:
        if not isinstance(body := parse(request), dict):
            raise InvalidRequestError("the request must be an object")
        with ExitStack() as in_use:
            call = CompatCall(request.engine, request.trace, request.path_params, body, in_use)
            content = await translate(call)
        response = await written(call.results, lambda: json_response(content))
        if call.truncated:
            call.headers["x-berth-truncated"] = str(call.truncated)
        response.headers = call.headers
        return response

    return handle
