"""ColBERT's three layouts, against sentence-transformers' MultiVectorEncoder."""

import base64
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

from berth.engine.job import Completed, Job
from berth.errors import BerthError, InvalidRequestError
from berth.repository.manifest import read_manifest
from berth.repository.vector_spaces import why_other_space
from berth.tasks.limits import NO_LIMITS, RequestBudget
from berth.tasks.maxsim import MaxSim
from berth.tasks.rerank import RerankRequest
from tests.support.checkpoints import SENTENCES, edit_json, make_checkpoint, write_pylate_modules
from tests.support.commands import command, json_lines, write_json_lines  # noqa: F401
from tests.support.oracle import token_vectors
from tests.support.parity import TEXTS, TOLERANCE, assert_same_token_vectors
from tests.support.serving import export_to, open_engine, predictor, run_berth

BACKENDS = ["auto", "onnxruntime", "openvino", "torch"]
SAMPLES = [text for text, _ in TEXTS[:5]] + ["A typed [unused0], [MASK] and [Q] marker?"]
QUERY, LONG = "Where is the key?", " ".join(SENTENCES[:4] * 5)
ODD = {"hidden_size": 42, "num_attention_heads": 3, "intermediate_size": 53}


def encoder_with_tokens(folder, family, tokens, **config):
    """A random encoder whose vocabulary has room for `tokens`, which are added if given."""
    make_checkpoint(folder, family, None, vocab_size=600, **ODD, **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(folder)
    return folder


def stanford(folder, **metadata):
    make_checkpoint(folder, "bert", None, vocabulary_only=True, vocab_size=600, **ODD)
    with (folder / "vocab.txt").open("a") as vocabulary:
        vocabulary.write("[unused0]\n[unused1]\n[unused2]\n")
    weights = {f"bert.{name}": own for name, own in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"linear.weight": torch.randn(13, 42)}, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=["HF_ColBERT"])
    if metadata:
        (folder / "artifact.metadata").write_text(json.dumps(metadata | {"nbits": 2}))
    return folder


def pylate(folder, family, config=None, **settings):
    encoder_with_tokens(folder, family, ["[Q] ", "[D] "], **config or {})
    write_pylate_modules(folder, 42, query_prefix="[Q] ", document_prefix="[D] ", **settings)
    return folder


def own_layout(folder, family, *, encoder, mask=None, normalize=True, **model):
    base = encoder_with_tokens(folder.with_name("base"), family, ["[Q]", "[D]"])
    tokens = {"module_input_name": "token_embeddings"}
    modules = [
        Transformer(str(base), **encoder),
        Dense(42, 42, activation_function=None, use_residual=True, **tokens),
        Dense(42, 19, activation_function=None, use_residual=True, **tokens),
        Dense(19, 9, **tokens),
        MultiVectorMask(**mask or {}),
        *[Normalize(**tokens)] * normalize,
    ]
    prompts = {"query": "[Q] ", "document": "[D] "}
    saved = MultiVectorEncoder(modules=modules, prompts=prompts, device="cpu", **model)
    saved.save(str(folder), create_model_card=False)
    return folder


LAYOUTS = {
    "stanford": stanford,
    "stanford with metadata": lambda folder: stanford(
        folder,
        query_token_id="[unused2]",
        query_maxlen=19,
        doc_maxlen=45,
        attend_to_mask_tokens=True,
        mask_punctuation=False,
    ),
    "pylate bert": lambda folder: pylate(folder, "bert", prompts={"query": "the sky: "}),
    "pylate modernbert": lambda folder: pylate(folder, "modernbert", {"local_attention": 48}),
    "pylate with no expansion": lambda folder: pylate(
        folder, "modernbert", do_query_expansion=False, skiplist_words=["a", "."]
    ),
    "own, at least 17": lambda folder: own_layout(
        folder,
        "bert",
        encoder={"query_expansion": {"strategy": "min", "length": 17}, "query_length": 40},
        mask={"skiplist_words": ["?", "the"], "skiplist_tasks": ["query", "document"]},
        similarity_fn_name="meanmaxsim",
        truncate_dim=5,
    ),
    "own, not normalized": lambda folder: own_layout(
        folder, "modernbert", encoder={"document_length": 31}, normalize=False
    ),
}


