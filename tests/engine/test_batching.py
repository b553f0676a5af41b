import math
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.backends.base import Padding
from berth.engine import batching
from berth.engine.batching import BatchLimits, Cores


@dataclass(frozen=True)
class Model:
    name: str = "model"
    batch_limits: BatchLimits = field(default=BatchLimits(max_rows=4, max_tokens=200), hash=False)


class Queue(batching.Queue):
    """Its rows are strings or lists, of a token for each item."""

    def __init__(self, masks=lambda _: 0):
        super().__init__()
        self._masks, self._rows = masks, {}

    def add(self, model, request, rows):
        self._rows[request] = rows = list(rows)
        costs = [model.batch_limits.cost(len(row), self._masks(row)) for row in rows]
        super().add(model, request, range(len(rows)), costs)

    def take(self, free_cores=1):
        model, batch = super().take(free_cores)
        return model, [self._rows[request][i] for request, own in batch.items() for i in own]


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
        assert queue.tokens <= sum(work for _, work in queue.work_ahead(3)) < 1.05 * queue.tokens
    assert run.count("x" * 150) == 3


def test_a_batch_holds_no_more_masks_than_it_may_rows():
    queue = Queue(masks=lambda row: row.count("_"))
    queue.add(Model(), "request", ["a_", "b_", "c__", "d__", "e__", "f_____"])
    batches = [rows for _, rows in drain(queue)]
    assert batches == [["a_", "b_"], ["c__", "d__"], ["e__"], ["f_____"]]


def sizes_of_batches(lengths, padding, max_rows=64):
    model = Model(batch_limits=BatchLimits(max_rows, 512, padding=padding))
    queue = queue_of(*(["x" * length] for length in lengths), model=model)
    return [len(rows) for _, rows in drain(queue)]


def test_the_budget_counts_padding_only_where_it_is_paid_for():
    lengths = [38, *[3] * 63]
    assert sizes_of_batches(lengths, None) == [64]
    assert sizes_of_batches(lengths, Padding()) == [13, 51]
    assert sizes_of_batches(lengths, Padding([16, 24, 32, 48])) == [10, 32, 22]


def test_at_a_fixed_length_all_rows_cost_the_same_and_mix():
    assert sizes_of_batches([3, 128] * 4, Padding([128])) == [4, 4]


def test_a_fixed_batch_is_filled_past_the_budget():
    assert sizes_of_batches(range(200, 210), Padding(rows=8), max_rows=8) == [8, 2]


@given(
    requests=st.lists(st.lists(st.tuples(st.integers(1, 256), st.integers(1, 5)), min_size=1)),
    padding=st.builds(
        Padding, st.sampled_from([(), [256], [16, 64, 256]]), masks=st.sampled_from([None, 2])
    ),
    max_tokens=st.integers(1, 2000),
)
def test_a_padded_batch_computes_no_more_than_the_budget(requests, padding, max_tokens):
    model = Model(batch_limits=BatchLimits(64, max_tokens, padding=padding))
    queue = Queue(masks=lambda row: row[0])
    for number, rows in enumerate(requests):
        queue.add(model, number, [[masks] * length for length, masks in rows])
    batches = [rows for _, rows in drain(queue)]
    assert (sum(map(len, batches)), queue.tokens) == (sum(map(len, requests)), 0)
    for rows in batches:
        longest = max(map(len, rows))
        length = min((bucket for bucket in padding.lengths if bucket >= longest), default=longest)
        runs = math.ceil(rows[0][0] / padding.masks) if padding.masks else 1
        assert len(rows) == 1 or len(rows) * length * runs <= max_tokens


@pytest.mark.parametrize(
    ("lengths", "padding", "work"),
    [
        ([10] * 400, None, 4000),
        ([1000] * 4, None, 4000 * 1.5),
        ([4000], None, 4000 * 3),
        ([10] * 4, Padding([1000]), 4000 * 1.5),
    ],
)
def test_waiting_rows_are_priced_by_their_attention_and_their_padding(lengths, padding, work):
    model = Model(batch_limits=BatchLimits(64, 512, padding=padding, attention_length=2000))
    queue = queue_of(["x" * length for length in lengths], model=model)
    assert list(queue.work_ahead(math.inf)) == [(model, work)]


USUAL = Model(batch_limits=BatchLimits(max_rows=64, max_tokens=512))
core_counts = st.integers(2, 64)


def cores_of(total):
    return Cores(total, intra_op := min(total, 8)), intra_op


@given(core_counts, st.integers(1, 512))
def test_a_lone_row_runs_wide_each_time(total, length):
    cores, intra_op = cores_of(total)
    for _ in range(2):
        assert cores.take(queue_of(["x" * length], model=USUAL))[2] == intra_op
        cores.release(intra_op)


@given(core_counts, st.integers(100, 512))
def test_a_long_queue_gives_each_core_its_own_batch(total, length):
    (cores, _), queue = cores_of(total), queue_of(["x" * length] * 1000, model=USUAL)
    assert [cores.take(queue)[2] for _ in range(total)] == [1] * total
    assert cores.free == 0


@pytest.mark.parametrize(("total", "most"), [(2, 1), (3, 1), (4, 2), (7, 2), (8, 3), (64, 3)])
def test_on_more_cores_more_batches_may_wait_behind_a_wide_one(total, most):
    for count in range(1, 6):
        (cores, intra_op), queue = cores_of(total), queue_of(["x" * 512] * count, model=USUAL)
        assert cores.take(queue)[2] == (intra_op if count <= most else 1)


@given(
    total=core_counts,
    events=st.lists(st.integers(0, 63) | st.lists(st.integers(1, 512), min_size=1, max_size=40)),
)
def test_cores_are_never_oversubscribed_and_only_one_batch_runs_wide(total, events):
    """An event is a request's lengths, or which running batch ends."""
    (cores, intra_op), queue, running = cores_of(total), Queue(), []
    for number, event in enumerate(events):
        if isinstance(event, list):
            queue.add(USUAL, number, ["x" * length for length in event])
        elif running:
            cores.release(running.pop(event % len(running)))
        while queue.rows and cores.free:
            running.append(cores.take(queue)[2])
        assert sum(running) == total - cores.free <= total
        assert [held for held in running if held > 1] in ([], [intra_op])


@pytest.mark.parametrize("total", [2, 4, 8])
@pytest.mark.parametrize("long_ends_first", [True, False])
def test_a_short_row_runs_beside_a_long_wide_one(total, long_ends_first):
    cores, intra_op = cores_of(total)
    held = [cores.take(queue_of(["x" * length], model=USUAL))[2] for length in (8192, 20)]
    assert (held, cores.free) == ([intra_op, 1], 0)
    for count in held if long_ends_first else held[::-1]:
        cores.release(count)
    assert cores.free == total


def test_the_core_that_a_long_run_shares_is_only_for_short_sequences():
    cores, _ = cores_of(2)
    long, short = (queue_of(["x" * length], model=USUAL) for length in (4096, 30))
    assert cores.take(queue_of(["x" * 4096], model=USUAL))[2] == 2
    assert (cores.can_start(long), cores.can_start(short)) == (False, True)
    cores.release(2)
    assert cores.can_start(long)
