"""A server follows promotions and rollbacks."""

import asyncio
import os
import shutil
import threading
from collections import Counter
from copy import copy
from functools import partial

import numpy as np
import pytest
from pytest import approx
from tritonclient.grpc import InferenceServerClient, InferInput

from berth.engine import model as loading
from berth.engine.trace import Trace
from berth.errors import ModelNotFoundError, NotReadyError
from berth.repository import removing
from berth.repository.layout import Reference, Repository
from berth.repository.promoting import promote, roll_back, start_trial
from berth.tasks.regression import Regression
from tests.support.faults import Tap
from tests.support.releases import publish_copy
from tests.support.serving import (
    ask,
    export_to,
    open_engine,
    predictor,
    refresh,
    running_server,
    wait_until,
)
from tests.support.traffic import traffic

STARS = approx(4.7)


@pytest.fixture
def repository(repo, tiny_repo):
    """model@1 is live. model@2 is staged, and always says 4.7."""
    publish_copy(repo, tiny_repo / "score/1")
    publish_copy(repo, tiny_repo / "stars/1", staged=True)
    return Repository(repo)


def sample(engine, name, **labels):
    labels = {"model": "model", "version": "2"} | labels
    return engine.metrics.registry.get_sample_value(f"berth_{name}", labels) or 0


def versions_for(engine, keys):
    async def one(key):
        reply = await engine.predict(Regression, {"inputs": "a"}, Trace(routing_key=key))
        return reply["version"]

    async def each():
        return await asyncio.gather(*map(one, keys))

    return asyncio.run(each())


@pytest.mark.parametrize(
    "flags",
    [[], ["--workers=2"], ["--max-memory=100MB"]],
    ids=["one process", "workers", "a budget"],
)
def test_no_request_fails_across_20_promotions_and_rollbacks(repository, flags):
    # Polls are far apart, so it is the release file that the server follows.
    with (
        running_server("--repo", repository.root, "--poll-interval=3600", *flags) as server,
        traffic(server, "/v1/regress", {"inputs": "the key"}, clients=2) as replies,
        traffic(server, "/v1/regress", {"inputs": "a", "model": "model@1"}, clients=1) as pinned,
    ):

        def wait_for(version):
            seen = len(replies)
            wait_until(
                lambda: [r.json().get("version") for r in replies[seen:][-4:]] == [version] * 4
            )

        for _ in range(10):
            promote(repository, "model", 2)
            wait_for(2)
            roll_back(repository, "model")
            wait_for(1)
        assert "version 2 is live" in server.log
    assert {reply.status_code for reply in [*replies, *pinned]} == {200}
    said = {(r.headers["x-berth-model"], r.json()["results"][0]["score"] == STARS) for r in replies}
    assert said == {("model@1", False), ("model@2", True)}
    assert {reply.json()["version"] for reply in pinned} == {1}


def test_a_canary_gets_its_share_and_keeps_its_callers_as_that_grows(repository):
    keys, sides = [f"user {number}" for number in range(200)], {}
    for share in (0.1, 0.5):
        start_trial(repository, "model", 2, share)
        with open_engine(repository.root) as engine:
            sides[share] = versions_for(engine, keys)
            assert versions_for(engine, keys) == sides[share]
            assert sides[share].count(2) / 200 == approx(share, abs=0.07)
            assert 0 < versions_for(engine, [""] * 200).count(2) / 200 == approx(share, abs=0.2)
            assert sample(engine, "release", role="canary") == share
            assert predictor(engine, "model@1")("a")[0]["score"] != STARS
    assert (2, 1) not in zip(sides[0.1], sides[0.5], strict=True)


def test_every_route_keeps_a_caller_on_one_side_and_names_the_version(repository):
    start_trial(repository, "model", 2, 0.5)
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a"]}
    bodies = {
        "/v1/regress": {"inputs": "a"},
        "/models/model": {"inputs": "a"},
        "/v2/rerank": {"query": "a", "documents": ["b"]},
        "/v2/models/model/infer": {"inputs": [tensor]},
    }
    text = InferInput("text", [1], "BYTES").set_data_from_numpy(np.array(["a"], object))
    with (
        running_server("--repo", repository.root, "--access-log") as server,
        InferenceServerClient(server.grpc_address) as client,
    ):
        sides = Counter()
        for key in ({"x-berth-routing-key": f"secret{number}"} for number in range(12)):
            replies = [server.post(path, json=body, headers=key) for path, body in bodies.items()]
            version = client.infer("model", [text], headers=key).get_response().model_version
            named = {reply.raise_for_status().headers["x-berth-model"] for reply in replies}
            assert named == {f"model@{version}"}
            sides[version] += 5
        assert len(sides) == 2
        counted = 'berth_request_seconds_count{model="model",version="2"}'
        assert server.metric(counted) == sides["2"]
        wait_until(lambda: server.log.count("ok model@2") == sides["2"])
        assert "secret" not in server.log
        listed = [
            (m["version"], m["role"], m["share"]) for m in server.get("/v1/models").json()["data"]
        ]
        assert listed == [(2, "canary", 0.5), (1, "live", 0.5)]