def assert_same_as_library(repo, source):
    library = MultiVectorEncoder(str(source), device="cpu")
    export_to(repo, source, name="model")
    expected = token_vectors(library, SAMPLES)
    scores = library.similarity(library.encode_query([QUERY]), expected["document"])
    for backend in BACKENDS:
        with open_engine(repo, backend=backend, device="cpu", threads=1) as engine:
            predict = predictor(engine, "model")

            def cut(inputs, predict=predict, **options):
                return predict(inputs, overflow="truncate", **options)

            ranked = [result["score"] for result in cut(SAMPLES, query=QUERY)]
            assert ranked == approx(scores[0].tolist(), abs=TOLERANCE)
            assert_same_token_vectors(cut, SAMPLES, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_on_every_backend(repo, tmp_path, layout):
    assert_same_as_library(repo, LAYOUTS[layout](tmp_path / "model"))
    assert read_manifest(repo / "model/1").format == 2


@pytest.mark.hub
def test_the_published_model(repo, monkeypatch):
    # Export's own comparison with transformers would repeat this one.
    monkeypatch.setattr("berth.exporter.converters.direct.is_installed", lambda _: False)
    assert_same_as_library(repo, "colbert-ir/colbertv2.0")
    shutil.rmtree(repo)


@pytest.fixture(scope="module")
def library(checkpoints):
    return MultiVectorEncoder(str(checkpoints["colbert"]), device="cpu")


@pytest.fixture(scope="module")
def predict(engine):
    return predictor(engine, "colbert")


def maxsim(library, query, documents):
    vectors = library.encode_query([query]), library.encode_document(documents)
    return library.similarity(*vectors)[0].tolist()


def test_a_long_document_is_read_whole_and_ranked_by_its_best_window(predict, library):
    [ranked] = predict(LONG, query=QUERY, return_windows=True)
    parts = [LONG[window["start"] : window["end"]] for window in ranked["windows"]]
    assert len(parts) > 2
    assert " ".join(parts) == LONG
    scores = maxsim(library, QUERY, parts)
    assert [window["score"] for window in ranked["windows"]] == approx(scores, abs=TOLERANCE)
    assert predict(LONG, query=QUERY) == [{"score": approx(max(scores)), "truncated": False}]
    [whole] = predict(LONG)
    expected = np.concatenate(library.encode_document(parts, convert_to_numpy=True))
    assert np.array(whole["embeddings"]) == approx(expected, abs=TOLERANCE)
    assert not whole["truncated"]


def test_a_long_query_is_read_in_one_longer_row(predict, checkpoints):
    query, library = " ".join(SENTENCES[:2]), MultiVectorEncoder(str(checkpoints["colbert"]))
    library[0].query_expansion = {"strategy": "min", "length": 24}
    [whole] = predict(query, input_type="query")
    expected = library.encode_query(query, convert_to_numpy=True)
    assert len(expected) > 24
    assert np.array(whole["embeddings"]) == approx(expected, abs=TOLERANCE)
    [cut] = predict(query, input_type="query", overflow="truncate")
    assert (len(cut["embeddings"]), cut["truncated"], whole["truncated"]) == (24, True, False)
    assert predict("rain", query=query, overflow="truncate")[0]["truncated"]


def test_a_query_of_several_windows_scores_every_document(predict):
    asked = np.array(predict(LONG, input_type="query")[0]["embeddings"])
    expected = [(asked @ np.array(r["embeddings"]).T).max(1).sum() for r in predict(SENTENCES[:4])]
    assert [r["score"] for r in predict(SENTENCES[:4], query=LONG)] == approx(expected, rel=1e-5)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0, 2], [1, 2, 3, 0]], ids=str)
