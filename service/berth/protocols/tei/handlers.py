"""Answers TEI's POST routes. A handler's name is its path."""

import asyncio
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from berth.engine.engine import Engine
from berth.engine.model import LoadedModel
from berth.errors import InvalidRequestError, WrongTaskError, clip, moved
from berth.protocols import openai
from berth.protocols.bodies import weight_of
from berth.protocols.cohere import RawRerank
from berth.protocols.compat.calls import CompatCall, with_parameters
from berth.protocols.hugging_face import ScoredClassification
from berth.protocols.tei import schema
from berth.protocols.tei.token_states import Inputs, TokenStates
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest, Vectors
from berth.tasks import TASKS, AnyTask
from berth.tasks.base import item_of, validate
from berth.tasks.classification import Classification
from berth.tasks.defaults import resolve
from berth.tasks.embedding import Embedding, EmbedRequest, unit
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import sigmoid
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.regression import Regression
from berth.tasks.rerank import Rerank
from berth.tasks.sparse import SparseEmbedding, SparseRequest
from berth.tasks.tokenize import Tokenize, TokenizeRequest, TokenList
from berth.tokenization.tensorizer import SPECIAL
from berth.tokenization.tokenizer import Tokens

_DEFAULTS = {"overflow": "truncate", "truncation_side": "right", "prompt": "", "normalize": True}
"""TEI's defaults, not the model's, so that new vectors match those that TEI has already made."""

_LONGEST_LIST = 2000

Predictions = list[list[schema.TeiPrediction]]


# Vectors: /embed, /embed_sparse, /embed_all, /similarity and /embeddings.


class _DenseRequest(EmbedRequest):
    inputs: Inputs  # type: ignore[assignment]


class _SparseRequest(SparseRequest):
    inputs: Inputs  # type: ignore[assignment]


class _DenseOfIds(Embedding):
    request_type = _DenseRequest  # type: ignore[assignment]


class _SparseOfIds(SparseEmbedding):
    request_type = _SparseRequest  # type: ignore[assignment]


async def _vectors(
    call: CompatCall, task: type[AnyTask], of_ids: type[AnyTask], inputs: list[Any]
) -> list[Any]:
    """Embed the inputs with `task`, or with `of_ids` if any input is token ids."""
    items = await _texts_or_tokens(await _model_for(call, task), inputs)
    has_ids = any(isinstance(item, Tokens) for item in items)
    results = await _ask(call, of_ids if has_ids else task, call.body | {"inputs": items})
    _add_headers(call, sum(len(item) for item in items if isinstance(item, str)))
    return results


async def embed(call: CompatCall) -> object:
    request = validate(schema.TeiEmbedRequest, call.body)
    if ((await _model_for(call, Embedding)).manifest.vectors or Vectors()).normalized:
        # A model's own normalizing is part of its graph, so false can only mean "add no step".
        call.body["normalize"] = None
    results = await _vectors(call, Embedding, _DenseOfIds, request.inputs)
    return [result["embedding"] for result in results]


async def embed_sparse(call: CompatCall) -> object:
    request = validate(schema.TeiSparseRequest, call.body)
    results = await _vectors(call, SparseEmbedding, _SparseOfIds, request.inputs)
    return map(_sparse_values, results)  # Made as it is written.


def _sparse_values(result: Any) -> list[schema.TeiSparseValue]:
    pairs = zip(result["indices"].tolist(), result["values"], strict=True)
    return [schema.TeiSparseValue(index=index, value=value) for index, value in pairs]


async def embed_all(call: CompatCall) -> object:
    raise WrongTaskError(
        "only berth tei serves /embed_all. Use /embed for a text's vector, "
        "or /v1/multi-vector for a ColBERT model's vector for each token."
    )


