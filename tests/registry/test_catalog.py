import asyncio
import json
import shutil
import threading
from contextlib import closing

import pytest

from berth.engine import model as loading
from berth.engine.engine import Engine
from berth.engine.settings import Settings
from berth.errors import InvalidRequestError, ModelNotFoundError, NotReadyError
from berth.repository.layout import Reference, Repository
from berth.tasks.classification import Classification
from tests.support.checkpoints import edit_json
from tests.support.serving import loaded_models, open_engine, predictor


@pytest.fixture
def repo(repo, tiny_repo):
    """`topics` at versions 1, 2 and 10, and `score`."""
    for name in ("topics", "score"):
        shutil.copytree(tiny_repo / name, repo / name)
    for version in ("2", "10", "11.tmp"):
        shutil.copytree(repo / "topics/1", repo / "topics" / version)
    return repo


def served(engine):
    return [str(model.reference) for model in loaded_models(engine)]


def test_the_newest_version_of_every_model_is_served(repo):
    with open_engine(repo) as engine:
        assert served(engine) == ["score@1", "topics@10"]
        with pytest.raises(ModelNotFoundError, match="score@1, topics@10"):
            predictor(engine, "topics@3")("rain")


def test_wanted_versions_are_served_side_by_side(repo):
    with open_engine(repo, "topics@2", "topics@1") as engine:
        engine.check_ready()
        assert served(engine) == ["topics@1", "topics@2"]
        assert engine.catalog.find("topics@1").version == 1
        assert engine.catalog.find(engine.catalog.name_for(Classification)).version == 2


def test_a_server_is_not_ready_without_what_is_wanted(repo):
    with open_engine(repo, "score", "topics@3") as engine:
        with pytest.raises(NotReadyError, match="topics@3"):
            engine.check_ready()
        with pytest.raises(NotReadyError, match="topics@3"):
            engine.catalog.find("topics")
        assert "score" in predictor(engine, "score")("rain")[0]


def test_a_source_id_names_a_model_unless_two_share_it(repo, checkpoints):
    source = str(checkpoints["score"])
    with open_engine(repo) as engine:
        assert engine.catalog.find(source).name == "score"
    shutil.copytree(repo / "score", repo / "twin")
    with open_engine(repo) as engine, pytest.raises(InvalidRequestError, match="twin") as raised:
        engine.catalog.find(source)
    assert (raised.value.code, raised.value.field) == ("invalid_request", "model")


def flip_a_byte(folder):
    path = folder / "model.onnx.data"
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)


def shift_the_probes(folder):
    [probe] = json.loads((folder / "manifest.json").read_text())["probes"]
    probe["values"][0] += 0.5
    edit_json(folder / "manifest.json", probes=[probe])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_a_byte, "model.onnx.data has changed"),
        (shift_the_probes, "differ from those stored at export"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": 3}'), "format 3"),
        (lambda folder: edit_json(folder / "manifest.json", task="new"), "not know the task new"),
    ],
)
def test_a_damaged_version_is_reported_and_the_one_before_it_serves(repo, damage, cause):
    damage(repo / "topics/10")
    with open_engine(repo) as engine:
        engine.check_ready()
        assert served(engine) == ["score@1", "topics@2"]
        assert cause in engine.catalog.failures[Reference("topics", 10)]


def test_manifest_fields_from_a_later_release_are_ignored(repo):
    edit_json(repo / "score/1/manifest.json", later={"field": 1})
    with open_engine(repo, "score") as engine:
        assert served(engine) == ["score@1"]


def test_the_wait_for_the_first_models_ends_at_a_requests_own_timeout(repo, monkeypatch):
    may_load = threading.Event()
    load = loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *given: may_load.wait(60) and load(*given))
    with closing(Engine(Repository(repo), Settings(threads=1), loads_first=False)) as engine:
        asking = engine.predict(Classification, {"inputs": "rain"}, timeout=0.05)
        try:
            with pytest.raises(NotReadyError):
                asyncio.run(asyncio.wait_for(asking, 30))
        finally:
            may_load.set()
