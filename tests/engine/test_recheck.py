"""Serving a version that holds both precisions."""

import asyncio
import json
import logging
import math
import shutil
import threading
import weakref
from contextlib import closing
from dataclasses import replace

import pytest
from pytest import approx

from berth.backends.base import Session
from berth.backends.gpu import CudaBackend, TensorRtBackend
from berth.backends.onnx_runtime import CpuBackend
from berth.backends.triton import TritonBackend
from berth.engine.model import load_model
from berth.engine.peers import Peers
from berth.engine.settings import Settings
from berth.errors import DeadlineExceededError, ModelFailedError, NotReadyError, OverloadedError
from berth.evaluation.examples import Example
from berth.evaluation.masks import Masks
from berth.library.runner import Runner
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import read_manifest
from berth.tasks.classification import Classification
from tests.support.checkpoints import SENTENCES
from tests.support.commands import rounded
from tests.support.faults import skip_ahead
from tests.support.parity import sample_inputs
from tests.support.serving import ask, export_to, open_engine, predictor, refresh, running_server

NAMES = ["topics", "nli", "answers", "masks", "entities"]
ALWAYS, NEVER = 1e9, 0.0


@pytest.fixture(scope="module")
def both(tmp_path_factory, checkpoints):
    root = tmp_path_factory.mktemp("both")
    for name in NAMES:
        export_to(root, checkpoints[name], precision="int8", recheck=True, min_agreement=0.0)
    return root


@pytest.fixture
def rechecking(both):
    with open_engine(both, "topics", threads=1) as engine:
        engine.catalog.find("topics").second_pass.threshold = ALWAYS
        yield engine


class Held(Session):
    """Notes the sizes of a model's batches, which wait while `open` is clear."""

    def __init__(self, model, fault=None):
        self._session, self._fault, model.session = model.session, fault, self
        self.batches, self.open = [], threading.Event()
        self.open.set()

    def run(self, batch, *, intra_op=False):
        self.batches.append(len(batch))
        assert self.open.wait(60)
        if self._fault:
            self._fault(batch)
        return self._session.run(batch, intra_op=intra_op)


def passes_of(engine):
    model = engine.catalog.find("topics")
    return Held(model), Held(model.second_pass.model)


def count(engine, metric, name="topics"):
    return engine.metrics.registry.get_sample_value(
        f"berth_{metric}_total", {"model": name, "version": "1"}
    )


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("topics", {"overflow": "window"}),
        ("nli", {"labels": ["a", "b", "c"]}),
        ("answers", {"allow_no_answer": True, "max_length": 32}),
    ],
)
def test_a_close_call_gets_all_of_fp32s_result(both, engine, name, options):
    inputs = sample_inputs(engine.catalog.find(name).manifest.task)
    inputs = SENTENCES[:3] if "labels" in options else inputs
    expected = predictor(engine, name)(inputs, **options)
    with open_engine(both, name) as served:
        second_pass, predict = served.catalog.find(name).second_pass, predictor(served, name)
        second_pass.threshold = NEVER
        assert predict(inputs, **options) != rounded(expected)
        assert count(served, "rechecks", name) == 0
        second_pass.threshold = float("inf")
        assert predict(inputs, **options) == rounded(expected)
        assert count(served, "margin_checks", name) == 2 * len(inputs)


def test_evaluating_masks_runs_close_calls_again(both, tiny_repo):
    examples = [Example("", {"text": text}, []) for text in SENTENCES]

    def losses(root, threshold=None):
        with closing(Runner(Repository(root), Reference("masks"), Settings())) as runner:
            if threshold is not None:
                runner.model.second_pass.threshold = threshold
            results = Masks(runner.model.manifest).results(runner, examples, {})
            return [guess.loss for _, guesses in results for guess in guesses]

    assert losses(both, ALWAYS) == approx(losses(tiny_repo), abs=1e-4)
    assert losses(both, NEVER) != approx(losses(tiny_repo), abs=1e-4)


