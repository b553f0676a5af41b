"""Whole encoders: what surrounds a row never changes it, and bad input is an error."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.native.kernels import batch_of, every_instruction_set, pool_of, seeded
from tests.support.encoders import (
    MAX_LENGTH,
    POSITIONS,
    random_encoder,
    random_rows,
)
from tests.support.numpy_runtime import run_row

# isort: split
from berth.backends.native import _core
from berth.backends.native.plan import record_plan
from berth.errors import BerthError

FASTEST = _core.instruction_sets()[0]


@every_instruction_set
@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("picks", [None, "first"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_row_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(
    isa, position, picks, precision
):
    encoder, rows = random_encoder(position, precision, picks), random_rows(1, 150, 7, 33, 64)
    plan = record_plan(encoder, MAX_LENGTH, isa)
    alone = np.concatenate([plan.run(batch_of([row])) for row in rows])
    for pool in (None, pool_of(2), pool_of(7)):
        np.testing.assert_array_equal(plan.run(batch_of(rows), pool), alone)
    expected = np.concatenate([run_row(encoder, row, 0 * row) for row in rows])
    assert np.abs(alone - expected).mean() < (0.05 if precision == "int8" else 1e-5)


def test_many_threads_run_two_plans_on_one_pool():
    plans = [record_plan(random_encoder(kind), MAX_LENGTH, FASTEST) for kind in POSITIONS[:2]]
    batch = batch_of(random_rows(20, 9))
    expected = [plan.run(batch) for plan in plans]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda turn: plans[turn % 2].run(batch, pool_of(3)), range(60)))
    np.testing.assert_array_equal(outputs, expected * 30)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (([1, 50], [0, 0], [1, 1], [0, 0], [1, 1]), "outside the vocabulary"),
        (([-1], [0], [1], [0], [1]), "outside the vocabulary"),
        (([2**32], [0], [1], [0], [1]), "outside the vocabulary"),
        (([1], [2], [1], [0], [1]), "segment is unknown"),
        (([1] * 301, [0] * 301, [301], [0], [1]), "longer than the model's positions"),
        (([1, 1], [0, 0], [1, 1], [1, 0], [1, 1]), "pick is outside its row"),
        (([1], [0], [1], [-1], [1]), "pick is outside its row"),
        (([1], [0], [1, 0], [0], [1, 0]), "out of range"),
        (([1, 1], [0, 0], [1], [0], [1]), "do not add up"),
        (([1, 1], [0], [2], [0], [1]), "do not fit each other"),
        (([[1]], [[0]], [1], [0], [1]), "other than one axis"),
    ],
)
def test_a_bad_batch_is_an_error_and_the_next_one_runs(arrays, cause, threads):
    plan, pool = record_plan(random_encoder(), MAX_LENGTH, FASTEST), pool_of(threads)
    with pytest.raises(ValueError, match=cause):
        plan.run(_core.Batch(*arrays), pool)
    good = batch_of(random_rows(3))
    np.testing.assert_array_equal(plan.run(good, pool), plan.run(good))


@pytest.mark.parametrize("position", POSITIONS[1:])
def test_a_row_past_the_relative_positions_is_an_error(position):
    encoder = random_encoder(position)
    encoder = replace(encoder, embeddings=replace(encoder.embeddings, positions=None))
    with pytest.raises(ValueError, match="longer than the model's positions"):
        record_plan(encoder, MAX_LENGTH, FASTEST).run(batch_of(random_rows(MAX_LENGTH + 1)))


def paths_in(part, path=()):
    yield path
    if is_dataclass(part):
        for field in fields(part):
            yield from paths_in(getattr(part, field.name), (*path, field.name))
    elif isinstance(part, tuple):
        for index, item in enumerate(part):
            yield from paths_in(item, (*path, index))


def changed(part, path, change):
    if not path:
        return change(part)
    key, *rest = path
    if isinstance(part, tuple):
        return (*part[:key], changed(part[key], rest, change), *part[key + 1 :])
    return replace(part, **{key: changed(getattr(part, key), rest, change)})


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


JUNK = [None, 0, -1, 5, 2**31 - 1, 2**70, 0.5, np.nan, "", "masks", (), np.ones((3, 3), np.float32)]
ARRAY_DAMAGE = [
    lambda array: array[1:],
    lambda array: array[:0],
    lambda array: array[..., 1:],
    lambda array: array[..., :0],
    lambda array: array[::-1],
    lambda array: array.T,
    lambda array: array[None],
    lambda array: array.ravel(),
    lambda array: np.concatenate([array, array]),
    lambda array: array.astype(np.float64),
    lambda array: array.astype(np.int8),
    lambda array: array * 2,
    lambda array: -array,
    unaligned,
]


@settings(seeded, max_examples=600)
@given(st.sampled_from(POSITIONS), st.sampled_from(["fp32", "int8"]), st.integers(0, 2**32))
def test_a_damaged_encoder_is_an_error_or_runs_but_never_crashes(position, precision, seed):
    rng = np.random.default_rng(seed)
    encoder = random_encoder(position, precision, rng.choice([None, "first"]))
    paths = list(paths_in(encoder))

    def damage(part):
        if isinstance(part, np.ndarray) and rng.random() < 0.8:
            return rng.choice(ARRAY_DAMAGE)(part)
        return JUNK[rng.integers(len(JUNK))]

    try:
        damaged = changed(encoder, paths[rng.integers(len(paths))], damage)
        plan = record_plan(damaged, MAX_LENGTH, FASTEST)
    except BerthError as error:
        assert "encoder.json is damaged" in str(error)  # noqa: PT017
        return
    with suppress(ValueError):
        assert len(plan.run(batch_of(random_rows(40, 2)), pool_of(2))) in (2, 42)
