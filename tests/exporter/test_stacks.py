"""sentence-transformers' other modules and settings, against that library itself."""

import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.numpy import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.sentence_transformer.modules import (
    Dropout,
    LayerNorm,
    Pooling,
    StaticEmbedding,
)
from tokenizers import Tokenizer

from berth.errors import BerthError, InvalidRequestError
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import SENTENCES, edit_json, make_checkpoint, write_json_files
from tests.support.parity import TEXTS, TOLERANCE
from tests.support.serving import export_to, open_engine, predictor

BACKENDS = ["auto", "onnxruntime", "openvino", "torch"]
SAMPLES = [text for text, _ in TEXTS] + ["😀", "😀 " * 30 + "the key"]
PROMPTS = {"query": "where is: ", "document": "the sky "}
WIDTH = 42
FAMILIES = ("bert", "modernbert", "albert")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    odd = {"hidden_size": WIDTH, "num_attention_heads": 3, "intermediate_size": 53}
    return {name: make_checkpoint(folder / name, name, None, **odd) for name in FAMILIES}


@pytest.fixture
def encoder(bases):
    torch.manual_seed(0)
    return lambda family="bert": Transformer(str(bases[family]))


@pytest.fixture
def static(bases):
    def static(family="bert", max_length=None):
        tokenizer = Tokenizer.from_file(str(bases[family] / "tokenizer.json"))
        if max_length:
            tokenizer.enable_truncation(max_length)
        table = torch.randn(tokenizer.get_vocab_size(), WIDTH)
        return StaticEmbedding(tokenizer, table)

    return static


@pytest.fixture
def save(tmp_path):
    def save(*modules, kind=SentenceTransformer, **settings):
        model = kind(modules=list(modules), device="cpu", **settings)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    return save


def layer_norm(width):
    module = LayerNorm(width)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def predictors(repo, backends=BACKENDS):
    for backend in backends:
        with open_engine(repo, backend=backend, device="cpu", threads=1) as engine:
            yield predictor(engine, "model")


def assert_same_vectors(repo, expected, backends=BACKENDS):
    """`expected` has the vectors of `SAMPLES` by `input_type`. Each is sent alone too."""
    for predict in predictors(repo, backends):
        for side, vectors in expected.items():
            options = {"input_type": side, "overflow": "truncate"}
            alone = [predict(text, **options)[0] for text in SAMPLES]
            for results in (predict(SAMPLES, **options), alone):
                found = np.array([result["embedding"] for result in results])
                assert found == approx(vectors, abs=TOLERANCE)


def by_library(folder, sides=(None, "query", "document")):
    model = SentenceTransformer(str(folder), device="cpu")
    encode = {None: model.encode, "query": model.encode_query, "document": model.encode_document}
    return {side: encode[side](SAMPLES) for side in sides}


def assert_same_as_library(repo, folder, backends=BACKENDS):
    export_to(repo, folder)
    assert_same_vectors(repo, by_library(folder), backends)
    return read_manifest(repo / "model/1")


def test_layer_norm_dropout_truncate_dim_and_idle_settings(repo, save, encoder):
    steps = Dense(WIDTH, 23), Dropout(0.5), layer_norm(23), Normalize()
    folder = save(encoder(), Pooling(WIDTH), *steps, truncate_dim=7)
    idle = {"model_args": {"add_pooling_layer": False}, "query_length": None}
    edit_json(folder / "sentence_bert_config.json", **idle)
    manifest = assert_same_as_library(repo, folder)
    assert (manifest.format, manifest.outputs[0].shape[1]) == (1, 7)
    for predict in predictors(repo, ["auto"]):
        assert np.linalg.norm(predict("a", normalize=True)[0]["embedding"]) == approx(1)


