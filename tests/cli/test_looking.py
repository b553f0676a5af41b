"""`predict`, `evaluate` and `berth.load` on a source, which they never deploy."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import berth
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.library.finding import find_model
from berth.repository.layout import Repository
from tests.support.checkpoints import edit_json
from tests.support.serving import export_to


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def candidate(tmp_path, checkpoints):
    def candidate(place, like):
        shutil.rmtree(tmp_path / place, ignore_errors=True)
        return shutil.copytree(checkpoints[like], tmp_path / place)

    return candidate


def exports(cache):
    return list(cache.rglob("manifest.json"))


def stars(model, **where):
    with berth.load(model, **where) as loaded:
        return round(loaded.predict("a")[0]["score"], 1)


def test_a_candidate_leaves_the_repository_as_it_was(command, tiny_repo, candidate, cache):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tiny_repo, *tiny_repo.rglob("*")]}

    before, folder = state(), candidate("new/score", like="stars")
    Path("dev.csv").write_text("text,score\na,1\nb,2\n")
    report = json.loads(command("evaluate", "./new/score", "dev.csv", "--json").stdout)
    assert report["model"] == "./new/score"
    [manifest] = exports(cache)
    made = manifest.stat()
    row = json.loads(command("predict", "./new/score", "--text=a").stdout)
    assert round(row["pred_score"], 1) == stars(folder, repo=tiny_repo) == 4.7
    assert stars("score", repo=tiny_repo) != 4.7
    assert [path.stat().st_ino for path in exports(cache)] == [made.st_ino]
    assert state() == before


def test_what_the_repository_holds_is_not_exported_again(tiny_repo, checkpoints, cache):
    assert stars(checkpoints["stars"], repo=tiny_repo) == 4.7
    assert not cache.exists()


def test_a_name_finds_its_source_until_two_have_it(repo, candidate, cache, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        folders = [candidate("a/final", like="stars")] * 2
        assert list(pool.map(lambda folder: stars(folder, repo=repo), folders)) == [4.7, 4.7]
    assert len(exports(cache)) == 1
    assert stars("final", repo=repo) == stars("final@1", repo=repo) == 4.7
    with pytest.raises(BerthError, match="there is no model 'final'"):
        berth.load("final", repo=tmp_path / "another")
    assert stars(candidate("b/final", like="score"), repo=repo) != 4.7
    with pytest.raises(BerthError, match=r"Give its source: .*a/final or .*b/final"):
        berth.load("final", repo=repo)
    assert not repo.exists()


def test_a_removed_name_does_not_find_a_candidate(command, repo, candidate, cache):
    export_to(repo, candidate("old/tickets", like="score"))
    assert stars(candidate("new/tickets", like="stars"), repo=repo) == 4.7
    command("remove", "tickets", "--repo", repo)
    for name in ("tickets", "tickets@1"):
        with pytest.raises(BerthError, match=f"there is no model '{name}'"):
            berth.load(name, repo=repo)


def test_an_unchecked_export_is_used_only_where_no_other_can_be(repo, candidate, cache, caplog):
    def found(source, **settings):
        with find_model(Repository(repo), source, Settings(cache_dir=cache, **settings)) as model:
            return model.repository.root, "misread some tokenizers" in caplog.text

    export_to(repo, folder := candidate("tickets", like="stars"))
    edit_json(repo / "tickets/1/manifest.json", checks=[])
    place, warned = found(str(folder))
    assert (place.is_relative_to(cache), warned) == (True, False)
    assert found(str(folder), backend="triton", triton_url="127.0.0.1:1") == (repo, True)
    caplog.clear()
    edit_json(repo / "tickets/1/manifest.json", source={"id": "a/tickets", "revision": "a" * 40})
    assert found("a/tickets@" + "a" * 40) == (repo, True)


def test_a_changed_source_replaces_its_export_once_that_is_unused(repo, candidate, cache):
    folder = candidate("My Model", like="topics")
    with find_model(Repository(repo), str(folder), Settings(cache_dir=cache)) as found:
        assert stars(candidate("My Model", like="stars"), repo=repo) == 4.7
        assert found.preview()[1].task == "classification"
    assert stars(folder, repo=repo) == 4.7
    assert len(exports(cache)) == 1


def test_with_no_cache_to_write_to_the_export_is_temporary(repo, candidate, cache, caplog):
    cache.touch()
    assert stars(candidate("a", like="stars"), repo=repo) == 4.7
    assert "the export is not kept" in caplog.text
    assert not repo.exists()
