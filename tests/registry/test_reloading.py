"""A running server follows its repository."""

import asyncio
import shutil
import threading
import weakref
from unittest.mock import Mock

import pytest
from pytest import approx

from berth.backends.auto import AutoBackend
from berth.engine.engine import passes
from berth.repository import publishing, removing
from berth.repository.layout import Reference, Repository
from tests.support.faults import Tap
from tests.support.serving import (
    ask,
    loaded_models,
    open_engine,
    predictor,
    refresh,
    running_server,
    wait_until,
)
from tests.support.traffic import traffic


@pytest.fixture
def publish(repo, tiny_repo, tmp_path):
    def publish(files, name="model"):
        built = shutil.copytree(tiny_repo / files / "1", tmp_path / "built", dirs_exist_ok=True)
        return publishing.publish(Repository(repo), Reference(name), built).version

    publish("score")
    return publish


def remove(repo, text):
    removing.remove(Repository(repo), Reference.parse(text))


def wait_to_serve(engine, *references):
    wait_until(
        lambda: [str(model.reference) for model in loaded_models(engine)] == list(references)
    )


def test_no_request_fails_across_20_switches(publish, repo):
    with (
        running_server("--repo", repo, "--poll-interval=0.05") as server,
        traffic(server, "/v1/regress", {"inputs": "the key"}) as replies,
    ):

        def wait_for(version):
            wait_until(lambda: replies and replies[-1].json().get("version") == version)

        for _ in range(10):
            wait_for(version := publish("stars"))
            remove(repo, f"model@{version}")
            wait_for(1)
    assert {reply.status_code for reply in replies} == {200}
    answers = {
        (r.json()["version"], r.json()["results"][0]["score"] == approx(4.7)) for r in replies
    }
    assert answers == {(version, version > 1) for version in range(1, 12)}


def test_a_request_in_flight_finishes_on_the_old_version_which_is_then_freed(publish, repo):
    with open_engine(repo, poll_interval=0.02, threads=1) as engine:
        old = weakref.ref(engine.catalog.find("model"))
        tap = Tap(old())
        tap.open.clear()

        async def scenario():
            request = asyncio.create_task(ask(engine, "model", ["rain " * 120] * 20))
            await asyncio.to_thread(wait_until, lambda: tap.batches)
            publish("stars")
            wait_to_serve(engine, "model@2")
            tap.open.set()
            return await request

        assert all(result["score"] != approx(4.7) for result in asyncio.run(scenario()))
        assert predictor(engine, "model")("rain")[0]["score"] == approx(4.7)
        wait_until(lambda: old() is None)


def test_models_come_and_go(publish, repo):
    with open_engine(repo, poll_interval=0.02) as engine:
        publish("topics", name="other")
        wait_to_serve(engine, "model@1", "other@1")
        remove(repo, "model")
        wait_to_serve(engine, "other@1")


def test_a_pinned_version_is_held_and_a_wanted_one_awaited(publish, repo):
    with open_engine(repo, "model@1", "other", poll_interval=0.02) as engine:
        assert not passes(engine.check_ready)
        publish("stars")
        remove(repo, "model@1")
        publish("topics", name="other")
        wait_to_serve(engine, "model@1", "other@1")
        engine.check_ready()


def test_a_corrupt_version_is_reported_once_and_taken_when_it_is_mended(publish, repo, tiny_repo):
    with running_server("--repo", repo, "--poll-interval=0.02") as server:
        half_copied = shutil.copytree(tiny_repo / "stars/1", repo.parent / "2")
        (half_copied / "model.onnx.data").write_bytes(b"cut short")
        half_copied.rename(repo / "model/2")
        [failure] = wait_until(lambda: server.get("/v1/models").json()["failed"])
        assert (failure["id"], failure["version"]) == ("model", 2)
        assert server.post("/v1/regress", json={"inputs": "a"}).json()["version"] == 1

        mended = shutil.copy(tiny_repo / "stars/1/model.onnx.data", repo.parent)
        shutil.move(mended, repo / "model/2/model.onnx.data")
        wait_until(lambda: server.get("/v1/models/model").json()["version"] == 2)
        assert server.get("/v1/models").json()["failed"] == []
        wait_until(lambda: "Loaded model@2" in server.log)
        assert server.log.count(f"Cannot serve model@2: {failure['error']}") == 1


def test_a_repository_that_is_away_changes_nothing(publish, repo, caplog):
    with open_engine(repo, poll_interval=0.02) as engine:
        repo.rename(repo.with_name("elsewhere"))
        wait_until(lambda: "Cannot read the repository" in caplog.text)
        assert predictor(engine, "model")("rain")


def test_a_load_that_failed_for_a_passing_reason_is_tried_again(publish, repo, monkeypatch):
    monkeypatch.setattr("berth.registry.store.RETRY_SECONDS", 0.1)
    with open_engine(repo, poll_interval=0.02) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("berth.backends.auto.AutoBackend.open", Mock(side_effect=MemoryError))
            publish("stars")
            wait_until(lambda: engine.catalog.failures)
        wait_to_serve(engine, "model@2")


def test_a_load_that_hangs_fails_and_blocks_no_later_one(publish, repo, monkeypatch):
    hang = threading.Event()
    with open_engine(repo, poll_interval=0) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("berth.registry.store.LOAD_SECONDS", 0.1)
            patch.setattr(AutoBackend, "open", lambda *_: hang.wait(60))
            publish("stars")
            refresh(engine)
        assert engine.catalog.failures.keys() == {Reference("model", 2)}
        publish("stars")
        refresh(engine)
        assert engine.catalog.find("model").version == 3
        hang.set()
