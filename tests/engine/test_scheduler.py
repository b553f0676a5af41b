"""The scheduler on real models, with faults injected between it and the backend."""

import asyncio
import threading
import time

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from berth.backends.padded import PaddedSession
from berth.errors import DeadlineExceededError, ModelFailedError, NotReadyError, OverloadedError
from berth.repository.manifest import Limits
from berth.tasks.classification import Classification
from berth.tasks.logits import softmax
from berth.tokenization.tensorizer import Tensorizer
from tests.support.faults import Tap, skip_ahead
from tests.support.foreign import export_fixture, varied
from tests.support.parity import numbers_in
from tests.support.serving import ask, loaded_models, open_engine, predictor, wait_until

DECODE_SECONDS = ("berth_decode_seconds_sum", {"model": "topics", "version": "1"})
POISON = "the cat sat on the mat"  # The only text of 8 tokens in these tests.


@pytest.fixture
def engine(tiny_repo):
    with open_engine(tiny_repo, "topics") as engine:
        yield engine


def tap_into(engine, fault=None):
    return Tap(engine.catalog.find("topics"), fault)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def queue_behind_a_held_run(engine, tap, inputs):
    """Returns the tasks, whose rows wait until `tap.open` is set."""
    tap.open.clear()
    first = asyncio.create_task(ask(engine, "topics", "first"))
    await until(lambda: tap.batches)
    tasks = [asyncio.create_task(ask(engine, "topics", item)) for item in inputs]
    for _ in range(5):  # Requests that travel as a group take a few turns to reach the queue.
        await asyncio.sleep(0)
    return first, tasks


def run_together(engine, tap, inputs):
    async def scenario():
        first, tasks = await queue_behind_a_held_run(engine, tap, inputs)
        tap.open.set()
        return (await asyncio.gather(first, *tasks, return_exceptions=True))[1:]

    return asyncio.run(scenario())


def test_a_lone_request_runs_alone_and_wide(engine):
    tap = tap_into(engine)
    predictor(engine, "topics")("the key")
    assert (tap.batches, tap.intra_op) == ([[4]], [True])


def test_waiting_requests_share_a_batch_and_get_their_own_answers(engine):
    texts = ["the key", "rain", "the sky is blue", ""]
    alone = [predictor(engine, "topics")(text) for text in texts]
    tap = tap_into(engine)
    together = run_together(engine, tap, texts)
    assert list(map(sorted, tap.batches[1:])) == [[2, 3, 4, 6]]
    assert numbers_in(together) == pytest.approx(numbers_in(alone), abs=1e-5)


def test_under_load_each_core_runs_its_own_batch(engine):
    both_running = threading.Barrier(2, timeout=30)
    tap = tap_into(engine, lambda *_: both_running.wait())
    predictor(engine, "topics")(["rain " * 120] * 2)
    assert tap.intra_op == [False, False]


def raise_on_poison(feeds, _):
    if 8 in feeds["attention_mask"].sum(axis=1):
        raise RuntimeError("injected")


def nan_on_poison(feeds, output):
    output[feeds["attention_mask"].sum(axis=1) == 8, 0] = np.nan


@pytest.mark.parametrize("fault", [raise_on_poison, nan_on_poison])
def test_a_bad_row_fails_only_its_own_request(engine, fault):
    tap = tap_into(engine, fault)
    before, poisoned, after = run_together(engine, tap, ["rain", ["rain", POISON], "rain"])
    assert len(tap.batches[1]) == 4
    assert isinstance(poisoned, ModelFailedError)
    assert str(poisoned).startswith("inputs[1]: topics@1 failed")
    assert before[0]["label"] == after[0]["label"]
    engine.check_alive()


def test_a_dead_worker_answers_every_waiter_and_fails_liveness(engine):
    def die(*_):
        raise SystemExit

    outcomes = run_together(engine, tap_into(engine, die), ["rain"] * 5)
    assert [type(outcome) for outcome in outcomes] == [NotReadyError] * 5
    with pytest.raises(NotReadyError):
        engine.check_alive()
    with pytest.raises(NotReadyError):
        predictor(engine, "topics")("rain")


def test_a_cancelled_request_never_runs(engine):
    tap = tap_into(engine)

    async def scenario():
        first, (abandoned, kept) = await queue_behind_a_held_run(engine, tap, [POISON, "rain"])
        abandoned.cancel()
        await until(lambda: engine.metrics.registry.get_sample_value("berth_queue_rows") == 1)
        tap.open.set()
        await asyncio.gather(first, kept)

    asyncio.run(scenario())
    assert tap.batches[1:] == [[3]]