@pytest.mark.parametrize(
    ("family", "modes"),
    [
        ("bert", "mean"),
        ("bert", "cls"),
        ("modernbert", ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")),
    ],
)
def test_a_prompt_is_left_out_of_pooling(repo, save, encoder, family, modes):
    folder = save(encoder(family), Pooling(WIDTH, modes, include_prompt=False), prompts=PROMPTS)
    assert assert_same_as_library(repo, folder).format == 2


def test_each_window_leaves_out_the_prompt(repo, save, encoder):
    folder = save(encoder(), Pooling(WIDTH, include_prompt=False), prompts=PROMPTS)
    export_to(repo, folder)
    text = " ".join(SENTENCES[:4])
    for predict in predictors(repo, ["auto"]):
        windows = predict(text, input_type="query", window=24, return_windows=True)[0]["windows"]
    parts = [text[window["start"] : window["end"]] for window in windows]
    expected = SentenceTransformer(str(folder), device="cpu").encode_query(parts)
    assert len(parts) > 1
    assert np.array([w["embedding"] for w in windows]) == approx(expected, abs=TOLERANCE)


def test_a_router_after_a_shared_encoder(repo, save, encoder):
    router = Router.for_query_document([Dense(19, 19), layer_norm(19)], [])
    steps = Dense(WIDTH, 19), router, Dense(19, 13), Normalize()
    folder = save(encoder(), Pooling(WIDTH), *steps, prompts=PROMPTS)
    assert assert_same_as_library(repo, folder).format == 2
    for predict in predictors(repo, ["auto"]):
        [query] = predict("a", input_type="query")
        assert (
            predict("a", input_type="search_query") == predict("a", prompt_name="query") == [query]
        )
        [cut] = predict("a", input_type="query", dimensions=3)
        first = np.array(query["embedding"][:3])
        assert cut["embedding"] == approx(first / np.linalg.norm(first), abs=1e-6)
        with pytest.raises(InvalidRequestError, match="over the model's 13"):
            predict("a", dimensions=14)


def test_a_router_that_holds_the_shared_encoder_and_has_no_default(repo, save, encoder):
    shared, mappings = encoder("modernbert"), {("query", None): "ask", ("document", "text"): "say"}
    routes = {name: [shared, Pooling(WIDTH, "cls"), Dense(WIDTH, 9)] for name in ("ask", "say")}
    folder = save(Router(routes, allow_empty_key=False, route_mappings=mappings))
    export_to(repo, folder)
    assert_same_vectors(repo, by_library(folder, ["query", "document"]))
    for predict in predictors(repo, ["auto"]):
        assert predict("a", input_type="ask") == predict("a", input_type="query")
        assert predict("a") == predict("a", input_type="document")
        with pytest.raises(InvalidRequestError, match="input_type: must name a route"):
            predict("a", input_type="title")


@pytest.fixture
def two_encoders(save, encoder, static):
    router = Router.for_query_document([static()], [encoder(), Pooling(WIDTH)])
    return save(router, Normalize(), prompts=PROMPTS)


def test_routes_with_their_own_encoders_are_exported_one_by_one(tmp_path, two_encoders):
    with pytest.raises(BerthError, match="--route with one of: query, document"):
        export_to(tmp_path / "both", two_encoders)
    with pytest.raises(BerthError, match="no route 'title'"):
        export_to(tmp_path / "both", two_encoders, route="title")
    for side, other in (("query", "document"), ("document", "query")):
        export_to(tmp_path / side, two_encoders, route=side)
        [vectors] = by_library(two_encoders, [side]).values()
        assert_same_vectors(tmp_path / side, {None: vectors, side: vectors})
        for predict in predictors(tmp_path / side, ["auto"]):
            with pytest.raises(InvalidRequestError, match=f"Router: {side}"):
                predict("a", input_type=other)


def test_a_traced_encoder_takes_the_same_steps(repo, save, encoder):
    router = Router.for_query_document([layer_norm(WIDTH)], [Dense(WIDTH, WIDTH)])
    folder = save(encoder("albert"), Pooling(WIDTH), router, truncate_dim=5)
    assert_same_as_library(repo, folder, ["auto"])


@pytest.mark.parametrize(
    ("family", "mode", "outputs"), [("modernbert", "cls", 1), ("bert", "mean", 3)]
)
def test_a_cross_encoder_saved_as_modules(repo, save, encoder, family, mode, outputs):
    hidden = Dense(WIDTH, 17, bias=False, activation_function=torch.nn.GELU())
    scores = Dense(17, outputs, activation_function=None, module_output_name="scores")
    modules = encoder(family), Pooling(WIDTH, mode), hidden, layer_norm(17), scores
    export_to(repo, folder := save(*modules, kind=CrossEncoder))
    pairs = [("Where is the key?", text) for text in SAMPLES if text]
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs, apply_softmax=outputs > 1)
    for predict in predictors(repo):
        for part in (slice(None), slice(1)):
            if outputs == 1:
                results = predict(
                    [d for _, d in pairs[part]], query=pairs[0][0], overflow="truncate"
                )
                found = [result["score"] for result in results]
            else:
                inputs = [{"text": q, "text_pair": d} for q, d in pairs[part]]
                results = predict(inputs, overflow="truncate")
                by_label = (sorted(r["scores"], key=lambda s: s["label"]) for r in results)
                found = [[score["confidence"] for score in own] for own in by_label]
            assert np.array(found) == approx(expected[part], abs=TOLERANCE)


def test_static_embeddings(repo, save, static):
    manifest = assert_same_as_library(repo, save(static(), prompts=PROMPTS))
    assert (manifest.architecture, manifest.limits.max_length) == ("static", 32768)