async def token_vectors(call: CompatCall, unpooled: Reference | None) -> object:
    """Answer `/embed_all` from `unpooled`, a copy of the embedder that stops before its pooling."""
    request = validate(schema.TeiSparseRequest, call.body)
    if not unpooled:
        raise WrongTaskError("/embed_all is not available for this model.")
    embedder = await call.engine.router.find(await name_for(call, {Embedding.name}))
    prompt = _tokenizing(call, embedder.manifest).prompt_for(embedder.manifest)
    call.path_params = {"name": str(unpooled)}
    call.body |= {"prompt": prompt, "prompt_name": None, "input_type": None}
    results = await _vectors(call, TokenStates, TokenStates, request.inputs)
    call.results = max(call.results, call.tokens)  # So that a thread writes a large reply.
    return [result["embeddings"] for result in results]


async def similarity(call: CompatCall) -> object:
    parameters = with_parameters(call.body)
    request = validate(schema.TeiSimilarityRequest, parameters)
    await _model_for(call, Embedding)
    texts = [request.inputs.source_sentence, *request.inputs.sentences]
    try:
        results = await _ask(call, Embedding, parameters | {"inputs": texts})
    except InvalidRequestError as error:
        if error.index is None:
            raise
        if error.index == 0:
            raise moved(error, "inputs.source_sentence", None) from None
        raise moved(error, "inputs.sentences", error.index - 1) from None
    vectors = unit(np.array([result["embedding"] for result in results], float))
    _add_headers(call, sum(map(len, texts)))
    return vectors[1:] @ vectors[0]


async def embeddings(call: CompatCall) -> object:
    """Answer in OpenAI's shape, with TEI's defaults."""
    request = validate(schema.TeiOpenAiRequest, call.body)
    await _model_for(call, Embedding)
    call.body, call.defaults = call.body | {"model": None}, {**_DEFAULTS, **call.defaults}
    reply = await openai.embed(call, request)
    _add_headers(call, sum(map(len, request.input)))
    return reply


async def _model_for(call: CompatCall, task: type[AnyTask]) -> LoadedModel:
    call.trace.task = task.name
    return await call.use(await name_for(call, {task.name}), task)


# Scores: /rerank and /predict.


async def rerank(call: CompatCall) -> object:
    request = validate(schema.TeiRerankRequest, call.body)
    task = RawRerank if request.raw_scores else Rerank
    await call.use(await name_for(call, {Regression.name}, {MultiVectorEmbedding.name}), task)
    results = await _ask(call, task, call.body | {"raw_scores": None}, "texts")
    ranks = [schema.TeiRank(index=index, score=r["score"]) for index, r in enumerate(results)]
    for rank in ranks if request.return_text else ():
        rank["text"] = request.texts[rank["index"]]
    _add_headers(call, sum(len(request.query) + len(text) for text in request.texts))
    return sorted(ranks, key=lambda rank: rank["score"], reverse=True)[: request.top_n]


async def predict(call: CompatCall) -> object:
    request = validate(schema.TeiPredictRequest, call.body)
    pairs = [item_of(dict(zip(("text", "text_pair"), p, strict=False))) for p in request.inputs]
    model = await call.use(await name_for(call, {Classification.name}, {Regression.name}))
    given = call.body | {"inputs": pairs, "raw_scores": None}
    answer = _regress if model.manifest.task == Regression.name else _classify
    predictions = await answer(call, given, request, model.manifest)
    _add_headers(call, sum(len(text) for pair in request.inputs for text in pair))
    return predictions if schema.is_batch_of_pairs(call.body["inputs"]) else predictions[0]


def labels_of(manifest: Manifest) -> list[str]:
    """A model's labels. A regression's one output gets the name that transformers gives it."""
    return manifest.defaults.get("labels") or manifest.labels or ["LABEL_0"]


async def _classify(
    call: CompatCall, given: dict[str, Any], request: schema.TeiPredictRequest, manifest: Manifest
) -> Predictions:
    if request.raw_scores:
        given["function_to_apply"] = "none"
    elif manifest.multi_label and len(manifest.labels) > 1 and not given.get("function_to_apply"):
        given["function_to_apply"] = "softmax"  # TEI knows no multi-label models.
    task = ScoredClassification if given.get("function_to_apply") else Classification
    return [
        [schema.TeiPrediction(score=s["confidence"], label=s["label"]) for s in result["scores"]]
        for result in await _ask(call, task, given)
    ]


