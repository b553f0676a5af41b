"""Linear layers in fp32 and int8, at sizes on both sides of every tile, panel, slice and block."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from berth.model.spec import Int8, Linear
from tests.native.kernels import every_instruction_set, native, reference, seeded
from tests.support.encoders import normal, random_linear
from tests.support.numpy_runtime import ACTIVATIONS

pytestmark = every_instruction_set

seeds = st.integers(0, 2**32)
row_counts = st.integers(1, 26) | st.sampled_from([97, 200])
widths = st.integers(1, 70) | st.sampled_from([128, 129, 200])
activations = st.sampled_from(list(ACTIVATIONS))
thread_counts = st.sampled_from([1, 2, 5])


@seeded
@given(seeds, row_counts, widths, widths, activations, st.integers(0, 15), thread_counts)
@example(0, 13, 1601, 33, "gelu", 15, 2)
def test_fp32(isa, seed, rows, inputs, outputs, activation, flags, threads):
    rng = np.random.default_rng(seed)
    has_bias, has_gate, has_residual, is_transposed = (flags >> bit & 1 for bit in range(4))
    layer = random_linear(rng, inputs, outputs, activation=activation)
    weight = np.asfortranarray(layer.weight) if is_transposed else layer.weight
    layer = replace(layer, weight=weight, bias=layer.bias if has_bias else None)
    other = random_linear(rng, inputs, outputs)

    def steps(ops, x):
        y = ops.linear(x, other)
        gate, residual = (y if flag else None for flag in (has_gate, has_residual))
        return ops.linear(x, layer, gate=gate, residual=residual)

    x = normal(rng, rows, inputs)
    actual = native(isa, steps, x, threads=threads)
    np.testing.assert_allclose(actual, reference(steps, x), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name])
def test_activations_over_their_whole_range(isa, name):
    sizes = np.concatenate([np.linspace(0, 12, 2000), np.geomspace(1e-30, 1e12, 400)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(-1, 40)
    layer = Linear("identity", np.eye(40, dtype=np.float32), activation=name)
    expected = ACTIVATIONS[name](x.astype(float))
    actual = native(isa, lambda ops, x: ops.linear(x, layer), x)
    np.testing.assert_allclose(actual, expected, atol=5e-7, rtol=5e-7)


def int8_layer(weight, scales, **fields):
    int8 = Int8(scales.astype(np.float32), fields.pop("centre", None), fields.pop("damping", None))
    return Linear("layer", weight.astype(np.int8), int8=int8, **fields)


def steps_of(x, layer):
    """Each token's step: the least at which nothing is clamped and no 16-bit sum can overflow."""

    def block_norms(values):
        padded = np.pad(values.astype(float), [(0, 0), (0, -values.shape[1] % 64)])
        return np.sqrt((padded.reshape(len(values), -1, 16, 2, 2) ** 2).sum((2, 4))).max((1, 2))

    floor = layer.input_floor
    for_peak = np.abs(x).max(1) / 127 if floor is None else np.maximum(x.max(1) / 223, -floor / 32)
    for_sums = block_norms(x) / (32767 / max(block_norms(layer.weight).max(), 1) - 2.9)
    return np.maximum(np.maximum(for_peak, for_sums), 1e-6)[:, None]


def assert_exact_on_rounded_input(isa, layer, x, threads=1):
    """Layers that read one input share its rounding, so an identity beside `layer` reveals it."""
    width, int8 = x.shape[1], layer.int8
    identity = replace(layer, weight=np.eye(width, dtype=np.int8), bias=None, activation=None)
    identity = replace(identity, int8=replace(int8, scales=np.ones(width, np.float32)))

    def last_of(*layers):
        return native(
            isa, lambda ops, x: [ops.linear(x, each) for each in layers], x, threads=threads
        )

    rounded, actual = last_of(layer, identity), last_of(identity, layer)
    smoothed = x if int8.damping is None else (x - int8.centre) * int8.damping
    assert np.all(np.abs(rounded - smoothed) <= 0.5001 * steps_of(smoothed, layer))
    weight = layer.weight * int8.scales[:, None].astype(float)
    expected = ACTIVATIONS[layer.activation](rounded @ weight.T + layer.bias)
    slack = 1e-6 * (1 + np.abs(rounded) @ np.abs(weight.T) + np.abs(layer.bias))
    assert np.all(np.abs(actual - expected) <= slack)


@seeded
@given(
    seeds,
    row_counts,
    widths,
    widths,
    activations,
    st.sampled_from(["plain", "smoothed", "one-sided"]),
    st.sampled_from([0, 1e-3, 1, 1e4]),
    thread_counts,
)
@example(0, 3, 3137, 33, None, "plain", 1, 1)
def test_int8(isa, seed, rows, inputs, outputs, activation, kind, size, threads):
    rng = np.random.default_rng(seed)
    x = (rng.standard_t(3, (rows, inputs)) * size).astype(np.float32)  # With outliers.
    fields = {"bias": normal(rng, outputs), "activation": activation}
    if kind == "smoothed":
        fields |= {"centre": normal(rng, inputs), "damping": rng.random(inputs, np.float32)}
    if kind == "one-sided":
        x, fields["input_floor"] = np.maximum(x, np.float32(-0.17)), -0.17
    weight = rng.integers(-64, 65, (outputs, inputs))
    layer = int8_layer(weight, rng.random(outputs) / 64, **fields)
    assert_exact_on_rounded_input(isa, layer, x, threads)


@seeded
@given(seeds, st.integers(1, 64), st.integers(0, 64), st.sampled_from([None, 0.0]))
@example(0, 64, 0, None)
@example(0, 64, 0, 0.0)
def test_16_bit_sums_hold_inputs_that_are_parallel_to_the_weights(isa, seed, most, spread, floor):
    """Such inputs reach the bound of Cauchy-Schwarz. Some of them round away from zero."""
    rng = np.random.default_rng(seed)
    weight = rng.integers(max(most - spread, 0), most + 1, (24, 192))
    weight[2:] *= rng.choice([-1, 1], (22, 192))
    weight[1] *= -1
    x = np.concatenate([weight, -weight, weight * rng.uniform(0.98, 1.02, weight.shape)])
    x = (x if floor is None else np.maximum(x, floor)).astype(np.float32)
    layer = int8_layer(weight, np.ones(24), bias=np.zeros(24, np.float32), input_floor=floor)
    assert_exact_on_rounded_input(isa, layer, x)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("floor", [None, 0.0])
def test_int8_does_not_round_what_is_not_finite_into_an_answer(isa, value, floor):
    x = np.ones((3, 70), np.float32)
    x[1, 69] = value
    layer = int8_layer(np.ones((5, 70)), np.ones(5), activation="relu", input_floor=floor)
    y = native(isa, lambda ops, x: ops.linear(x, layer), x)
    assert np.isnan(y[1]).all()
    np.testing.assert_allclose(y[[0, 2]], 70, rtol=1e-2)