def test_a_request_past_its_deadline_is_dropped(tiny_repo):
    with open_engine(tiny_repo, "topics", request_timeout=100) as engine:
        tap = tap_into(engine)

        async def scenario():
            first, [waiting] = await queue_behind_a_held_run(engine, tap, [POISON])
            skip_ahead(100)
            return await asyncio.gather(first, waiting, return_exceptions=True)

        outcomes = asyncio.run(scenario())
        tap.open.set()
    assert [type(outcome) for outcome in outcomes] == [DeadlineExceededError] * 2
    assert len(tap.batches) == 1


def test_a_long_expected_wait_refuses_a_large_request_but_not_a_small_one(tiny_repo):
    with open_engine(tiny_repo, "topics", max_queue_wait=10) as engine:
        engine.catalog.find("topics").seconds_per_token = 1.0
        outcomes = run_together(engine, tap_into(engine), [["rain"] * 10, ["rain"] * 10, "rain"])
    assert [type(outcome) for outcome in outcomes] == [list, OverloadedError, list]
    assert outcomes[1].retry_after == 5


def test_a_long_row_is_priced_by_its_attention(tiny_repo):
    with open_engine(tiny_repo, "topics", max_queue_wait=100, threads=1) as engine:
        model = engine.catalog.find("topics")
        assert model.manifest.attention_length < 200
        model.seconds_per_token = 1.0
        outcomes = run_together(engine, tap_into(engine), ["rain " * 90, "rain"])
    assert [type(outcome) for outcome in outcomes] == [list, OverloadedError]


def test_an_imported_graph_computes_no_more_than_the_budget(repo):
    export_fixture(repo, "paddle_ernie")
    with open_engine(repo, threads=1, max_batch_tokens=60) as engine:
        computed = []
        Tap(loaded_models(engine)[0], lambda feeds, _: computed.append(feeds["input_ids"].size))
        predictor(engine, "paddle_ernie")(["a"] * 10 + ["a " * 18])
    assert computed == [10 * 3, 20]


def test_a_fixed_batchs_spare_rows_do_not_count_as_lost_speed(repo):
    export_fixture(repo, "mindspore_masks")
    with open_engine(repo) as engine:
        model, speeds = loaded_models(engine)[0], []
        limits, size = model.manifest.limits, model.batch_limits.cost(3, masks=1)
        for rows in (1, limits.fixed_batch):
            model.seconds_per_token = 0
            model.note_speed(rows, size.work * rows, 1.0)
            speeds.append(model.seconds_per_token)
    assert speeds == [pytest.approx(1 / (limits.fixed_batch * limits.fixed_length), rel=0.05)] * 2


def test_decoding_counts_towards_the_expected_wait(tiny_repo, monkeypatch):
    with open_engine(tiny_repo, "topics", max_queue_wait=10, threads=1) as engine:
        model, clock, real_clock = engine.catalog.find("topics"), [0], time.perf_counter

        def slow_softmax(logits):
            clock[0] += 3
            return softmax(logits)

        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: real_clock() + clock[0])
            patch.setattr(model.task, "activation", lambda _: slow_softmax)
            predictor(engine, "topics")("rain")
            wait_until(lambda: engine.metrics.registry.get_sample_value(*DECODE_SECONDS))
        outcomes = run_together(engine, tap_into(engine), [["rain"] * 10] * 2)
    assert [type(outcome) for outcome in outcomes] == [list, OverloadedError]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("entities", ["key", "the old key"]), ("masks", ["[MASK]", "the [MASK]"])],
)
def test_only_the_outputs_of_real_tokens_and_masks_must_be_finite(tiny_repo, name, inputs):
    def infinite_on_padding(feeds, output):
        output[feeds.get("mask_positions", feeds["attention_mask"]) == 0] = -np.inf
        spoiled.append(np.isinf(output).any())

    with open_engine(tiny_repo, name, threads=1, backend="onnxruntime") as engine:
        model, spoiled = engine.catalog.find(name), []
        expected = predictor(engine, name)(inputs)
        if name == "masks":  # As in a graph that always takes two masks.
            limits = Limits(max_length=128, fixed_masks=2)
            manifest = model.manifest.model_copy(update={"limits": limits})
            model.session = PaddedSession(model.session.runner, manifest, model.tensorizer)
        Tap(model, infinite_on_padding)
        assert numbers_in(predictor(engine, name)(inputs)) == pytest.approx(numbers_in(expected))
    assert spoiled == [True]


