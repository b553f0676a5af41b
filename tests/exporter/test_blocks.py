"""Each building block, run in ONNX Runtime against torch."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.roberta.modeling_roberta import RobertaEmbeddings

from berth.exporter.onnx import activations
from berth.exporter.onnx.builder import Graph
from berth.exporter.onnx.matmuls import Matmuls
from berth.exporter.onnx.operations import NodeWriter
from berth.exporter.onnx.packing import Packing
from berth.model import forward
from berth.model.families.base import ACTIVATIONS
from berth.model.spec import Attention, Embeddings, Head, Linear, Norm, Table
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
    return Linear(name, weight.numpy(), torch.randn(shape[0]).numpy())


def writer(g, mask, in_blocks=False, **inputs):
    packing = Packing(g, mask)
    return NodeWriter(
        Matmuls(g),
        {"attention_mask": mask, **inputs},
        packing,
        Head((), "masks"),
        in_blocks=in_blocks,
    )


def apply(layer, x):
    return functional.linear(x, torch.tensor(layer.weight), torch.tensor(layer.bias))


@shapes
@pytest.mark.parametrize(
    ("block", "form"), [(activations.gelu, "none"), (activations.gelu_tanh, "tanh")]
)
def test_gelu(check, shape, block, form):
    x = 3 * torch.randn(shape)
    check(block, [x], functional.gelu(x, approximate=form))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_mean_what_they_do_in_transformers(check, name):
    x = torch.linspace(-12, 12, 400).reshape(4, 100)
    check(activations.ACTIVATIONS[ACTIVATIONS[name]], [x], ACT2FN[name](x))


@shapes
@pytest.mark.parametrize("epsilon", [1e-12, 0.1])
def test_layer_norm(check, shape, epsilon):
    x, norm = torch.randn(shape), affine("norm", shape[-1])
    weights = torch.tensor(norm.weight), torch.tensor(norm.bias)
    expected = functional.layer_norm(x, shape[-1:], *weights, epsilon)
    norm, mask = Norm("norm", norm.weight, norm.bias, epsilon), torch.ones(shape, dtype=torch.long)
    check(lambda g, mask, x: writer(g, mask).norm(x, norm), [mask, x], expected)


@shapes
def test_linear(check, shape):
    x, layer = torch.randn(shape), affine("layer", 6, shape[-1])
    check(lambda g, x: Matmuls(g).linear(x, layer), [x], apply(layer, x))


@shapes
@pytest.mark.parametrize("pad_id", [None, 0, 1])
def test_embeddings_add_words_positions_and_by_default_segment_zero(check, shape, pad_id):
    ids, (words, segments, places) = torch.randint(4, shape), torch.randn(3, 50, 8)
    positions = torch.arange(shape[1]).expand(shape)
    if pad_id is not None:
        positions = RobertaEmbeddings.create_position_ids_from_input_ids(ids, pad_id)
    tables = (Table(str(n), table.numpy()) for n, table in enumerate((words, segments, places)))
    embeddings = Embeddings(*tables, (), pad_id)

    def block(g, mask, ids):
        return writer(g, mask, input_ids=ids).embed(embeddings)

    expected = (words[ids] + segments[0] + places[positions]).flatten(0, 1)
    check(block, [torch.ones_like(ids), ids], expected)


def test_gather_keeps_only_real_tokens(check, mask):
    ids = torch.randint(50, mask.shape)
    check(lambda g, mask, ids: Packing(g, mask).gather(ids), [mask, ids], ids[mask == 1])


def test_spread_puts_real_tokens_back(check, mask):
    x, real = torch.randn(*mask.shape, 5), mask == 1
    check(lambda g, mask, x: Packing(g, mask).spread(x), [mask, x[real]], x, real.numpy())


def test_neighbours_are_zero_outside_a_row(check, mask):
    x, real = torch.randn(*mask.shape, 2), mask == 1
    rows = functional.pad(x * real[..., None], (0, 0, 1, 1))
    expected = torch.cat([rows[:, :-2], rows[:, 1:-1], rows[:, 2:]], -1)[real]
    check(lambda g, mask, x: writer(g, mask).neighbours(x, 3), [mask, x[real]], expected)


@pytest.mark.parametrize("count", [1, 4, 5, 9])
def test_blocks_cover_every_token_once(check, monkeypatch, count):
    monkeypatch.setattr("berth.exporter.onnx.operations._BLOCK_TOKENS", 4)
    x, mask = torch.randn(count, 3), torch.ones(1, count, dtype=torch.long)

    def block(g, mask, x):
        return writer(g, mask, in_blocks=True).per_token(x, lambda x: g.op.Neg(x))

    check(block, [mask, x], -x)


def random_attention(heads, size, window):
    return Attention(
        *(affine(name, heads * size, heads * size) for name in "qkvo"), heads, None, window
    )


def torch_attention(x, mask, attention):
    layers, places = (attention.query, attention.key, attention.value), torch.arange(mask.shape[1])
    q, k, v = (
        apply(layer, x).unflatten(-1, (attention.heads, -1)).transpose(1, 2) for layer in layers
    )
    near = (places[:, None] - places).abs() <= (attention.window or len(places))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, near & (mask[:, None, None] == 1), scale=1
    )
    return mixed.transpose(1, 2).flatten(2)


@heads
@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_attention(check, monkeypatch, mask, heads, size, window, in_blocks):
    monkeypatch.setattr("berth.exporter.onnx.attention._BLOCK_SCORES", 40)
    monkeypatch.setattr("berth.exporter.onnx.attention._MASKED_BLOCK_QUERIES", 2)
    x, real = torch.randn(*mask.shape, heads * size), mask == 1
    attention = random_attention(heads, size, window)

    def block(g, mask, x):
        return forward.attention(writer(g, mask, in_blocks), x, attention)

    check(block, [mask, x[real]], torch_attention(x, mask, attention)[real])


@heads
@pytest.mark.parametrize("window", [None, 1], ids=["folded", "local"])
@pytest.mark.parametrize("picks", [1, 3])
def test_attention_from_a_few_positions(check, mask, heads, size, picks, window):
    x, attention = torch.randn(*mask.shape, heads * size), random_attention(heads, size, window)
    positions = torch.multinomial(mask.float(), picks, replacement=True)
    expected = torch_attention(x, mask, attention)[torch.arange(len(x))[:, None], positions]

    def block(g, mask, x, positions):
        return forward.attention(writer(g, mask, mask_positions=positions), x, attention, True)

    check(block, [mask, x[mask == 1], positions], expected.flatten(0, 1))