async def _regress(
    call: CompatCall, given: dict[str, Any], request: schema.TeiPredictRequest, manifest: Manifest
) -> Predictions:
    logits = np.array([result["score"] for result in await _ask(call, Regression, given)])
    scores, label = logits if request.raw_scores else sigmoid(logits), labels_of(manifest)[0]
    return [[schema.TeiPrediction(score=score, label=label)] for score in scores.tolist()]


# Tokens: /tokenize, /decode, and inputs that are given as token ids.


async def tokenize(call: CompatCall) -> object:
    request = validate(schema.TeiTokenizeRequest, call.body)
    model = await call.use(await name_for(call, TASKS))
    # TEI's offsets count the prompt, and Berth's do not: so it goes in as part of the text.
    prompted = _tokenizing(call, model.manifest)
    prompt = model.tensorizer.prompt + prompted.prompt_for(model.manifest)
    RequestBudget(call.engine.settings.limits).check("inputs", len(request.inputs), "max_inputs")
    texts = [prompt + text for text in request.inputs]
    given = {"inputs": texts, "prompt": "", "add_special_tokens": prompted.add_special_tokens}
    reply = await call.ask(Tokenize, given, {"inputs": "inputs"})
    call.results = weight_of(reply)
    return map(_tokens, texts, (result["tokens"] for result in reply["results"]))


def _tokenizing(call: CompatCall, manifest: Manifest) -> TokenizeRequest:
    """The call's prompt and special tokens, with every default."""
    asked = {
        name: value for name in Tokenize.options() if (value := call.body.get(name)) is not None
    }
    resolved = resolve(Tokenize, asked, manifest, {**_DEFAULTS, **call.defaults})
    request = validate(TokenizeRequest, resolved | {"inputs": ""})
    request.check_prompt(manifest)
    return request


def _tokens(text: str, tokens: TokenList) -> Iterator[schema.TeiToken]:
    encoded = np.frombuffer(text.encode() + b" ", np.uint8)
    byte_at = np.flatnonzero(encoded & 0xC0 != 0x80)  # Where each character starts, and the end.
    for token in tokens:
        start, end, special = token["start"], token["end"], token["special"]
        yield schema.TeiToken(
            id=token["token_id"],
            text=token["token"] if special else text[start:end],
            special=special,
            start=None if special else int(byte_at[start]),
            stop=None if special else int(byte_at[end]),
        )


async def decode(call: CompatCall) -> object:
    call.trace.task = "decode"
    request = validate(schema.TeiDecodeRequest, call.body)
    batch = request.ids
    RequestBudget(call.engine.settings.limits).check("ids", len(batch), "max_inputs")
    model = await call.use(await name_for(call, TASKS))

    def text_of(index: int) -> str:
        ids = _known_ids(model, batch[index], "ids", index)
        text: str = model.tensorizer.tokenizer.decode(ids, request.skip_special_tokens)
        return text

    return await asyncio.to_thread(lambda: list(map(text_of, range(len(batch)))))


async def _texts_or_tokens(model: LoadedModel, batch: list[Any]) -> list[Any]:
    """Each input as it was sent if it is a text, or else its ids without the special tokens."""
    if not any(isinstance(item, list) for item in batch):
        return batch
    tensorizer = model.tensorizer
    sample = tensorizer.join(tensorizer.tokenize("a"))
    inside = np.flatnonzero(sample.sources != SPECIAL)
    before, after = sample.ids[: inside[0]].tolist(), sample.ids[inside[-1] + 1 :].tolist()

    def item_at(index: int) -> Any:
        if not isinstance(item := batch[index], list):
            return item
        ids = _known_ids(model, item, "inputs", index)
        inner = ids[len(before) : len(ids) - len(after)]
        if ids != before + inner + after:
            raise InvalidRequestError(
                f"token ids must start with {before} and end with {after}, the model's special "
                "tokens, as /tokenize gives them. Or send text.",
                index=index,
            )
        return Tokens(np.array(inner, np.int64), np.zeros((len(inner), 2), np.int64))

    return await asyncio.to_thread(lambda: list(map(item_at, range(len(batch)))))