@pytest.mark.parametrize("budget", [None, "100MB"])
@pytest.mark.parametrize("share", [0.9, 1], ids=["canary", "live"])
def test_a_version_that_cannot_load_costs_no_request(repository, budget, share):
    start_trial(repository, "model", 2, share) if share < 1 else promote(repository, "model", 2)
    (repository.root / "model/2/model.onnx.data").write_bytes(b"cut short")
    with open_engine(repository.root, max_memory=budget) as engine:
        assert versions_for(engine, [""] * 20) == [1] * 20
        assert "model.onnx.data" in engine.catalog.failures[Reference("model", 2)]
        with pytest.raises(NotReadyError):
            predictor(engine, "model@2")("a")
        engine.check_ready()


def test_a_damaged_release_file_changes_nothing(repository):
    start_trial(repository, "model", 2, 0.5)
    with open_engine(repository.root, poll_interval=0.02) as engine:
        (repository.root / "model/release.json").write_text("{")
        assert "release.json" in wait_until(lambda: engine.catalog.failures)[Reference("model")]
        assert set(versions_for(engine, map(str, range(20)))) == {1, 2}
    with open_engine(repository.root) as engine, pytest.raises(NotReadyError):
        predictor(engine, "model")("a")


def test_a_staged_version_that_is_copied_slowly_never_goes_live(repository, tmp_path):
    staged = shutil.move(repository.root / "model/2", tmp_path)
    with open_engine(repository.root, poll_interval=0) as engine:
        (repository.root / "model/2").mkdir()
        for name in sorted(os.listdir(staged), key=lambda name: name == "manifest.json"):
            shutil.copy(f"{staged}/{name}", repository.root / "model/2")
            refresh(engine)
            assert versions_for(engine, [""]) == [1]
        assert not engine.catalog.failures


def test_a_removal_of_another_model_holds_up_no_promotion(repository, tiny_repo):
    publish_copy(repository.root, tiny_repo / "score/1", "other")
    with open_engine(repository.root, poll_interval=3600) as engine:
        removing.remove(repository, Reference("other"))
        promote(repository, "model", 2)
        wait_until(lambda: engine.catalog.find("model").version == 2)
        assert predictor(engine, "other")("a")


def test_a_promotion_during_the_first_load_is_followed(repository, monkeypatch):
    def promote_and_load(*arguments):
        monkeypatch.undo()
        promote(repository, "model", 2)
        return loading.load_model(*arguments)

    monkeypatch.setattr(loading, "load_model", promote_and_load)
    with open_engine(repository.root, poll_interval=3600) as engine:
        wait_until(lambda: engine.catalog.find("model").version == 2)


def test_a_staged_version_that_is_pinned_never_answers_for_the_live_one(repository):
    removing.remove(repository, Reference("model", 1))
    with open_engine(repository.root, "model", "model@2") as engine:
        with pytest.raises(ModelNotFoundError):
            predictor(engine, "model")("a")
        with pytest.raises(NotReadyError):
            engine.check_ready()


def test_a_number_reaches_any_version_until_it_is_removed(repository, tiny_repo, monkeypatch):
    with open_engine(repository.root, poll_interval=0) as engine:
        publish_copy(repository.root, tiny_repo / "stars/1", "new", staged=True)
        assert predictor(engine, "new@1")("a")[0]["score"] == STARS
        for loads in (1, 2):
            monkeypatch.setattr("berth.registry.store.IDLE_SECONDS", 3600)
            assert [predictor(engine, "model@2")("a")[0]["score"] for _ in "ab"] == [STARS] * 2
            assert sample(engine, "model_loads_total") == loads
            monkeypatch.setattr("berth.registry.store.IDLE_SECONDS", 0)
            wait_until(lambda: sample(engine, "model_unloads_total") == loads)  # noqa: B023
        removing.remove(repository, Reference("model", 2))
        wait_until(lambda: not asyncio.run(engine.router._unrouted("model@2")))
        with pytest.raises(ModelNotFoundError):
            predictor(engine, "model@2")("a")
        refresh(engine)
        with pytest.raises(ModelNotFoundError):
            predictor(engine, "new")("a")


def test_few_old_versions_are_held_at_once(repository, tiny_repo):
    staged = [publish_copy(repository.root, tiny_repo / "stars/1", staged=True) for _ in range(6)]
    with open_engine(repository.root) as engine:
        for version in staged:
            assert predictor(engine, f"model@{version}")("a")[0]["score"] == STARS
        unloads = [sample(engine, "model_unloads_total", version=str(n)) for n in staged]
    assert unloads == [1, 1, 0, 0, 0, 0]


