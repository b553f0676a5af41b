import asyncio
import gc
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import berth
from berth.errors import InvalidRequestError, ModelFailedError
from berth.library.environment import settings_with
from berth.repository.manifest import read_manifest
from tests.support.commands import rounded
from tests.support.faults import Tap
from tests.support.serving import predictor, run_berth, wait_until

TEXTS = ["The ferry left at dawn.", "", "Where is the key? " * 60]


@pytest.fixture(scope="module")
def topics(tiny_repo):
    with berth.load("topics", repo=tiny_repo, task="classification") as model:
        yield model


@pytest.mark.parametrize(
    ("name", "route", "inputs", "options"),
    [
        ("topics", "classify", TEXTS, {"top_k": 2, "overflow": "window"}),
        ("score", "regress", {"text": "a key", "text_pair": "the mat"}, {}),
        ("answers", "answer", [{"question": "Where?", "context": TEXTS[2]}], {"top_k": 2}),
        ("masks", "fill-mask", "The [MASK] left.", {}),
        ("entities", "entities", TEXTS, {"aggregation": "max"}),
        ("nli", "zero-shot", TEXTS, {"labels": ["boats", "cats"]}),
        ("vectors", "embed", TEXTS, {"dimensions": 8}),
        ("vectors", "embed", TEXTS, {"overflow": "window", "return_windows": True}),
    ],
)
def test_results_are_the_servers(server, tiny_repo, name, route, inputs, options):
    reply = server.post(f"/v1/{route}", json={"model": name, "inputs": inputs, **options}).json()
    with berth.load(name, repo=tiny_repo) as model:
        assert model.predict(inputs, **options) == rounded(reply["results"])


def test_more_inputs_than_a_request_holds_come_back_in_order(topics, engine):
    words = ["key", "mat", "the cat sat", "rain", "blue sky"]
    expected = predictor(engine, "topics")(words)
    assert topics.predict(word for word in words * 210) == rounded(expected * 210)
    assert topics.predict([]) == []


def test_it_works_inside_a_running_loop_and_from_threads(topics):
    async def cell():
        return topics.predict(TEXTS)

    with ThreadPoolExecutor(3) as pool:
        alone = [results[0] for results in pool.map(topics.predict, TEXTS)]
    assert asyncio.run(cell()) == rounded(alone)


class Frame(list):
    columns = ("text",)


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        (["a"] * 300 + [{"text": 5}], {}, ("invalid_request", "inputs", 300)),
        (["a", TEXTS[2]], {"overflow": "error"}, ("limit_exceeded", "inputs", 1)),
        (None, {}, ("invalid_request", "inputs", 0)),
        (Frame(["text"]), {}, ("invalid_request", "inputs", None)),
        ("a", {"top": 1}, ("invalid_request", "top", None)),
        ("a", {"model": "tags"}, ("invalid_request", "model", None)),
        ("a", {"labels": ["x"]}, ("wrong_task", None, None)),
    ],
)
def test_a_mistake_is_named_and_the_model_carries_on(topics, inputs, options, expected):
    with pytest.raises(InvalidRequestError) as raised:
        topics.predict(inputs, **options)
    assert (raised.value.code, raised.value.field, raised.value.index) == expected
    assert len(topics.predict("a")) == 1


