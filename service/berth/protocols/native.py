"""Berth's own API: a route for each task, the model list, health checks and metrics."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field
from typing_extensions import TypedDict

from berth.engine.engine import Engine, Reply
from berth.protocols.bodies import weight_of, written
from berth.protocols.http import (
    Endpoint,
    Handler,
    HttpRequest,
    HttpResponse,
    Purpose,
    json_response,
)
from berth.registry.catalog import Role
from berth.registry.routes import Entry
from berth.tasks import AnyTask, routed_tasks, task_of_version


class RecheckEntry(TypedDict):
    threshold: Annotated[
        float,
        Field(description="An int8 result with a smaller margin, in logits, runs again in fp32."),
    ]
    backend: str


class ModelEntry(TypedDict):
    id: str
    object: Literal["model"]
    created: Annotated[int, Field(description="When the version was exported, in Unix seconds.")]
    owned_by: Literal["berth"]
    version: int
    role: Annotated[
        Role | None,
        Field(description="Null for a version that serves only requests for NAME@VERSION."),
    ]
    share: Annotated[float, Field(description="The version's share of its model's requests.")]
    loaded: Annotated[bool, Field(description="Whether the version is in memory now.")]
    task: str
    route: str
    labels: list[str]
    multi_label: bool
    max_length: int
    defaults: Annotated[
        dict[str, Any], Field(description="The stored values for options that a request omits.")
    ]
    prompts: Annotated[dict[str, str], Field(description="An embedding model's prompts, by name.")]
    precision: str
    backend: Annotated[
        str, Field(description="The backend that runs the version, once it is loaded.")
    ]
    recheck: Annotated[
        RecheckEntry | None, Field(description="Set where close calls are run again in fp32.")
    ]
    architecture: str
    source: str
    revision: str
    checks: Annotated[list[str], Field(description="The checks that the version passed at export.")]


class Failure(TypedDict):
    id: str
    version: int | None
    error: str


class Version(TypedDict):
    id: str
    version: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]
    failed: Annotated[list[Failure], Field(description="Versions that could not be loaded.")]
    not_live: Annotated[
        list[Version], Field(description="Other versions, which can be requested as NAME@VERSION.")
    ]


class Health(TypedDict):
    status: Literal["ok"]


async def _predict(task: type[AnyTask], request: HttpRequest) -> HttpResponse:
    """Answer a task's route. The engine validates the body against `task.request_type`."""
    reply = await request.engine.predict(task, request.json(), request.trace)
    return await written(weight_of(reply), partial(json_response, reply))


async def _list_models(request: HttpRequest) -> HttpResponse:
    engine, catalog = request.engine, request.engine.catalog
    await engine.router.started()
    failed = [
        Failure(id=reference.name, version=reference.version, error=cause)
        for reference, cause in catalog.failures.items()
    ]
    # List the live version last, since a client that indexes by id keeps the last entry.
    described = (_describe(engine, entry) for entry in catalog.entries)
    data = sorted(described, key=lambda model: (model["id"], model["role"] == "live"))
    listed = {(each["id"], each["version"]) for each in (*data, *failed)}
    not_live = [
        Version(id=name, version=version)
        for name, route in catalog.routes.items()
        for version in route.reachable
        if (name, version) not in listed
    ]
    return json_response(ModelList(object="list", data=data, failed=failed, not_live=not_live))


async def _get_model(request: HttpRequest) -> HttpResponse:
    engine, name = request.engine, request.path_params["name"]
    return json_response(_describe(engine, await engine.router.find(name)))


async def _live(request: HttpRequest) -> HttpResponse:
    request.engine.check_alive()
    return json_response(Health(status="ok"))


async def _ready(request: HttpRequest) -> HttpResponse:
    request.check_ready()
    return json_response(Health(status="ok"))


async def _metrics(request: HttpRequest) -> HttpResponse:
    return HttpResponse(await asyncio.to_thread(request.engine.scrape), CONTENT_TYPE_PLAIN_0_0_4)


def _describe(engine: Engine, entry: Entry) -> ModelEntry:
    manifest, model, recheck = entry.manifest, engine.router.in_memory(entry), None
    role, share = engine.catalog.role_of(entry)
    if model and (second := model.second_pass):
        recheck = RecheckEntry(threshold=second.threshold, backend=second.model.backend_name)
    return ModelEntry(
        id=entry.name,
        object="model",
        created=manifest.created,
        owned_by="berth",
        version=entry.version,
        role=role,
        share=share,
        loaded=bool(model),
        task=manifest.task,
        route=f"/v1/{task_of_version(entry.task, manifest).route}",
        labels=manifest.labels,
        multi_label=manifest.multi_label,
        max_length=manifest.limits.max_length,
        defaults=manifest.defaults,
        prompts={name: text for name, text in manifest.all_prompts.items() if text},
        precision=model.precision if model else manifest.precision,
        backend=model.backend_name if model else engine.settings.backend,
        recheck=recheck,
        architecture=manifest.architecture,
        source=manifest.source.id,
        revision=manifest.source.revision,
        checks=[check.name for check in manifest.checks],
    )


def endpoints() -> list[Endpoint]:
    models = partial(_get, tag="Models")
    health = partial(_get, tag="Health", purpose=Purpose.HEALTH)
    metrics = partial(_get, tag="Health", purpose=Purpose.METRICS)
    describe = "Describe a model, by name, NAME@VERSION or source id"
    return [
        *map(_task_endpoint, routed_tasks()),
        models("/v1/models", _list_models, "List the models", ModelList, 401),
        models("/v1/models/{name:path}", _get_model, describe, ModelEntry, 401, 404, 422, 503),
        health("/health/live", _live, "Liveness: 503 when only a restart can help", Health, 503),
        health(
            "/health/ready",
            _ready,
            "Readiness: 503 while the server should get no traffic",
            Health,
            503,
        ),
        metrics("/metrics", _metrics, "Metrics, in Prometheus's text format", str, 401),
    ]


def _get(
    path: str, handler: Handler, summary: str, reply_type: Any, *error_statuses: int, **more: Any
) -> Endpoint:
    """A GET endpoint, whose operation in the schema is named after its handler."""
    more |= {"operation_id": handler.__name__.lstrip("_"), "error_statuses": error_statuses}
    return Endpoint("GET", path, handler, summary, reply_type=reply_type, **more)


def _task_endpoint(task: type[AnyTask]) -> Endpoint:
    generic_reply: Any = Reply
    return Endpoint(
        "POST",
        f"/v1/{task.route}",
        partial(_predict, task),
        task.summary,
        task.request_type,
        generic_reply[task.result_type],
        purpose=Purpose.INFERENCE,
        tag="Tasks",
        task=task.name,
        operation_id=task.route.replace("-", "_"),
        error_statuses=(400, 401, 404, 408, 413, 422, 429, 500, 503, 504),
    )