def test_documents_may_run_before_the_query(engine, library, order):
    model, request = (
        engine.catalog.find("colbert"),
        RerankRequest(inputs=SENTENCES[:3], query=QUERY),
    )
    job = Job(model.bind(MaxSim).preprocess(request, RequestBudget(NO_LIMITS)))
    job.costs = model.batch_limits.costs(job.batch)
    assert len(job.batch) == 4
    for sequence in order:
        assert not job.future.done()
        batch = job.batch.select([sequence])
        job.deliver([sequence], batch, model.session.run(batch), model, Completed())
    scores = [result["score"] for result in job.future.result(0)]
    assert scores == approx(maxsim(library, QUERY, request.inputs), abs=TOLERANCE)


def test_a_cut_text_keeps_its_marker(predict, library):
    [left] = predict("sky " * 200 + "rain " * 97, truncation_side="left")
    expected = library.encode_document("rain " * 97, convert_to_numpy=True)
    assert np.array(left["embeddings"]) == approx(expected, abs=TOLERANCE)
    [bounded] = predict("the sky is blue", query=QUERY, max_document_tokens=2)
    assert bounded == {"score": approx(maxsim(library, QUERY, ["the sky"])[0]), "truncated": True}
    for options in ({"max_document_windows": 2}, {"max_document_tokens": 150}):
        assert predict(LONG, query=QUERY, **options)[0]["truncated"]


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ("a", {"input_type": "passage"}, "input_type"),
        ("a", {"encoding_format": "int8"}, "encoding_format"),
        (LONG, {"overflow": "error"}, "limit of 100 tokens"),
        (LONG, {"overflow": "error", "query": "a"}, "limit of 100 tokens"),
        ("a", {"overflow": "error", "query": LONG}, "the query is longer"),
    ],
    ids=range(5),
)
def test_bad_requests_name_their_cause(predict, inputs, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        predict(inputs, **options)


def test_base64_holds_the_same_vectors(server):
    body = {"model": "colbert", "inputs": SENTENCES}
    plain, packed = (
        server.post("/v1/multi-vector", json=body | {"encoding_format": kind}).json()["results"]
        for kind in ("float", "base64")
    )
    for ours, theirs in zip(packed, plain, strict=True):
        assert theirs.keys() == {"embeddings", "truncated"}
        vectors = np.frombuffer(base64.b64decode(ours["embeddings"]), "<f4").reshape(ours["shape"])
        assert vectors == approx(np.array(theirs["embeddings"]), abs=1e-5)


def test_every_rerank_route_gives_maxsim_and_reads_the_query_once(server, library):
    documents = SENTENCES[:4] * 40  # Several batches, which the query is in only one of.
    expected = approx(maxsim(library, QUERY, documents), abs=TOLERANCE)
    body = {"model": "colbert", "query": QUERY}
    own = server.post("/v1/multi-vector", json={"model": "colbert", "inputs": documents}).json()
    for route in ("/v1/rerank", "/v2/rerank"):
        reply = server.post(route, json=body | {"documents": documents}).json()
        ranks = sorted(reply["results"], key=lambda rank: rank["index"])
        assert [rank["relevance_score"] for rank in ranks] == expected
        assert reply["meta"]["tokens"]["input_tokens"] == own["usage"]["tokens"] + 24
    for raw_scores in (False, True):
        ranks = server.post("/rerank", json=body | {"texts": documents, "raw_scores": raw_scores})
        assert [r["score"] for r in sorted(ranks.json(), key=lambda r: r["index"])] == expected
    assert "reranker" in server.get("/models/colbert/info").json()["model_type"]
    text = {"name": "text", "datatype": "BYTES", "shape": [len(documents)], "data": documents}
    body = {"inputs": [text], "parameters": {"query": QUERY}, "outputs": [{"name": "score"}]}
    assert (
        server.post("/v2/models/colbert/infer", json=body).json()["outputs"][0]["data"] == expected
    )


def test_grpc(server, predict):
    from tritonclient import grpc

    text = grpc.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array([QUERY], object))
    with grpc.InferenceServerClient(server.grpc_address) as client:
        vectors = client.infer("colbert", [text], parameters={"input_type": "query"})
        score = client.infer("colbert", [text], parameters={"query": "key"}).as_numpy("score")
    [expected] = predict(QUERY, input_type="query")
    found = json.loads(vectors.as_numpy("result")[0])["embeddings"]
    assert np.array(found) == approx(np.array(expected["embeddings"]), abs=1e-5)
    assert score[0] == approx(predict(QUERY, query="key")[0]["score"])


