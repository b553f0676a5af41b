"""The examples in `/docs`, each completed with a model of this server that can answer it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from berth.engine.engine import Engine
from berth.protocols.http import Endpoint
from berth.registry.routes import Entry
from berth.tasks import AnyTask, routed_tasks
from berth.tasks.classification import Classification
from berth.tasks.embedding import Embedding
from berth.tasks.entities import Entities
from berth.tasks.fill_mask import FillMask
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.question_answering import QuestionAnswering
from berth.tasks.regression import Regression
from berth.tasks.rerank import Rerank
from berth.tasks.sparse import SparseEmbedding
from berth.tasks.tokenize import Tokenize

Json = dict[str, Any]

_HUGGING_FACE: list[type[AnyTask]] = [
    Classification,
    Embedding,
    Regression,
    Entities,
    QuestionAnswering,
    FillMask,
]
_TASKS_BY_PATH_END: dict[str, Sequence[type[AnyTask]]] = {
    "embed": [Embedding],
    "embed_all": [Embedding],
    "embeddings": [Embedding],
    "similarity": [Embedding],
    "embed_sparse": [SparseEmbedding],
    "rerank": [Rerank],
    "predict": [Classification, Regression],
    "info": [Embedding, SparseEmbedding, Classification, Regression, MultiVectorEmbedding],
    "": [*_HUGGING_FACE, SparseEmbedding],
}
"""The tasks of other services' routes, best example first. Any other route takes any model."""
_GLINER_LABELS = ["person", "location"]


class Example(NamedTuple):
    path_params: dict[str, str]
    body: Json | None


def live_models(engine: Engine) -> list[Entry]:
    """The live versions. Those in memory come first, so that an example does not evict a model."""
    live = [route.live for route in engine.catalog.routes.values() if route.live]
    return sorted(live, key=lambda entry: not engine.router.in_memory(entry))


def takes_model(endpoint: Endpoint) -> bool:
    """Whether a request to `endpoint` can name a model, in its path or its body."""
    return "{name" in endpoint.path or bool(_example_of(endpoint.request_type))


def example_for(endpoint: Endpoint, models: Sequence[Entry]) -> Example | None:
    """A request to `endpoint` that one of `models` answers, or None if none fits the route."""
    tasks = _tasks_of(endpoint)
    fitting = (e for task in tasks for e in models if not task.why_unsupported(e.manifest))
    if not (entry := next(fitting, None)):
        return None
    body = _body(endpoint, entry) if endpoint.request_type else None
    if body and "{name" not in endpoint.path:
        body = {"model": entry.name} | body
    return Example({"name": entry.name, "version": str(entry.version)}, body)


def _path_of(endpoint: Endpoint) -> str:
    """The route's path, taking `/invocations` for `/`, of which it is another name."""
    return endpoint.path.removesuffix("invocations")


def _tasks_of(endpoint: Endpoint) -> Sequence[type[AnyTask]]:
    if own := [task for task in routed_tasks() if task.name == endpoint.task]:
        return own
    if endpoint.path == "/models/{name:path}":
        return _HUGGING_FACE
    return _TASKS_BY_PATH_END.get(_path_of(endpoint).rpartition("/")[2], [Tokenize])


def _body(endpoint: Endpoint, entry: Entry) -> Json:
    """The endpoint's own example. Where the model decides the task, the inputs are that task's."""
    manifest, path = entry.manifest, _path_of(endpoint)
    needs_labels = manifest.spans and "labels" not in manifest.defaults
    options = {"labels": _GLINER_LABELS} if needs_labels else {}
    if endpoint.task == Entities.name:
        return _example_of(endpoint.request_type) | options
    if not path.endswith(("/", "/infer", "/models/{name:path}")):
        return _example_of(endpoint.request_type)
    inputs = _example_of(entry.task.request_type).get("inputs", "A warm, funny film.")
    item = inputs[0] if isinstance(inputs, list) else inputs
    if path.endswith("/") and entry.task is Regression:
        item = list(item.values())  # TEI writes a pair as a list.
    body = {"inputs": _as_tensors(item) if path.endswith("/infer") else item}
    return body | {"parameters": options} if options else body


def _as_tensors(item: str | dict[str, str]) -> list[Json]:
    texts = {"text": item} if isinstance(item, str) else item
    return [
        {"name": name, "datatype": "BYTES", "shape": [1, 1], "data": [text]}
        for name, text in texts.items()
    ]


def _example_of(request_type: Any) -> Json:
    """What `with_example` gave a request type, or the first type of a union."""
    first, *_ = get_args(request_type) or [request_type]
    extra = getattr(first, "model_config", {}).get("json_schema_extra", {})
    return dict(*extra.get("examples", [])[:1])
