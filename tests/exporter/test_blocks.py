"""Each building block, run in ONNX Runtime against torch."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.roberta.modeling_roberta import RobertaEmbeddings

from berth.exporter.onnx import blocks
from berth.exporter.onnx.attention import attend, attend_from
from berth.exporter.onnx.builder import Affine, Graph
from berth.exporter.onnx.heads import token_logits
from berth.exporter.onnx.packing import Packing
from berth.repository.manifest import TensorSpec

SHAPES = [(1, 1), (1, 7), (3, 16), (33, 5)]
MASKS = {
    "one token": [[1]],
    "no padding": [[1, 1, 1], [1, 1, 1]],
    "ragged": [[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0]],
    "left padding and holes": [[0, 0, 1, 1, 1], [1, 0, 1, 0, 1]],
}
HEADS = [(1, 8), (3, 4), (4, 16)]

shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)
heads = pytest.mark.parametrize(("heads", "size"), HEADS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=MASKS)
def mask(request):
    return torch.tensor(MASKS[request.param])


@pytest.fixture
def check(tmp_path):
    """Builds `block(g, *inputs)` with dynamic axes, runs it, and compares."""

    def spec(name, tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        return TensorSpec(name=name, dtype=dtype, shape=[f"{name}{i}" for i in range(tensor.ndim)])

    def check(block, inputs, expected, where=...):
        g = Graph()
        named = {f"input{index}_": tensor for index, tensor in enumerate(inputs)}
        result = block(g, *(g.input(spec(*item)) for item in named.items()))
        g.output(spec("output", expected), g.op.Identity(result))
        g.save(tmp_path)
        session = ort.InferenceSession(tmp_path / "model.onnx")
        [actual] = session.run(None, {name: tensor.numpy() for name, tensor in named.items()})
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual[where], expected.numpy()[where], atol=2e-5, rtol=1e-5)

    return check


def affine(name, *shape):
    weight = torch.randn(shape) / shape[-1] ** 0.5
    return Affine(name, weight.numpy(), torch.randn(shape[0]).numpy())


def apply(layer, x):
    return functional.linear(x, torch.tensor(layer.weight), torch.tensor(layer.bias))


@shapes
@pytest.mark.parametrize(("block", "form"), [(blocks.gelu, "none"), (blocks.gelu_tanh, "tanh")])
def test_gelu(check, shape, block, form):
    x = 3 * torch.randn(shape)
    check(block, [x], functional.gelu(x, approximate=form))


@pytest.mark.parametrize("name", blocks.ACTIVATIONS)
def test_activations_mean_what_they_do_in_transformers(check, name):
    x = torch.linspace(-12, 12, 400).reshape(4, 100)
    check(blocks.ACTIVATIONS[name], [x], ACT2FN[name](x))


@shapes
@pytest.mark.parametrize("epsilon", [1e-12, 0.1])
def test_layer_norm(check, shape, epsilon):
    x, norm = torch.randn(shape), affine("norm", shape[-1])
    weights = torch.tensor(norm.weight), torch.tensor(norm.bias)
    expected = functional.layer_norm(x, shape[-1:], *weights, epsilon)
    check(lambda g, x: blocks.layer_norm(g, x, norm, epsilon), [x], expected)


@shapes
def test_linear(check, shape):
    x, layer = torch.randn(shape), affine("layer", 6, shape[-1])
    check(lambda g, x: g.linear(x, layer), [x], apply(layer, x))


@shapes
def test_embedding_lookup(check, shape):
    ids, table = torch.randint(50, shape), torch.randn(50, 8)
    expected = functional.embedding(ids, table)
    check(lambda g, ids: g.lookup("words", table.numpy(), ids), [ids], expected)


@shapes
def test_positions_from_zero(check, shape):
    ids = torch.randint(50, shape)
    check(blocks.positions_from_zero, [ids], torch.arange(shape[1]).expand(shape))


@shapes
@pytest.mark.parametrize("pad_id", [0, 1])
def test_positions_after_padding(check, shape, pad_id):
    ids = torch.randint(4, shape)
    expected = RobertaEmbeddings.create_position_ids_from_input_ids(ids, pad_id)
    check(lambda g, ids: blocks.positions_after_padding(g, ids, pad_id), [ids], expected)


@shapes
def test_default_segment_ids_are_zero(check, shape):
    x, table = torch.randn(shape), torch.randn(2, shape[1])
    expected = x + functional.embedding(torch.zeros(shape[0], dtype=torch.long), table)

    def block(g, x):
        return g.op.Add(x, blocks.segment_embedding(g, "segments", table.numpy(), None))

    check(block, [x], expected)


def test_gather_keeps_only_real_tokens(check, mask):
    ids = torch.randint(50, mask.shape)
    check(lambda g, mask, ids: Packing(g, mask, 1, 1).gather(ids), [mask, ids], ids[mask == 1])


def test_spread_puts_real_tokens_back(check, mask):
    x, real = torch.randn(*mask.shape, 5), mask == 1
    check(lambda g, mask, x: Packing(g, mask, 1, 1).spread(x), [mask, x[real]], x, real.numpy())


def test_start_and_end_logits_stack_on_the_last_axis(check, mask):
    x, real, head = torch.randn(*mask.shape, 8), mask == 1, affine("qa", 2, 8)
    start, end = apply(head, x).unbind(-1)

    def block(g, mask, x):
        return token_logits(g, Packing(g, mask, 1, 8), x, head)

    check(block, [mask, x[real]], torch.stack([start, end], -1), real.numpy())


def torch_attention(x, mask, layers, heads):
    q, k, v = (apply(layer, x).unflatten(-1, (heads, -1)).transpose(1, 2) for layer in layers)
    mixed = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] == 1)
    return mixed.transpose(1, 2).flatten(2)


@heads
def test_attention(check, mask, heads, size):
    x, real = torch.randn(*mask.shape, heads * size), mask == 1
    layers = [affine(name, heads * size, heads * size) for name in "qkv"]

    def block(g, mask, x):
        return attend(g, Packing(g, mask, heads, size), x, *layers)

    check(block, [mask, x[real]], torch_attention(x, mask, layers, heads)[real])


@heads
@pytest.mark.parametrize("picks", [1, 3])
def test_attention_from_a_few_positions(check, mask, heads, size, picks):
    x = torch.randn(*mask.shape, heads * size)
    layers = [affine(name, heads * size, heads * size) for name in "qkv"]
    positions = torch.multinomial(mask.float(), picks, replacement=True)
    expected = torch_attention(x, mask, layers, heads)[torch.arange(len(x))[:, None], positions]

    def block(g, mask, x, positions):
        packing = Packing(g, mask, heads, size)
        return attend_from(g, packing, packing.pick(x, positions), x, *layers)

    check(block, [mask, x[mask == 1], positions], expected.flatten(0, 1))