def _known_ids(model: LoadedModel, ids: list[int], field: str, index: int) -> list[int]:
    """Refuse an id that is not in the vocabulary, which the tokenizer would silently drop."""
    for token_id in ids:
        if model.tensorizer.tokenizer.id_to_token(token_id) is None:
            raise InvalidRequestError(
                f"{token_id} is not in the model's vocabulary", field=field, index=index
            )
    return ids


# What the routes share: TEI's defaults and headers, and the choice of a model.


async def _ask(
    call: CompatCall, task: type[AnyTask], given: Mapping[str, Any], inputs: str = "inputs"
) -> list[Any]:
    """Run `task` with TEI's defaults. `inputs` is the name of the field that holds the inputs."""
    call.defaults = {**_DEFAULTS, **call.defaults}
    return (await call.ask(task, given, {inputs: "inputs"}))["results"]


def _add_headers(call: CompatCall, characters: int) -> None:
    """Add TEI's headers of sizes and times. The times are whole milliseconds."""
    trace = call.trace
    seconds = {
        "compute": trace.elapsed,
        "total": trace.elapsed,
        "tokenization": trace.tokenize,
        "queue": trace.queue,
        "inference": trace.inference,
    }
    call.headers |= {f"x-{stage}-time": str(int(1000 * spent)) for stage, spent in seconds.items()}
    call.headers |= {"x-compute-characters": str(characters), "x-compute-tokens": str(call.tokens)}


async def name_for(call: CompatCall, *choices: Container[str]) -> str:
    """The model in the URL, or in the body, or else the one that fits: TEI's clients name none."""
    engine, in_url, in_body = call.engine, call.path_params.get("name"), call.body.get("model")
    await engine.router.started()
    # Clients must often give some name, and TEI ignores it.
    if not (isinstance(in_body, str) and _is_known(engine, in_body)):
        return await only_fitting(engine, *choices) if in_url is None else in_url
    if in_url is None:
        return in_body
    named, meant = await engine.router.find(in_body), await engine.router.find(in_url)
    if named.name != meant.name or ("@" in in_body and named.version != meant.version):
        raise InvalidRequestError(f"is not {meant.reference}, which the URL means", field="model")
    return in_body if "@" in in_body else in_url


async def only_fitting(engine: Engine, *choices: Container[str]) -> str:
    """The one live model whose task is in a choice. A choice counts if no earlier one fits."""
    await engine.router.started()
    routes = engine.catalog.routes.values()
    live = {entry.name: entry.manifest.task for route in routes if (entry := route.live)}
    for tasks in choices:
        fitting = [name for name, task in live.items() if task in tasks]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise InvalidRequestError(
                f"several models fit this request: {clip(', '.join(fitting), _LONGEST_LIST)}. "
                f"Add /models/NAME to the server's URL, as in /models/{fitting[0]}, "
                "or serve only one of them with --model."
            )
    engine.catalog.check_ready()
    known = ", ".join(f"{name} ({task})" for name, task in live.items()) or "none is live"
    raise WrongTaskError(f"no model fits this request. Models: {clip(known, _LONGEST_LIST)}.")


def is_source(engine: Engine, text: str) -> bool:
    return any(entry.manifest.source.id == text for entry in engine.catalog.entries)


def _is_known(engine: Engine, wanted: str) -> bool:
    """Whether a name is the server's. Its missing or broken version must then be an error."""
    names = {*engine.catalog.routes, *(failed.name for failed in engine.catalog.failures)}
    return wanted.partition("@")[0] in names or is_source(engine, wanted)
