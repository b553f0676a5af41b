"""Small encoders with random weights, made with numpy alone."""

from itertools import count

import numpy as np

from berth.model import spec
from berth.model.quantize import Quantization

MAX_LENGTH = 300
POSITIONS = [None, "rotary", "bias", "buckets", "decoder"]
"""The last is rotary too, with all else that only decoders have."""


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def random_linear(rng, inputs, outputs, **fields):
    weight = normal(rng, outputs, inputs, scale=inputs**-0.5)
    return spec.Linear(f"layer {weight[0, 0]}", weight, **{"bias": normal(rng, outputs)} | fields)


def random_position(rng, kind, heads, size):
    distances = np.arange(1 - MAX_LENGTH, MAX_LENGTH)
    if kind == "rotary":
        return spec.Rotary((100.0 ** -np.linspace(0, 1, size // 2)).astype(np.float32))
    if kind == "bias":
        return spec.DistanceBias(normal(rng, heads, len(distances)))
    if kind:
        # Near distances have a bucket each and far ones share, as in DeBERTa. Or any at all.
        far = np.sign(distances) * np.minimum(abs(distances), 15 + abs(distances) // 4)
        buckets = (far + 40).clip(0, 79) if kind == "buckets" else rng.integers(0, 80, len(far))
        keys, queries = normal(rng, 2, heads, 80, size, scale=size**-0.5)
        return spec.Disentangled(buckets.astype(np.int32), keys, queries)
    return None


def random_encoder(position=None, precision="fp32", picks=None, width=36):
    rng, numbers = np.random.default_rng(0), count()

    def linear(inputs=width, outputs=width, **fields):
        return random_linear(rng, inputs, outputs, role=spec.Role.ATTENTION, **fields)

    def norm(size=width):
        rms = position == "decoder"
        weight, bias = 1 + normal(rng, size, scale=0.1), None if rms else normal(rng, size)
        return spec.Norm(f"norm {next(numbers)}", weight, bias, 1e-5, rms)

    def decoder_layer():
        size = width // 3
        layers = linear(outputs=4 * size), linear(outputs=2 * size), linear(outputs=2 * size)
        rotary, norms = random_position(rng, "rotary", 4, size), (norm(size), norm(size))
        attention = spec.Attention(*layers, linear(4 * size), 4, rotary, None, True, *norms)
        block = spec.FeedForward(
            linear(outputs=70), linear(70), linear(outputs=70, activation="silu")
        )
        return spec.Layer(attention, norm(), block, norm(), True, None, norm(), norm())

    def layer():
        if position == "decoder":
            return decoder_layer()
        shared = random_position(rng, position, 3, width // 3)
        is_modern = position == "rotary"
        window = 9 if is_modern else None
        attention = spec.Attention(linear(), linear(), linear(), linear(), 3, shared, window)
        gate = linear(outputs=70, activation="gelu") if is_modern else None
        block = spec.FeedForward(linear(outputs=70, activation="gelu"), linear(70), gate)
        taps = spec.Convolution(linear(3 * width), 3, norm()) if position == "buckets" else None
        return spec.Layer(attention, norm(), block, norm(), is_modern, taps)

    tables = [spec.Table(f"table {rows}", normal(rng, rows, width)) for rows in (50, 2, MAX_LENGTH)]
    head = spec.Head((random_linear(rng, width, 5),), picks)
    encoder = spec.Encoder(spec.Embeddings(*tables, (norm(),)), (layer(), layer()), norm(), head)
    if precision == "fp32":
        return encoder
    return Quantization(precision, {spec.Role.ATTENTION}).encoder(encoder)


def random_rows(*lengths):
    return [np.random.default_rng(length).integers(0, 50, length) for length in lengths]
