"""API keys share the queue, admission, the tokenizer threads and the pending bytes fairly."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.engine.admission import PendingBytes, TokenizerThreads
from berth.engine.batching import BatchLimits
from berth.engine.fairness import FairQueue
from berth.engine.peers import SharedCounter
from berth.engine.trace import Trace
from berth.errors import OverloadedError
from berth.tasks.classification import Classification
from tests.engine.test_scheduler import until
from tests.support.faults import Tap
from tests.support.serving import open_engine


@dataclass(frozen=True)
class Model:
    name: str = "model"
    seconds_per_token: float = 1.0
    batch_limits: BatchLimits = field(default=BatchLimits(16, 512), hash=False)

    def seconds_for(self, work):
        return work * self.seconds_per_token


class Queue(FairQueue):
    """Its requests are pairs of a key and a number."""

    def __init__(self):
        super().__init__()
        self._numbers = count()

    def send(self, key, lengths, model=Model()):
        costs = [model.batch_limits.cost(length, 0) for length in lengths]
        self.add(key, model, request := (key, next(self._numbers)), range(len(costs)), costs)
        return request

    def next_keys(self):
        """How many rows each key has in the next batch."""
        return Counter(key for (key, _), rows in self.take()[1].items() for _ in rows)


floods = st.lists(
    st.tuples(st.sampled_from("ab"), st.lists(st.integers(32, 512), min_size=1, max_size=5)),
    min_size=1,
    max_size=5,
)


@given(floods, st.integers(1, 3), st.integers(1, 4))
def test_beside_any_floods_a_short_request_is_the_whole_next_batch(flood, flooders, running):
    queue = Queue()
    for key in range(flooders):
        for model, lengths in flood * (120 // len(flood)):
            queue.send(f"flood {key}", lengths, Model(model))
    for _ in range(running + flooders):
        queue.take()
    queue.send("quiet", [20], Model("a"))
    assert queue.next_keys() == {"quiet": 1}


def test_a_stream_of_short_requests_always_goes_next_and_expects_no_wait():
    queue = Queue()
    for _ in range(1000):
        queue.send("flood", [100])
    for _ in range(50):
        assert queue.next_keys() == {"flood": 5}
        for _ in range(3):
            assert queue.seconds_ahead("quiet", Model(), 1, 20) == 0
            queue.send("quiet", [20])
            assert queue.next_keys() == {"quiet": 1}
    assert queue.seconds_ahead("flood", Model(), 1, 20) == queue.backlog() > 75_000


def test_keys_get_equal_time_however_they_split_their_work():
    queue, slow = Queue(), Model("slow", seconds_per_token=10)
    queue.send("one request", [50] * 5000)
    queue.send("slow model", [50] * 5000, slow)
    for number in range(5000):
        queue.send("many models", [50], Model(str(number % 10)))
    rows = sum((queue.next_keys() for _ in range(420)), Counter())
    assert rows == {"one request": 2000, "many models": 2000, "slow model": 200}


def test_a_key_saves_up_nothing_while_it_is_idle():
    queue = Queue()
    queue.send("late", [512])
    queue.send("early", [512] * 200)
    for _ in range(100):
        queue.take()
    queue.send("late", [512] * 200)
    assert sum((queue.next_keys() for _ in range(10)), Counter()) == {"early": 5, "late": 5}


def test_within_a_key_a_small_request_still_passes_a_large_one():
    queue = Queue()
    for key in "ab":
        queue.send(key, [500] * 100)
    for _ in "ab":
        queue.take()
    small = queue.send("a", [5])
    assert list(queue.take()[1]) == [small]


def test_quiet_keys_share_a_batch_that_a_flood_stays_out_of():
    queue = Queue()
    queue.send("flood", [20] * (16 + 7))
    queue.take()
    for key in "abc":
        queue.send(key, [20, 20])
    queue.send("another model", [20], Model("other"))
    assert queue.next_keys() == {"a": 2, "b": 2, "c": 2}
    assert [queue.next_keys() for _ in "ab"] == [{"another model": 1}, {"flood": 7}]


def test_a_key_that_has_long_shared_batches_is_not_held_back_when_a_flood_comes():
    queue = Queue()
    for _ in range(100):
        queue.send("light", [20])
        queue.send("heavier", [20] * 6)
        while queue.rows:
            queue.take()
    queue.send("flood", [500] * 100)
    queue.take()
    queue.send("heavier", [20])
    assert {"heavier": 1} in [queue.next_keys() for _ in "ab"]


def test_a_large_request_expects_to_share_the_cores_with_each_other_key():
    queue = Queue()
    queue.send("flood", [10] * 10_000)
    queue.send("small", [10] * 10)
    assert queue.seconds_ahead("new", Model(), 100, 1000) == 1000 + 100


@given(
    st.lists(
        st.sampled_from(["take", "discard"])
        | st.tuples(
            st.sampled_from("abc"),
            st.sampled_from("xy"),
            st.lists(st.integers(1, 300), min_size=1, max_size=6),
        ),
        max_size=60,
    )
)
def test_every_wanted_row_runs_once_within_the_limits(events):
    queue, left = Queue(), {}

    def take():
        model, batch = queue.take()
        assert {left[request][0] for request in batch} == {model}
        lengths = [left[request][1].pop(i) for request, rows in batch.items() for i in rows]
        assert 0 < len(lengths) <= 16
        assert sum(lengths) <= 512

    for event in events:
        if event == "take" and queue.rows:
            take()
        elif event == "discard" and left:
            request, (model, _) = left.popitem()
            queue.discard(request[0], model, request)
        elif isinstance(event, tuple):
            key, model, lengths = event
            left[queue.send(key, lengths, Model(model))] = Model(model), dict(enumerate(lengths))
        waiting = [length for _, rows in left.values() for length in rows.values()]
        assert (queue.rows, queue.tokens) == (len(waiting), sum(waiting))
    while queue.rows:
        take()
    assert (any(rows for _, rows in left.values()), queue.backlog()) == (False, 0)


def send(engine, key, inputs):
    payload = {"model": "topics", "inputs": inputs}
    return asyncio.create_task(engine.predict(Classification, payload, Trace(key_name=key)))


def test_a_full_engine_refuses_the_flood_and_runs_another_key_next(tiny_repo):
    async def scenario(engine, tap):
        tap.open.clear()
        flood = [send(engine, "flood", "rain " * 50)]
        await until(lambda: tap.batches)
        flood += [send(engine, "flood", "rain " * 50) for _ in range(100)]
        await until(lambda: flood[-1].done())
        quiet = send(engine, "quiet", "rain")
        await until(lambda: quiet.done() or engine._scheduler.queued("quiet"))
        tap.open.set()
        await quiet
        return Counter(map(type, await asyncio.gather(*flood, return_exceptions=True)))

    with open_engine(tiny_repo, "topics", threads=1, max_queue_wait=10) as engine:
        model = engine.catalog.find("topics")
        model.seconds_per_token, model.note_speed = 0.005, lambda *_: None
        outcomes = asyncio.run(scenario(engine, tap := Tap(model)))
    assert outcomes[dict] > 10 < outcomes[OverloadedError]
    assert tap.batches[:2] == [[52], [3]]


def test_single_texts_are_joined_only_with_their_own_keys(tiny_repo, monkeypatch):
    async def scenario(engine):
        await asyncio.gather(*(send(engine, key, "the key") for key in "ababa"))

    monkeypatch.setattr("berth.engine.coalescing._MOST_SECONDS_PER_TOKEN", 1)
    with open_engine(tiny_repo, "topics") as engine:
        submit, jobs = engine._scheduler.submit, []

        def watched(model, job, timeout):
            jobs.append((job.key_name, len(job.batch)))
            submit(model, job, timeout)

        monkeypatch.setattr(engine._scheduler, "submit", watched)
        asyncio.run(scenario(engine))
    assert jobs == [("a", 3), ("b", 2)]


def test_a_full_tokenizer_lane_refuses_the_flood_and_takes_another_key_next():
    threads, gate, order = TokenizerThreads(1, max_wait=0.1), threading.Event(), []

    def tokenize(key):
        order.append(key)
        assert gate.wait(60)

    def start(key, characters):
        return asyncio.create_task(threads.run(partial(tokenize, key), characters, 60, key))

    async def scenario():
        flood = [start("flood", 15_000) for _ in range(10)]
        await until(lambda: order and flood[-1].done())
        quiet = start("quiet", 2000)
        flood[1].cancel()
        await until(flood[1].done)
        gate.set()
        await quiet
        return Counter(map(type, await asyncio.gather(*flood, return_exceptions=True)))

    try:
        assert asyncio.run(scenario())[OverloadedError] == 3
    finally:
        gate.set()
        threads.close()
    assert order == ["flood", "quiet", *["flood"] * 5]


SIZE, LIMIT = 20_000, 100 * 20_000


def pending_bytes(counter=None):
    return PendingBytes("bodies", LIMIT, "--flag", lambda _: None, counter or SharedCounter())


def fill(pending, key):
    """Opens shares until one is refused."""
    shares = []
    with pytest.raises(OverloadedError):  # noqa: PT012
        while True:
            (share := pending.open(key)).add(SIZE)
            shares.append(share)
    return shares


def test_each_key_leaves_pending_bytes_for_the_next_within_the_limit():
    pending = pending_bytes()
    held = [fill(pending, key) for key in "abc"]
    assert list(map(len, held)) == [75, 18, 5]
    with pytest.raises(OverloadedError, match=r"this API key's bodies hold its share .*--flag"):
        pending.open("a").add(SIZE)
    for share in held[0]:
        share.close()
    assert len(held[1] + fill(pending, "b")) == 71


def test_with_no_named_keys_all_pending_bytes_are_used():
    assert len(fill(pending_bytes(), "")) == 100


def test_a_flood_on_every_worker_leaves_as_many_pending_bytes():
    parts = [0] * 4
    workers = [pending_bytes(SharedCounter(parts, index)) for index in range(4)]
    for pending in workers * 50:
        with suppress(OverloadedError):
            pending.open("flood").add(SIZE)
    assert sum(parts) == pytest.approx(0.75 * LIMIT, abs=4 * SIZE)
