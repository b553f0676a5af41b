from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.engine.policy import BatchLimits, Queue


@dataclass(frozen=True)
class Model:
    name: str = "model"
    batch_limits: BatchLimits = BatchLimits(max_rows=4, max_tokens=200)  # noqa: RUF009


def drain(queue, free_cores=1):
    batches = []
    while queue.rows:
        batches.append(queue.take(free_cores))
    return batches


def queue_of(*requests, model=Model()):
    queue = Queue()
    for number, rows in enumerate(requests):
        queue.add(model, number, rows)
    return queue


def test_rows_of_different_requests_share_a_batch():
    assert queue_of(["a"], ["bb"], ["c"]).take()[1] == ["a", "bb", "c"]


def test_a_long_row_is_not_mixed_with_short_ones_and_keeps_its_turn():
    batches = drain(queue_of(["a"], ["b" * 150], ["c"], ["d"], ["e"], ["f"]))
    assert [rows for _, rows in batches] == [["a", "c", "d", "e"], ["b" * 150], ["f"]]


def test_a_small_request_does_not_wait_for_a_large_one():
    batches = drain(queue_of(["x" * 100] * 1000, ["small"]))
    assert batches[1][1] == ["small"]


def test_models_take_turns():
    queue = queue_of(*[["x" * 150]] * 100)
    queue.add(Model("quiet"), "request", ["a"])
    assert [model.name for model, _ in drain(queue)[:3]] == ["model", "quiet", "model"]


def test_work_is_shared_between_free_cores():
    model = Model(batch_limits=BatchLimits(max_rows=64, max_tokens=1000))
    assert len(queue_of(["x" * 20] * 40, model=model).take(free_cores=1)[1]) == 40
    assert len(queue_of(["x" * 20] * 40, model=model).take(free_cores=4)[1]) == 10


@given(
    requests=st.lists(
        st.tuples(st.booleans(), st.booleans(), st.lists(st.integers(1, 300), min_size=1)),
        max_size=12,
    ),
    limits=st.builds(BatchLimits, st.integers(1, 8), st.integers(1, 600), st.booleans()),
    free_cores=st.integers(1, 4),
)
def test_every_wanted_row_runs_once_within_the_limits(requests, limits, free_cores):
    queue, expected = Queue(), []
    for number, (which, abandoned, lengths) in enumerate(requests):
        model, rows = Model(str(which), limits), [[number] * length for length in lengths]
        queue.add(model, number, rows)
        if abandoned:
            queue.discard(model, number)
        else:
            expected += [(model.name, row) for row in rows]

    batches = drain(queue, free_cores)
    assert sorted((model.name, row) for model, rows in batches for row in rows) == sorted(expected)
    assert queue.tokens == 0
    for _, rows in batches:
        lengths = list(map(len, rows))
        assert len(rows) <= limits.max_rows
        assert len(rows) == 1 or sum(lengths) <= limits.max_tokens
        assert limits.paddable or len(set(lengths)) == 1


@pytest.mark.parametrize("model", [Model(), Model("quiet")], ids=["same model", "another"])
def test_what_arrives_during_a_batch_goes_ahead_of_that_batchs_request(model):
    queue = queue_of(["x" * 150] * 1000)
    queue.take()
    queue.add(model, "small", ["a"])
    assert [queue.take()[1] for _ in range(2)] == [["a"], ["x" * 150]]


def test_a_large_request_fills_little_of_a_small_ones_batch():
    model = Model(batch_limits=BatchLimits(max_rows=64, max_tokens=512))
    queue = queue_of(["x" * 20] * 1000, ["y" * 20], model=model)
    assert [len(queue.take()[1]) for _ in range(2)] == [6, 25]


@given(st.lists(st.lists(st.integers(1, 200), min_size=1, max_size=3), min_size=1, max_size=4))
def test_a_stream_of_arrivals_starves_no_request(arrivals):
    queue, run = queue_of(["x" * 150] * 3), []
    for number, lengths in enumerate(arrivals * 30, 1):
        run += queue.take()[1]
        queue.add(Model(), number, ["y" * length for length in lengths])
        assert sum(tokens for _, tokens in queue.tokens_ahead(3)) == queue.tokens
    assert run.count("x" * 150) == 3


def test_a_batch_holds_no_more_masks_than_it_may_rows():
    queue = Queue(masks=lambda row: row.count("_"))
    queue.add(Model(), "request", ["a_", "b_", "c__", "d__", "e__", "f_____"])
    batches = [rows for _, rows in drain(queue)]
    assert batches == [["a_", "b_"], ["c__", "d__"], ["e__"], ["f_____"]]