def test_only_close_calls_run_again_whatever_their_neighbours(rechecking, engine):
    second_pass, predict = (
        rechecking.catalog.find("topics").second_pass,
        predictor(rechecking, "topics"),
    )
    second_pass.threshold, exact = NEVER, predictor(engine, "topics")(SENTENCES)
    first = predict(SENTENCES)
    margins = [math.log(r["scores"][0]["confidence"] / r["scores"][1]["confidence"]) for r in first]
    second_pass.threshold = threshold = sum(sorted(margins)[2:4]) / 2
    expected = [a if m < threshold else b for a, b, m in zip(exact, first, margins, strict=True)]
    assert predict(SENTENCES) == rounded(expected)
    assert count(rechecking, "rechecks") == 3
    assert [predict(text)[0] for text in SENTENCES] == rounded(expected)


def test_second_passes_are_batched_and_their_tokens_count_once(rechecking):
    first, second = passes_of(rechecking)
    reply = asyncio.run(rechecking.predict(Classification, {"inputs": ["the key"] * 5}))
    assert (first.batches, second.batches, reply["usage"]) == ([5], [5], {"tokens": 20})


def test_a_large_request_is_answered_in_order(both, engine):
    inputs = [f"{text} {'rain ' * n}" for n in range(12) for text in SENTENCES]
    with open_engine(both, "topics", max_batch_tokens=128) as served:
        served.catalog.find("topics").second_pass.threshold = ALWAYS
        assert predictor(served, "topics")(inputs) == rounded(predictor(engine, "topics")(inputs))


def test_admission_prices_second_passes_and_never_refuses_one(rechecking):
    model, (first, _) = rechecking.catalog.find("topics"), passes_of(rechecking)
    second_pass = model.second_pass

    async def scenario():
        first.open.clear()
        running = asyncio.create_task(ask(rechecking, "topics", "first"))
        await until(lambda: first.batches)
        second_pass.share, second_pass.model.seconds_per_token = 0.0, 1e6
        waiting = [asyncio.create_task(ask(rechecking, "topics", "rain")) for _ in range(3)]
        await until(lambda: rechecking.metrics.registry.get_sample_value("berth_queue_rows") == 3)
        second_pass.share = 0.01
        with pytest.raises(OverloadedError):
            await ask(rechecking, "topics", "rain")
        first.open.set()
        return await asyncio.gather(running, *waiting)

    assert len(asyncio.run(scenario())) == count(rechecking, "rechecks") == 4
    assert second_pass.share > 0.01


async def leave_a_second_pass_waiting(engine, **options):
    """A request of two inputs. The second pass of one is held, and the other's is in the queue."""
    exact = engine.catalog.find("topics").second_pass.model
    exact.batch_limits = replace(exact.batch_limits, max_rows=1)
    second = Held(exact)
    second.open.clear()
    request = engine.predict(Classification, {"inputs": ["rain", "rain"]}, **options)
    task = asyncio.create_task(request)
    await until(lambda: second.batches)
    assert queued(engine) == 1
    return task, second


def queued(engine):
    return engine.metrics.registry.get_sample_value("berth_queue_rows")


@pytest.mark.parametrize("error", [asyncio.CancelledError, DeadlineExceededError])
def test_a_second_pass_leaves_the_queue_with_its_request(rechecking, error):
    async def scenario():
        task, second = await leave_a_second_pass_waiting(rechecking, timeout=50)
        skip_ahead(50) if error is DeadlineExceededError else task.cancel()
        with pytest.raises(error):
            await task
        await until(lambda: not queued(rechecking))
        second.open.set()
        await ask(rechecking, "topics", "rain")
        return second.batches

    assert asyncio.run(scenario()) == [1, 1]


@pytest.mark.parametrize("stops", [False, True])
def test_no_second_pass_starts_once_the_request_or_the_server_has_ended(rechecking, stops):
    first, second = passes_of(rechecking)

    async def scenario():
        first.open.clear()
        task = asyncio.create_task(ask(rechecking, "topics", "rain"))
        await until(lambda: first.batches)
        if stops:
            rechecking._scheduler._abandon_queue()
        else:
            task.cancel()
            await asyncio.wait([task])
        first.open.set()
        with pytest.raises(NotReadyError if stops else asyncio.CancelledError):
            await task

    asyncio.run(scenario())
    rechecking._scheduler.close()
    assert (second.batches, queued(rechecking)) == ([], 0)