def test_static_embeddings_in_a_subfolder_with_a_length_and_steps(repo, save, static):
    folder = save(static("modernbert", max_length=20), Dense(WIDTH, 9), Normalize())
    (folder / "0_StaticEmbedding").mkdir()
    for name in ("model.safetensors", "tokenizer.json"):
        shutil.move(folder / name, folder / "0_StaticEmbedding")
    first, *rest = json.loads((folder / "modules.json").read_text())
    write_json_files(folder, {"modules.json": [first | {"path": "0_StaticEmbedding"}, *rest]})
    assert_same_as_library(repo, folder)
    export_to(repo, folder, precision="int8")


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (np.float32, {"normalize": False, "max_length": 20}),
        (np.int8, {"normalize": True, "model_type": "model2vec"}),
    ],
)
def test_model2vec(repo, tmp_path, bases, dtype, config):
    """model2vec truncates, drops unknown tokens, and takes the mean of the weighted rows."""
    (folder := tmp_path / "model").mkdir()
    tokenizer = Tokenizer.from_file(shutil.copy(bases["bert"] / "tokenizer.json", folder))
    random, size = np.random.default_rng(0), tokenizer.get_vocab_size()
    table = random.normal(0, 9, (31, 13)).astype(dtype)
    mapping, weights = random.integers(0, 31, size), random.random(size)
    save_file(
        {"embeddings": table, "mapping": mapping, "weights": weights}, folder / "model.safetensors"
    )
    module = {"idx": 0, "path": ".", "type": "sentence_transformers.models.StaticEmbedding"}
    listing = {} if "model_type" in config else {"modules.json": [module]}
    write_json_files(folder, {"config.json": config, **listing})
    expected = np.zeros((len(SAMPLES), 13))
    for vector, text in zip(expected, SAMPLES, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids[: config.get("max_length", 512)]
        if ids := [own for own in ids if own != tokenizer.token_to_id("[UNK]")]:
            vector[:] = (table[mapping[ids]] * weights[ids, None]).mean(0)
            vector /= np.linalg.norm(vector) if config["normalize"] else 1
    export_to(repo, folder)
    assert_same_vectors(repo, {None: expected})
    assert read_manifest(repo / "model/1").format == 2
    for predict in predictors(repo, ["auto"]):
        assert predict("a 😀", tokenize=True)[0]["unknown"] == [
            {"text": "😀", "start": 2, "end": 3}
        ]
    (folder / "head.safetensors").touch()
    with pytest.raises(BerthError, match="model2vec classifier"):
        export_to(repo, folder)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Gives out the folder `model` as OWNER/model. Returns the names that have been downloaded."""
    source, cache, fetched = tmp_path / "model", tmp_path / "cache" / ("0" * 40), []

    def download(_, revision, allow_patterns, ignore_patterns):
        for path in filter(lambda path: path.is_file(), source.rglob("*")):
            name = path.relative_to(source).as_posix()
            wanted, ignored = (
                any(fnmatch(name, pattern) for pattern in patterns)
                for patterns in (allow_patterns, ignore_patterns)
            )
            if wanted and not ignored:
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, cache / name)
                fetched.append(name)
        return cache

    monkeypatch.setattr("berth.exporter.sources.locating.snapshot_download", download)
    return fetched


def test_only_the_exported_routes_weights_are_downloaded(repo, two_encoders, hub):
    with pytest.raises(BerthError, match="--route"):
        export_to(repo, "owner/model")
    assert not [name for name in hub if name.endswith("safetensors")]
    export_to(repo, "owner/model", route="query")
    weights = {name for name in hub if name.endswith("safetensors")}
    assert weights == {"query_0_StaticEmbedding/model.safetensors"}


def test_a_change_inside_a_router_is_a_new_revision(repo, save, encoder):
    for _ in range(2):
        router = Router.for_query_document([Dense(WIDTH, WIDTH)], [])
        export_to(repo, save(encoder(), Pooling(WIDTH), router))
    first, second = (read_manifest(repo / f"model/{version}") for version in (1, 2))
    assert first.source.revision != second.source.revision
    assert second.staged


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("2_Dense/config.json", {"use_residual": True}, "use_residual and an activation"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish"),
        ("2_Dense/config.json", {"module_output_name": "other"}, "module_output_name of other"),
        ("sentence_bert_config.json", {"model_args": {"is_decoder": True}}, "is_decoder"),
        ("3_Router/router_config.json", {"structure": {"query": ["a"]}}, "no type"),
        (
            "3_Router/router_config.json",
            {"types": {"a": "sentence_transformers.models.CNN"}, "structure": {"query": ["a"]}},
            "Dense, CNN",
        ),
        (
            "3_Router/router_config.json",
            {"types": {"..": "sentence_transformers.models.Dense"}, "structure": {"q": [".."]}},
            "unusual folder",
        ),
        (
            "config_sentence_transformers.json",
            {"model_type": "CrossEncoder"},
            "cross-encoder that has a Router",
        ),
        (
            "config_sentence_transformers.json",
            {"model_type": "MultiVectorEncoder"},
            "only multi-vector encoder",
        ),
    ],
    ids=range(9),
)
def test_a_refusal_comes_before_the_weights(repo, save, encoder, hub, file, changes, cause):
    router = Router.for_query_document([Normalize()], [])
    edit_json(save(encoder(), Pooling(WIDTH), Dense(WIDTH, 5), router) / file, **changes)
    with pytest.raises(BerthError, match=cause):
        export_to(repo, "owner/model")
    assert "modules.json" in hub
    assert "model.safetensors" not in hub