def test_the_model_flag_bounds_what_a_number_reaches(repository, tiny_repo):
    publish_copy(repository.root, tiny_repo / "score/1", "other")
    promote(repository, "model", 2)
    for wanted, refused in [("model", "other@1"), ("model@1", "model@2")]:
        with open_engine(repository.root, wanted) as engine:
            assert predictor(engine, "model@1")("a")
            assert versions_for(engine, [""]) == [2 if wanted == "model" else 1]
            with pytest.raises(ModelNotFoundError):
                predictor(engine, refused)("a")


def shadowed(engine, version="2"):
    outcomes = ("agreed", "differed", "failed", "skipped")
    counts = {
        o: sample(engine, "shadow_inputs_total", outcome=o, version=version) for o in outcomes
    }
    return {outcome: count for outcome, count in counts.items() if count}


def await_spare_capacity(engine):
    """A worker frees its cores just after it has answered, and a copy would not wait for that."""
    engine._shadows._has_spare_capacity = partial(wait_until, engine._shadows._has_spare_capacity)


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


@pytest.mark.parametrize("budget", [None, "100MB"])
@pytest.mark.parametrize(("files", "outcome"), [("score", "agreed"), ("stars", "differed")])
def test_a_shadow_is_compared_and_never_answers(repository, tiny_repo, files, outcome, budget):
    version = publish_copy(repository.root, tiny_repo / files / "1", staged=True)
    start_trial(repository, "model", version, 0)

    async def scenario():
        assert all(result["score"] != STARS for result in await ask(engine, "model", ["a", "b"]))
        assert await until(lambda: shadowed(engine, "3")) == {outcome: 2}

    with open_engine(repository.root, max_memory=budget) as engine:
        await_spare_capacity(engine)
        asyncio.run(scenario())


def test_a_shadow_uses_its_own_tokenizer_for_every_option(repo, tiny_repo):
    publish_copy(repo, tiny_repo / "nli/1"), publish_copy(repo, tiny_repo / "nli/1", staged=True)
    start_trial(Repository(repo), "model", 2, 0)

    async def scenario():
        await ask(engine, "model", "rain", labels=["wet", "dry"])
        assert await until(lambda: shadowed(engine)) == {"agreed": 1}
        assert "wet" in " ".join(tokenized)

    with open_engine(repo) as engine:
        shadow, tokenized = engine.catalog.find("model@2"), []
        shadow.tensorizer = spy = copy(shadow.tensorizer)
        tokenize = spy.tokenize
        spy.tokenize = lambda text, *rest: tokenized.append(text) or tokenize(text, *rest)
        await_spare_capacity(engine)
        asyncio.run(scenario())


def test_a_shadow_with_another_best_label_differs_under_top_k(repo, checkpoints):
    for labels, stage in ((["a", "b", "c"], False), (["x", "y", "z"], True)):
        export_to(repo, checkpoints["nli"], name="model", defaults={"labels": labels}, stage=stage)
    start_trial(Repository(repo), "model", 2, 0)

    async def scenario():
        [result] = await ask(engine, "model", "rain", top_k=1)
        assert result["confidence"] < 0.5
        assert await until(lambda: shadowed(engine)) == {"differed": 1}

    with open_engine(repo) as engine:
        await_spare_capacity(engine)
        asyncio.run(scenario())


def test_a_shadow_that_hangs_or_fails_changes_no_reply(repository):
    start_trial(repository, "model", 2, 0)
    policies = []

    def fail(*_):
        policies.append(os.sched_getscheduler(threading.get_native_id()))
        raise RuntimeError

    async def scenario():
        tap.open.clear()
        expected = await ask(engine, "model", "a")
        await until(lambda: tap.batches)
        assert [await ask(engine, "model", "a") for _ in range(19)] == [expected] * 19
        assert shadowed(engine)["skipped"] >= 16
        tap.open.set()
        await until(lambda: sum(shadowed(engine).values()) == 20)

    with open_engine(repository.root, threads=1) as engine:
        speed = (shadow := engine.catalog.find("model@2")).seconds_per_token
        tap = Tap(shadow, fail)
        await_spare_capacity(engine)
        asyncio.run(scenario())
        assert shadowed(engine).keys() == {"failed", "skipped"}
    assert set(policies) == {os.SCHED_IDLE}
    assert shadow.seconds_per_token == speed


def test_a_shadow_gets_nothing_while_requests_wait(repository):
    start_trial(repository, "model", 2, 0)

    async def scenario():
        await ask(engine, "model", "a")
        live.open.clear()
        held = asyncio.create_task(ask(engine, "model", "a"))
        assert await until(lambda: shadowed(engine)) == {"skipped": 1}
        assert not shadow.batches
        live.open.set()
        await held

    with open_engine(repository.root, threads=1) as engine:
        live, shadow = (Tap(engine.catalog.find(f"model@{version}")) for version in (1, 2))
        asyncio.run(scenario())
