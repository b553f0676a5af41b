"""The model list, health checks and metrics."""

from typing import Annotated, Literal

from fastapi import FastAPI, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import Field
from typing_extensions import TypedDict

from berth.api.errors import documented
from berth.engine.engine import Engine
from berth.engine.model import LoadedModel


class RecheckEntry(TypedDict):
    threshold: Annotated[float, Field(description="The margin, in logits, of a close call.")]
    backend: str


class ModelEntry(TypedDict):
    id: str
    object: Literal["model"]
    created: Annotated[int, Field(description="When it was exported, in Unix seconds.")]
    owned_by: Literal["berth"]
    version: int
    task: str
    route: str
    labels: list[str]
    multi_label: bool
    max_length: int
    precision: str
    backend: Annotated[str, Field(description="The one that runs it here.")]
    recheck: Annotated[
        RecheckEntry | None, Field(description="Set where close calls are run again in fp32.")
    ]
    architecture: str
    source: str
    revision: str
    checks: Annotated[list[str], Field(description="The checks that it passed at export.")]


class Failure(TypedDict):
    id: str
    version: int | None
    error: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]
    failed: Annotated[list[Failure], Field(description="Versions that could not be loaded.")]


class Health(TypedDict):
    status: Literal["ok"]


def add_status_routes(app: FastAPI, engine: Engine) -> None:
    catalog = engine.catalog

    @app.get("/v1/models", tags=["Models"], responses=documented(401))
    async def list_models() -> ModelList:
        failed = [
            Failure(id=reference.name, version=reference.version, error=cause)
            for reference, cause in catalog.failures.items()
        ]
        return ModelList(object="list", data=list(map(_entry, catalog.models)), failed=failed)

    @app.get("/v1/models/{name:path}", tags=["Models"], responses=documented(401, 404, 422, 503))
    async def get_model(name: str) -> ModelEntry:
        """By name, `NAME@VERSION` or source id."""
        return _entry(catalog.find(name))

    @app.get("/health/live", tags=["Health"], responses=documented(503))
    async def live() -> Health:
        """Fails when only a restart can help."""
        engine.check_alive()
        return Health(status="ok")

    @app.get("/health/ready", tags=["Health"], responses=documented(503))
    async def ready() -> Health:
        """Fails while the server should get no traffic."""
        engine.check_ready()
        return Health(status="ok")

    @app.get("/metrics", tags=["Health"], response_class=_Exposition)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        if scrape := engine.peers.scrape:
            return _Exposition(await run_in_threadpool(scrape))
        return _Exposition(generate_latest(engine.metrics.registry))


class _Exposition(Response):
    media_type = CONTENT_TYPE_PLAIN_0_0_4


def _entry(model: LoadedModel) -> ModelEntry:
    manifest, recheck = model.manifest, None
    if second := model.second_pass:
        recheck = RecheckEntry(threshold=second.threshold, backend=second.model.backend_name)
    return ModelEntry(
        id=model.name,
        object="model",
        created=manifest.created,
        owned_by="berth",
        version=model.version,
        task=manifest.task,
        route=f"/v1/{model.task.route}",
        labels=manifest.labels,
        multi_label=manifest.multi_label,
        max_length=manifest.limits.max_length,
        precision=model.precision,
        backend=model.backend_name,
        recheck=recheck,
        architecture=manifest.architecture,
        source=manifest.source.id,
        revision=manifest.source.revision,
        checks=[check.name for check in manifest.checks],
    )