def test_an_imported_graph_with_infinity_on_padding_answers_beside_a_longer_row(repo, tmp_path):
    def infinite_on_padding(graph):
        constants = {"minus_infinity": np.float32(-np.inf), "zero": np.int64(0)}
        graph.initializer.extend(from_array(np.array(v), name) for name, v in constants.items())
        graph.node.append(make_node("Equal", ["attention_mask", "zero"], ["is_padding"]))
        for node in graph.node:
            node.output[:] = [f"raw_{n}" if n.endswith("_logits") else n for n in node.output]
        for name in ("start_logits", "end_logits"):
            sources = ["is_padding", "minus_infinity", f"raw_{name}"]
            graph.node.append(make_node("Where", sources, [name]))

    source = varied(tmp_path, "optimum_answerer", infinite_on_padding)
    export_fixture(repo, "optimum_answerer", source)
    items = [{"question": "Where?", "context": c} for c in ("a key", "the key is under the mat")]
    with open_engine(repo, threads=1) as engine:
        answer, tap = predictor(engine, "optimum_answerer"), Tap(loaded_models(engine)[0])
        together = answer(items)
        assert len(tap.batches) == 1
        alone = [answer(item)[0] for item in items]
    assert numbers_in(together) == pytest.approx(numbers_in(alone), abs=1e-5)


def test_a_request_that_would_wait_out_its_deadline_is_refused_before_it_is_tokenized(
    engine, monkeypatch
):
    model = engine.catalog.find("topics")
    model.seconds_per_token, tap = 1.0, tap_into(engine)

    async def scenario():
        first, [waiting] = await queue_behind_a_held_run(engine, tap, [["rain"] * 10])
        monkeypatch.delattr(Tensorizer, "encode_batch")
        try:
            with pytest.raises(OverloadedError):
                await engine.predict(Classification, {"inputs": ["rain"] * 100}, timeout=20)
        finally:
            tap.open.set()
        await asyncio.gather(first, waiting)

    asyncio.run(scenario())


def test_long_texts_are_tokenized_off_the_event_loop(engine, monkeypatch):
    tensorizer, threads = engine.catalog.find("topics").tensorizer, []
    encode_batch = tensorizer.encode_batch

    def watched(*arguments):
        threads.append(threading.current_thread())
        return encode_batch(*arguments)

    monkeypatch.setattr(tensorizer, "encode_batch", watched)
    for inputs in ("rain", ["rain " * 100] * 4, ["rain"] * 100):
        predictor(engine, "topics")(inputs)
    assert threads[0] is threading.current_thread()
    assert threading.current_thread() not in threads[1:]


def test_tokenizing_is_admitted_and_a_large_request_holds_up_no_smaller_one(tiny_repo, monkeypatch):
    huge, release, encode = "rain " * 400_000, threading.Event(), Classification.encode

    def held(task, item, *others):
        assert release.wait(60)
        return encode(task, "rain", *others)

    async def scenario(engine):
        first = asyncio.create_task(ask(engine, "topics", huge))
        await until(lambda: engine.metrics.registry.get_sample_value("berth_queue_wait_seconds"))
        try:
            with pytest.raises(OverloadedError):
                await ask(engine, "topics", huge)
            assert len(await ask(engine, "topics", ["rain " * 100] * 256)) == 256
        finally:
            release.set()
        await first

    monkeypatch.setattr(Classification, "encode", held)
    with open_engine(tiny_repo, "topics", max_queue_wait=1) as engine:
        asyncio.run(scenario(engine))
        assert engine.metrics.registry.get_sample_value("berth_queue_wait_seconds") == 0


def test_busy_models_together_never_use_more_than_the_cores(tiny_repo):
    lock, in_use, peaks = threading.Lock(), [], []

    class Counted:
        available = True

        def __init__(self, session):
            self._session = session

        def run(self, batch, *, intra_op):
            with lock:
                in_use.append(3 if intra_op else 1)
                peaks.append(sum(in_use))
            output = self._session.run(batch, intra_op=intra_op)
            with lock:
                in_use.remove(3 if intra_op else 1)
            return output

    async def client(engine, name):
        for count in range(1, 20):
            await ask(engine, name, ["rain " * 100] * count)

    async def scenario(engine):
        await asyncio.gather(*(client(engine, model.name) for model in loaded_models(engine)))

    with open_engine(tiny_repo, "topics", "tags", "score", "stars", threads=3) as engine:
        for model in loaded_models(engine):
            model.session = Counted(model.session)
        asyncio.run(scenario(engine))
    assert max(peaks) <= 3
