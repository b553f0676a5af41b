"""Attention, norms and the operations on whole sequences."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from berth.model import forward, spec
from berth.model.quantize import Quantization
from tests.native.kernels import batch_of, every_instruction_set, native, record, reference, seeded
from tests.support.encoders import MAX_LENGTH, normal, random_linear, random_position
from tests.support.numpy_runtime import NumpyOperations

pytestmark = every_instruction_set

seeds = st.integers(0, 2**32)
ragged = st.lists(st.integers(1, 35) | st.sampled_from([64, 65, 131]), min_size=1, max_size=3)
widths = st.integers(1, 100)
thread_counts = st.sampled_from([1, 3])


@pytest.mark.parametrize("kind", [None, "rotary", "bias", "buckets", "shuffled buckets"])
@pytest.mark.parametrize(("int16", "tolerance"), [(False, 3e-4), (True, 2e-2)])
@seeded
@given(
    seeds,
    ragged,
    st.integers(1, 3),
    st.integers(1, 40) | st.just(64),
    st.none() | st.integers(0, 40),
    st.sampled_from([None, "first", "masks"]),
    st.booleans(),
    st.integers(1, 3),
    thread_counts,
)
@example(0, [MAX_LENGTH], 1, 64, None, None, False, 1, 1)
@example(0, [MAX_LENGTH, 3], 2, 64, None, None, True, 2, 3)
def test_attention(
    isa, kind, int16, tolerance, seed, lengths, heads, size, window, picks, causal, group, threads
):
    rng = np.random.default_rng(seed)
    size += size % 2 if kind == "rotary" else 0
    layers = [random_linear(rng, 21, heads * size * times) for times in (group, 1, 1, 1)]
    position = random_position(rng, kind, heads * group, size)
    attention = spec.Attention(*layers, heads * group, position, window, causal, int16=int16)
    masks = [list(rng.integers(0, length, rng.integers(0, 15))) for length in lengths]
    masks = masks if picks == "masks" else None

    def steps(ops, x):
        return forward.attention(ops, x, attention, bool(picks))

    x = normal(rng, sum(lengths), 21)
    actual = native(isa, steps, x, lengths, masks, threads)
    np.testing.assert_allclose(actual, reference(steps, x, lengths, masks), atol=tolerance)


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_huge_scores_pick_one_key(isa, size):
    identity = spec.Linear("identity", np.eye(40, dtype=np.float32))
    attention = spec.Attention(identity, identity, identity, identity, heads=1)
    x = np.eye(40, dtype=np.float32) * size
    np.testing.assert_allclose(
        native(isa, lambda o, x: o.attend(x, x, x, attention), x), x, atol=1e-6
    )


@pytest.mark.parametrize("size", [2, 64, 256])
@pytest.mark.parametrize("signs", ["same", "random"])
def test_no_sum_of_16_bit_attention_overflows(isa, size, signs):
    """Equal magnitudes make the largest sums of scores, and equal keys those of values."""
    x = np.ones((MAX_LENGTH, size), np.float32)
    x *= 1 if signs == "same" else np.random.default_rng(0).choice([-1, 1], x.shape)
    identity = spec.Linear("identity", np.eye(size, dtype=np.float32))
    attention = spec.Attention(identity, identity, identity, identity, heads=1, int16=True)

    def steps(ops, x):
        return ops.attend(x, x, x, attention)

    np.testing.assert_allclose(native(isa, steps, x), reference(steps, x), atol=2e-3)


def test_an_outlier_among_16_bit_values_coarsens_no_other_channel(isa):
    x = normal(np.random.default_rng(0), 50, 64)
    identity = spec.Linear("identity", np.eye(64, dtype=np.float32))
    loud = spec.Linear("loud", np.diag([1000, *[1] * 63]).astype(np.float32))
    quiet = spec.Linear("quiet", identity.weight / 64)
    attention = spec.Attention(identity, identity, identity, identity, heads=1, int16=True)

    def steps(ops, x):
        return ops.attend(ops.linear(x, quiet), x, ops.linear(x, loud), attention)

    np.testing.assert_allclose(native(isa, steps, x)[:, 1:], reference(steps, x)[:, 1:], atol=1e-3)


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("part", range(3))
def test_attention_hides_no_nan(isa, int16, part):
    identity = spec.Linear("identity", np.eye(8, dtype=np.float32))
    attention = spec.Attention(identity, identity, identity, identity, heads=1, int16=int16)
    spoiled = spec.Linear("spoiled", identity.weight, np.array([0, np.nan, *[0] * 6], np.float32))

    def steps(ops, x):
        return ops.attend(
            *(ops.linear(x, spoiled) if i == part else x for i in range(3)), attention
        )

    output = native(isa, steps, normal(np.random.default_rng(0), 50, 8))
    assert not np.isfinite(output).all(axis=1).any()


@seeded
@given(
    seeds, ragged, widths, st.booleans(), st.booleans(), st.sampled_from([0, 100]), thread_counts
)
@pytest.mark.parametrize("heads", [1, 3])
def test_norm(isa, heads, seed, lengths, width, has_bias, rms, mean, threads):
    rng = np.random.default_rng(seed)
    norm = spec.Norm("norm", normal(rng, width), normal(rng, width) if has_bias else None, 0.1, rms)

    def steps(ops, x):
        return ops.norm(x, norm)

    x = normal(rng, sum(lengths), heads * width) + mean
    actual = native(isa, steps, x, lengths, threads=threads)
    np.testing.assert_allclose(actual, reference(steps, x, lengths), atol=5e-6 * (1 + mean))


@pytest.mark.parametrize(
    "steps",
    [
        lambda ops, x: ops.pool(x, spec.Pool(spec.Pooling.__args__)),
        lambda ops, x: ops.normalize(x),
        lambda ops, x: ops.neighbours(x, 5),
        lambda ops, x: ops.pick(x),
    ],
    ids=["pool", "normalize", "neighbours", "pick"],
)
@seeded
@given(seeds, ragged, widths, thread_counts)
def test_sequence_operations(isa, steps, seed, lengths, width, threads):
    x = normal(np.random.default_rng(seed), sum(lengths), width)
    actual = native(isa, steps, x, lengths, threads=threads)
    np.testing.assert_allclose(actual, reference(steps, x, lengths), atol=1e-5)


@seeded
@given(seeds, ragged, widths, st.sampled_from(["float32", "float16"]), st.sampled_from([None, 1]))
def test_embeddings(isa, seed, lengths, width, dtype, pad_id):
    rng = np.random.default_rng(seed)
    tables = [spec.Table("", normal(rng, rows, width).astype(dtype)) for rows in (7, 2, 133)]
    embeddings = spec.Embeddings(*tables, (), pad_id)
    rows, segments = ([rng.integers(0, top, length) for length in lengths] for top in (7, 2))
    actual = record(isa, lambda ops: ops.embed(embeddings)).run(batch_of(rows, segments=segments))
    expected = [
        NumpyOperations(*row, ()).embed(embeddings) for row in zip(rows, segments, strict=True)
    ]
    np.testing.assert_allclose(actual, np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize("mode", ["max", "sum"])
@seeded
@given(seeds, ragged, widths, st.sampled_from([1, 33, 512, 1100]), st.integers(1, 2), st.booleans())
def test_splade(isa, mode, seed, lengths, width, terms, logs, in_int8):
    rng = np.random.default_rng(seed)
    decoder, x = random_linear(rng, width, terms), normal(rng, sum(lengths), width)
    if in_int8:
        decoder = Quantization("int8", {decoder.role}).linear(decoder)

    def steps(ops, x):
        return ops.splade(x, spec.Splade(decoder, mode, logs))

    actual = native(isa, steps, x, lengths, threads=3)
    tolerance = 0.1 if in_int8 else 1e-5
    np.testing.assert_allclose(actual, reference(steps, x, lengths), 2 * tolerance, 3 * tolerance)
    np.testing.assert_array_equal(native(isa, steps, x[-lengths[-1] :]), actual[-1:])


@pytest.mark.parametrize("mode", ["max", "sum"])
def test_splade_does_not_hide_a_nan(isa, mode):
    step = spec.Splade(spec.Linear("identity", np.eye(1, dtype=np.float32)), mode)
    x = np.array([[1], [np.nan], [2]], np.float32)
    assert np.isnan(native(isa, lambda ops, x: ops.splade(x, step), x)).all()
