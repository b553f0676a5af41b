"""Single texts that arrive together travel as one request, and each gets its own reply."""

import asyncio

import pytest

from berth.engine.scheduler import Scheduler
from berth.errors import DeadlineExceededError, InvalidRequestError
from berth.tasks.classification import Classification
from berth.tasks.fill_mask import FillMask
from tests.support.commands import rounded
from tests.support.faults import Tap, skip_ahead
from tests.support.serving import open_engine

TEXTS = ["the key", "The sky is blue. " * 40, "", "Where is the key?"]


@pytest.fixture
def engine(tiny_repo):
    with open_engine(tiny_repo) as engine:
        yield engine


@pytest.fixture
def sizes(engine, monkeypatch):
    """The number of inputs in each request that is tokenized."""
    run, sizes = engine._coalescer._run, []

    def counted(work):
        sizes.append(len(work.request.inputs))
        return run(work)

    monkeypatch.setattr(engine._coalescer, "_run", counted)
    # A busy machine must not make the tiny models look slow.
    monkeypatch.setattr("berth.engine.coalescing._MOST_SECONDS_PER_TOKEN", 1)
    return sizes


def together(engine, task, model, payloads):
    async def ask():
        asked = (engine.predict(task, {"model": model, **payload}) for payload in payloads)
        return await asyncio.gather(*asked, return_exceptions=True)

    return asyncio.run(ask())


def test_each_reply_is_the_one_that_its_request_gets_alone(engine, sizes):
    payloads = [{"inputs": text} for text in TEXTS]
    alone = [together(engine, Classification, "topics", [payload])[0] for payload in payloads]
    assert together(engine, Classification, "topics", payloads) == rounded(alone)
    assert sizes == [1, 1, 1, 1, 4]


def test_a_request_from_the_loops_next_turn_joins_the_group(engine, sizes):
    async def ask():
        payload = {"model": "topics", "inputs": "the key"}
        first = asyncio.create_task(engine.predict(Classification, payload))
        await asyncio.sleep(0)
        await asyncio.gather(first, engine.predict(Classification, payload))

    asyncio.run(ask())
    assert sizes == [2]


def test_only_equal_options_share_a_group(engine, sizes):
    payloads = [{"inputs": "the key", "top_k": count} for count in (1, 1, 2, 2, 2)]
    replies = together(engine, Classification, "topics", payloads)
    assert [len(reply["results"][0]["scores"]) for reply in replies] == [1, 1, 2, 2, 2]
    assert sizes == [2, 3]


def test_a_bad_input_fails_only_its_own_request(engine, sizes):
    payloads = [{"inputs": text} for text in ("the [MASK]", "no mask", "a [MASK]")]
    first, bad, last = together(engine, FillMask, "masks", payloads)
    assert (type(bad), bad.index) == (InvalidRequestError, 0)
    assert [reply["results"][0]["masks"][0]["start"] for reply in (first, last)] == [4, 2]
    assert sizes == [3, 1, 1, 1]


def test_when_one_client_leaves_the_others_run_alone(engine, sizes):
    async def ask():
        payload = {"model": "topics", "inputs": "the key"}
        first, second = (asyncio.create_task(engine.predict(Classification, payload)) for _ in "ab")
        while not sizes:
            await asyncio.sleep(0)
        first.cancel()
        return await second

    assert len(asyncio.run(ask())["results"]) == 1
    assert sizes == [2, 1]


def test_a_group_times_out_together_and_is_not_run_again(engine, sizes):
    tap = Tap(engine.catalog.find("topics"))
    tap.open.clear()

    async def ask():
        payload = {"model": "topics", "inputs": "the key"}
        asked = (engine.predict(Classification, payload, timeout=30) for _ in "ab")
        outcomes = asyncio.gather(*asked, return_exceptions=True)
        while not tap.batches:
            await asyncio.sleep(0)
        skip_ahead(31)
        return await outcomes

    outcomes = asyncio.run(ask())
    tap.open.set()
    assert list(map(type, outcomes)) == [DeadlineExceededError] * 2
    assert sizes == [2]


def test_a_slow_models_requests_are_not_joined(engine, sizes):
    engine.catalog.find("topics").seconds_per_token = 1e3
    together(engine, Classification, "topics", [{"inputs": "the key"}] * 2)
    assert sizes == [1, 1]


def test_behind_a_long_queue_each_request_keeps_its_own_turn(engine, sizes, monkeypatch):
    monkeypatch.setattr(Scheduler, "queued", lambda *_: 1000)
    together(engine, Classification, "topics", [{"inputs": "the key"}] * 2)
    assert sizes == [1, 1]