def test_predict_evaluate_and_compare(command, tmp_path, library):  # noqa: F811
    pairs = [(query, text) for query in ("the key", "Where is the cat?") for text in SENTENCES[:4]]
    rows = [{"text": q, "text_pair": d, "score": maxsim(library, q, [d])[0]} for q, d in pairs]
    file = write_json_lines(tmp_path / "pairs.jsonl", rows)
    report = json.loads(command("evaluate", "colbert", file, "--json").stdout)
    assert report["pearson"] == approx(1, abs=1e-4)
    report = json.loads(command("compare", "colbert", "colbert", file, "--json").stdout)
    assert (report["agreement"], report["changed"]) == (1, 0)

    rows = [{"text": row["text_pair"], "score": row["score"]} for row in rows[:4]]
    file = write_json_lines(tmp_path / "texts.jsonl", rows)
    report = json.loads(command("evaluate", "colbert", file, "--query", "the key", "--json").stdout)
    assert report["pearson"] == approx(1, abs=1e-4)
    file = write_json_lines(file, [{"text": row["text"]} for row in rows])
    report = json.loads(command("compare", "colbert", "colbert", file, "--json").stdout)
    assert (report["agreement_on"], report["agreement"]) == ("order by MaxSim", 1)
    ranked = json_lines(command("predict", "colbert", file, "--query", "the key").stdout)
    assert [row["pred_score"] for row in ranked] == approx([row["score"] for row in rows])
    embedded = json_lines(command("predict", "colbert", file, "--input-type", "query").stdout)
    assert {np.shape(row["pred_embeddings"]) for row in embedded} == {(24, 11)}


def test_export_needs_no_torch(repo, tmp_path):
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('berth.__main__')"
    source, without_torch = stanford(tmp_path / "model"), [sys.executable, "-c", script]
    done = run_berth("export", source, "--repo", repo, command=without_torch)
    assert done.returncode == 0, done.stderr
    assert "transformers" not in {check.name for check in read_manifest(repo / "model/1").checks}


def test_int8_is_gated_and_stays_in_the_vector_space(repo, tmp_path, checkpoints):
    export_to(repo, checkpoints["colbert"])
    with pytest.raises(BerthError, match="order by MaxSim"):
        export_to(repo, checkpoints["colbert"], precision="int8", min_agreement=1)
    export_to(repo, checkpoints["colbert"], precision="int8", min_agreement=0.9)
    export_to(repo, checkpoints["colbert"], max_length=50)
    retrained = shutil.copytree(checkpoints["colbert"], tmp_path / "colbert")
    save_file({"linear.weight": torch.randn(11, 32)}, retrained / "1_Dense/model.safetensors")
    export_to(repo, retrained, name="colbert")
    manifests = [read_manifest(repo / f"colbert/{version}") for version in (2, 3, 4)]
    int8, shorter, other = (why_other_space(repo / "colbert/1", own) for own in manifests)
    assert (int8, shorter) == (None, None)
    assert "differ by" in other
    assert [manifest.staged for manifest in manifests] == [False, False, True]


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (stanford, {"task": "embedding"}, "this is a ColBERT model"),
        (stanford, {"max_length": 16}, "pads a query to 32 tokens"),
        (stanford, {"prompts": {"title": "a "}}, "only the prompts query and document"),
        (lambda f: stanford(f, doc_token_id="[unused9]"), {}, r"\[unused9\] is not in the vocab"),
        (lambda f: pylate(f, "modernbert"), {}, "sliding window reaches only 4"),
        (lambda f: pylate(f, "deberta-v2"), {}, "not attended on DeBERTa"),
        (lambda f: pylate(f, "albert"), {}, "can only be traced"),
        (make_checkpoint, {"task": "multi_vector_embedding"}, "not a ColBERT model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(repo, tmp_path, make, options, cause):
    with pytest.raises(BerthError, match=cause):
        export_to(repo, make(tmp_path / "model"), **options)
