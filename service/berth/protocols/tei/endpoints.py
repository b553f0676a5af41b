"""TEI's endpoints, each at the root and under `/models/NAME`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from berth import __version__
from berth.backends.base import Backend
from berth.errors import NotReadyError, WrongTaskError
from berth.protocols import hugging_face, openai
from berth.protocols.compat.calls import CompatCall, Translate, handler, with_parameters
from berth.protocols.http import Endpoint, HttpRequest, HttpResponse, Purpose, json_response
from berth.protocols.tei import handlers, schema
from berth.protocols.tei.handlers import is_source, name_for, only_fitting
from berth.registry.routes import Entry
from berth.tasks import TASKS
from berth.tasks.classification import Classification
from berth.tasks.embedding import Embedding
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.regression import Regression
from berth.tasks.sparse import SparseEmbedding

_BY_TASK: dict[str, Translate] = {
    Embedding.name: handlers.embed,
    SparseEmbedding.name: handlers.embed_sparse,
    Classification.name: handlers.predict,
    Regression.name: handlers.predict,
}
_TYPES = {
    Embedding.name: "embedding",
    SparseEmbedding.name: "embedding",
    Classification.name: "classifier",
    Regression.name: "reranker",
    MultiVectorEmbedding.name: "reranker",
}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SAGEMAKER_PATHS = ("/ping", "/invocations")


def endpoints(max_connections: int) -> list[Endpoint]:
    """All of TEI's endpoints. List them before Hugging Face's, whose pattern also matches them."""
    roots = at_root({"max_concurrent_requests": max_connections})
    # `/v1/embeddings` is TEI's only under a name. At the root it is OpenAI's.
    openais = next(replace(e, path=openai.ENDPOINT.path) for e in roots if e.path == "/embeddings")
    named = (root for root in (openais, *roots) if root.path not in _SAGEMAKER_PATHS)
    return [*roots, *map(_under_name, named)]


def at_root(
    info: Mapping[str, Any], around: Callable[[Translate], Translate] = lambda own: own
) -> list[Endpoint]:
    """`info` has values for `/info`, and `around` wraps the function that answers each POST."""
    tei = partial(Endpoint, tag="TEI", errors=schema.TeiErrors())

    def post(translate: Translate, summary: str, request: Any, reply: Any) -> Endpoint:
        """A prediction's endpoint, whose path is the name of its handler."""
        path = "/" if translate is by_model else f"/{translate.__name__}"
        answer = handler(around(translate))
        return tei("POST", path, answer, summary, request, reply, purpose=Purpose.INFERENCE)

    embeddings = replace(
        openai.ENDPOINT,
        path="/embeddings",
        handler=handler(around(handlers.embeddings), openai.parse),
        request_type=schema.TeiOpenAiRequest,
        tag="TEI",
        errors=schema.TeiOpenAiErrors(),
    )
    embed_all = post(handlers.embed_all, "Only under berth tei: token vectors", None, None)
    terms, tokens_of_texts = list[list[schema.TeiSparseValue]], list[list[schema.TeiToken]]
    predictions = list[schema.TeiPrediction] | handlers.Predictions
    any_request = schema.TeiEmbedRequest | schema.TeiPredictRequest | schema.TeiRerankRequest
    default = post(by_model, "Embed, classify or rank", any_request, hugging_face.ReplyOfTask)
    health = tei("GET", "/health", _health, "Readiness", purpose=Purpose.HEALTH)
    return [
        post(handlers.embed, "Embed texts", schema.TeiEmbedRequest, list[list[float]]),
        post(
            handlers.embed_sparse, "Embed texts as sparse vectors", schema.TeiSparseRequest, terms
        ),
        replace(embed_all, is_supported=False),
        post(
            handlers.similarity,
            "Cosine similarity of texts",
            schema.TeiSimilarityRequest,
            list[float],
        ),
        post(handlers.rerank, "Rank texts", schema.TeiRerankRequest, list[schema.TeiRank]),
        post(handlers.predict, "Classify", schema.TeiPredictRequest, predictions),
        post(handlers.tokenize, "Tokenize", schema.TeiTokenizeRequest, tokens_of_texts),
        post(handlers.decode, "Texts from token ids", schema.TeiDecodeRequest, list[str]),
        default,
        replace(default, path="/invocations"),
        embeddings,
        tei("GET", "/info", partial(_info, info), "Describe the model", reply_type=schema.TeiInfo),
        health,
        replace(health, path="/ping"),
    ]