def test_a_fault_in_a_second_pass_names_its_input(rechecking):
    def fail_on_the_longer(batch):
        if batch.lengths.max() > 3:
            raise RuntimeError("injected")

    Held(rechecking.catalog.find("topics").second_pass.model, fail_on_the_longer)
    with pytest.raises(ModelFailedError) as raised:
        predictor(rechecking, "topics")(["rain", "the key"])
    assert (raised.value.field, raised.value.index) == ("inputs", 1)


@pytest.fixture
def copied(both, repo):
    shutil.copytree(both / "topics", repo / "topics")
    return repo / "topics/1"


@pytest.mark.parametrize("name", ["model.onnx.data", "model.onnx.data.int8"])
def test_both_halves_are_verified(repo, copied, name):
    (copied / name).write_bytes(b"other")
    with open_engine(repo) as engine:
        assert f"{name} has changed" in engine.catalog.failures[Reference("topics", 1)]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_both_halves_must_give_their_stored_answers(repo, copied, precision):
    manifest = json.loads((copied / "manifest.json").read_text())
    (manifest["recheck"] if precision == "int8" else manifest)["probes"][0]["values"][0] += 5
    (copied / "manifest.json").write_text(json.dumps(manifest))
    with open_engine(repo) as engine:
        assert f"{precision} allows" in engine.catalog.failures[Reference("topics", 1)]


def test_a_poll_finds_nothing_changed(rechecking):
    model = rechecking.catalog.find("topics")
    refresh(rechecking)
    assert rechecking.catalog.find("topics") is model


class Watching(CpuBackend):
    def __init__(self):
        super().__init__(Settings(threads=1))
        self.opened, self.weights, self.held = [], [], []

    def open(self, version):
        self.opened.append((version.manifest.precision, sorted(version.contents)))
        self.held += [earlier() is not None for earlier in self.weights]
        self.weights.append(weakref.ref(version.contents["model.onnx.data"]))
        return super().open(version)


FILES = ["encoder.json", "model.onnx", "model.onnx.data", "tokenizer.json"]


def test_a_backend_sees_two_plain_versions_one_after_the_other(copied):
    backend = Watching()
    load_model(Reference("topics", 1), copied, backend.settings, backend, Peers())
    assert (backend.opened, backend.held) == ([("fp32", FILES), ("int8", FILES)], [False])


@pytest.mark.parametrize("kind", [CudaBackend, TensorRtBackend, TritonBackend])
def test_a_gpu_gets_the_fp32_half_alone(copied, caplog, kind):
    backend = Watching()
    backend.runs_int8 = kind.runs_int8
    with caplog.at_level(logging.INFO):
        model = load_model(Reference("topics", 1), copied, backend.settings, backend, Peers())
    assert (backend.opened, model.second_pass, model.precision) == ([("fp32", FILES)], None, "fp32")
    assert "topics@1 runs in fp32 alone" in caplog.text


def test_a_reader_that_ignores_the_field_serves_fp32(repo, copied, engine):
    manifest = json.loads((copied / "manifest.json").read_text())
    del manifest["recheck"]
    (copied / "manifest.json").write_text(json.dumps(manifest))
    with open_engine(repo) as served:
        expected = predictor(engine, "topics")(SENTENCES)
        assert predictor(served, "topics")(SENTENCES) == rounded(expected)


def test_the_server_says_what_runs_where(both, server):
    threshold = read_manifest(both / "topics/1").recheck.threshold
    with running_server("--repo", both, "--model=topics", "--backend=onnxruntime") as own:
        entry = own.get("/v1/models/topics").json()
        own.post("/v1/classify", json={"inputs": SENTENCES}).raise_for_status()
        assert own.metric("berth_margin_checks_total") == len(SENTENCES)
        assert "int8 on onnxruntime, close calls in fp32 on onnxruntime" in own.log
    assert (entry["precision"], entry["backend"]) == ("int8", "onnxruntime")
    assert entry["recheck"] == {"threshold": approx(threshold), "backend": "onnxruntime"}
    plain = server.get("/v1/models/topics").json()
    assert plain["recheck"] is None
    assert plain["backend"] != "auto"
    assert f"Loaded topics@1 (classification, fp32 on {plain['backend']})" in server.log