def test_an_input_that_breaks_the_model_is_named(tiny_repo):
    def spoil_long_rows(feeds, output):
        output[feeds["attention_mask"].sum(axis=1) > 20] = float("nan")

    with berth.load("topics", repo=tiny_repo) as model:
        Tap(model._runner.model, spoil_long_rows)
        with pytest.raises(ModelFailedError, match="NaN") as raised:
            model.predict(TEXTS)
    assert (raised.value.field, raised.value.index) == ("inputs", 2)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("topic", {}, "there is no model 'topic' in .*topics"),
        ("topics@2", {}, "Versions: 1"),
        ("./missing", {}, "there is no folder"),
        ("topics", {"task": "embedding"}, "is a classification model, not embedding"),
        ("topics", {"threads": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_loaded_says_why(tiny_repo, name, options, words):
    with pytest.raises(berth.BerthError, match=words):
        berth.load(name, repo=tiny_repo, **options)


def test_a_damaged_model_says_why(tiny_repo, repo):
    shutil.copytree(tiny_repo / "topics", repo / "topics")
    (repo / "topics/1/tokenizer.json").write_text("{}")
    with pytest.raises(berth.BerthError, match="has changed since it was exported"):
        berth.load("topics", repo=repo)


def test_closing_or_dropping_a_model_ends_its_threads(tiny_repo):
    before = set(threading.enumerate())
    with berth.load("topics@1", repo=tiny_repo) as model:
        assert (model.name, model.version, model.labels[0]) == ("topics", 1, "news")
    assert set(threading.enumerate()) <= before
    with pytest.raises(berth.BerthError, match="closed"):
        model.predict("a")
    berth.load("topics", repo=tiny_repo).predict("a")
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_source_is_loaded_as_it_is_beside_a_shaped_export(repo, checkpoints):
    source = checkpoints["topics"]
    for _ in range(2):
        assert (
            berth.export(source, repo=repo, labels=("x", "y", "z"), if_changed=True) == "topics@1"
        )
    assert read_manifest(repo / "topics/1").settings == {"labels": ["x", "y", "z"]}
    with berth.load(source, repo=repo) as model:
        assert repr(model) == "<berth.Model topics@1 (classification)>"
        assert model.labels == ["news", "sport", "weather"]
    assert not (repo / "topics/2").exists()
    with pytest.raises(berth.BerthError) as raised:
        berth.export(source, repo=repo, precision="int4")
    assert raised.value.field == "precision"
    with pytest.raises(berth.BerthError, match="--inputs is for an ONNX file"):
        berth.export(source, repo=repo, inputs=("input_ids",))


def test_the_variables_count_as_for_the_commands(repo, checkpoints, tmp_path, monkeypatch):
    def settings(**arguments):
        with berth.load("stars", **arguments) as model:
            return model._runner._engine.settings

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BERTH_REPO", str(repo))
    berth.export(checkpoints["stars"])
    assert (repo / "stars/1").is_dir()
    with pytest.raises(berth.BerthError, match="there is no model 'stars' in elsewhere"):
        berth.load("stars", repo="elsewhere")
    monkeypatch.setenv("BERTH_THREADS", "3")
    assert (settings().threads, settings(threads=1).threads) == (3, 1)
    monkeypatch.setenv("BERTH_BACKEND", "triton")
    monkeypatch.setenv("BERTH_TRITON_URL", "no-port")
    with pytest.raises(berth.BerthError, match="not 'no-port'"):
        settings()
    assert settings(backend="onnxruntime").triton_url is None
    monkeypatch.setenv("BERTH_THREADS", "many")
    with pytest.raises(berth.BerthError, match=r"^BERTH_THREADS: "):
        settings()


@pytest.mark.parametrize(
    ("variable", "argument", "expected"),
    [
        ("", None, ("auto", "cuda:1")),
        ("", "onnxruntime", ("onnxruntime", "cuda:1")),
        ("onnxruntime", "auto", ("auto", "cuda:1")),
        ("", "native", ("native", None)),
        ("tensorrt", "auto", ("auto", None)),
    ],
)
def test_the_device_variable_counts_for_its_own_backend(monkeypatch, variable, argument, expected):
    monkeypatch.setenv("BERTH_BACKEND", variable)
    monkeypatch.setenv("BERTH_DEVICE", "cuda:1")
    settings = settings_with(backend=argument)
    assert (settings.backend, settings.device) == expected


def test_imports_stay_light():
    script = (
        "import sys, berth; assert not {'numpy', 'pydantic'} & {*sys.modules};"
        "import berth.cli.app, berth.server.server; berth.cli.app.make_app();"
        "print({'berth.files', 'ijson', 'pyarrow', 'simplejson', 'transformers'} & {*sys.modules})"
    )
    outcome = run_berth("-c", script, command=[sys.executable])
    assert outcome.stdout == "set()\n", outcome.stderr