def _under_name(root: Endpoint) -> Endpoint:
    """The same endpoint under `/models/NAME`, where even a health check needs an API key."""
    path = "/models/{name:path}" + root.path
    if root.method == "GET":
        return replace(root, path=path, purpose=Purpose.METADATA)
    return replace(root, path=path, handler=partial(_unless_source, root))


async def _unless_source(root: Endpoint, request: HttpRequest) -> HttpResponse:
    """Answer as `root` does, unless the whole path is a source id, as in `/models/acme/embed`."""
    engine, whole = request.engine, request.path_params["name"] + root.path
    with suppress(NotReadyError):
        await engine.router.started()
    if not is_source(engine, whole):
        return await root.handler(request)
    request.path_params, request.errors = {"name": whole}, hugging_face.ENDPOINT.errors
    return await hugging_face.ENDPOINT.handler(request)


async def by_model(call: CompatCall) -> object:
    """Answer `POST /`, where the model and the shape of the request choose the route."""
    inputs = call.body.get("inputs")
    if inputs is None and "query" in call.body:
        return await handlers.rerank(call)
    if isinstance(inputs, dict) and "source_sentence" in inputs:
        return await handlers.similarity(call)
    # TEI's reranker takes no `inputs` here, so it comes last.
    name = await name_for(call, TASKS.keys() - {Regression.name, MultiVectorEmbedding.name}, TASKS)
    call.path_params = {"name": name}
    task = (await call.use(name)).manifest.task
    translate = _BY_TASK.get(task, hugging_face.infer)
    # InferenceClient sends `parameters`, and reads a classifier's reply in the Hub's shape.
    if translate is handlers.predict and "parameters" in call.body:
        translate = hugging_face.infer
    elif translate in (handlers.embed, handlers.embed_sparse):
        call.body = with_parameters(call.body) | {"parameters": None}
    return await translate(call)


async def _health(request: HttpRequest) -> HttpResponse:
    if "name" not in request.path_params:
        request.check_ready()
    elif not request.engine.catalog.is_available(entry := await _find(request)):
        raise NotReadyError(f"{entry.reference} is not ready")
    request.engine.check_alive()
    return HttpResponse()


async def _info(own: Mapping[str, Any], request: HttpRequest) -> HttpResponse:
    entry, settings = await _find(request), request.engine.settings
    manifest, model = entry.manifest, request.engine.router.in_memory(entry)
    precision = model.precision if model else manifest.precision
    batch_rows = model.batch_limits.max_rows if model else settings.max_batch_size
    batch_tokens = model.batch_limits.max_tokens if model else settings.max_batch_tokens
    described = schema.TeiInfo(
        model_id=manifest.source.id,
        model_sha=manifest.source.revision,
        model_dtype=_DTYPES.get(precision, precision),
        served_model_name=entry.name,
        model_type=_model_type(entry),
        max_concurrent_requests=own["max_concurrent_requests"],
        max_input_length=manifest.limits.max_length,
        # A row that is over the budget is a batch of its own.
        max_batch_tokens=max(batch_tokens or 0, manifest.limits.max_length),
        max_batch_requests=batch_rows or Backend.batch_rows,
        max_client_batch_size=settings.limits.max_inputs,
        auto_truncate=True,
        tokenization_workers=settings.threads,
        version=__version__,
        sha=None,
        docker_label=None,
    )
    return json_response({**described, **own})


async def _find(request: HttpRequest) -> Entry:
    """The version that `/info` or `/health` is about. Finding it does not load it."""
    engine, name = request.engine, request.path_params.get("name")
    entry = await engine.router.find(await only_fitting(engine, _TYPES) if name is None else name)
    request.trace.model, request.trace.version = entry.name, str(entry.version)
    return entry


def _model_type(entry: Entry) -> dict[Any, dict[str, Any]]:
    manifest = entry.manifest
    if not (kind := _TYPES.get(manifest.task)):
        raise WrongTaskError(f"TEI's API has no {manifest.task}. See /v1/models/{entry.name}.")
    if kind == "embedding":
        modes = "+".join(manifest.vectors.pooling if manifest.vectors else [])
        dense = modes.replace("lasttoken", "last_token") or "unknown"
        return {kind: {"pooling": "splade" if manifest.task == SparseEmbedding.name else dense}}
    labels = list(enumerate(handlers.labels_of(manifest)))
    id2label, label2id = {str(i): name for i, name in labels}, {name: i for i, name in labels}
    return {kind: {"id2label": id2label, "label2id": label2id}}
