"""Rewrites an imported graph's matmuls and embedding tables, so that Berth can quantize them."""

from collections.abc import Iterable

import onnx_ir as ir

from berth.backends.base import Floats
from berth.errors import BerthError
from berth.exporter.converters.onnx_import.reading import stored, stored_matrix
from berth.exporter.onnx.builder import Value
from berth.exporter.onnx.matmuls import Matmuls
from berth.model.quantize import Quantization
from berth.model.spec import Linear, Role, Table
from berth.repository.manifest import Manifest
from berth.tasks import TASKS, heads


def rewrite_matmuls(
    matmuls: Matmuls,
    nodes: Iterable[ir.Node],
    manifest: Manifest,
    quantization: Quantization | None,
) -> None:
    """Replaces the matmuls and lookups among `nodes`. The old nodes stay in the graph, unused."""
    rewritten = 0
    for node in nodes:
        if node.domain == "" and node.op_type == "Gather" and quantization:
            _rewrite_lookup(matmuls, node, quantization)
        elif node.domain == "" and node.op_type in ("MatMul", "Gemm"):
            rewritten += _rewrite_matmul(matmuls, node, manifest, quantization)
    if not rewritten:
        raise BerthError(
            "the graph has no plain matmuls with weights, so Berth cannot reduce its precision "
            "in a way that keeps an answer independent of its batch. Export it in fp32."
        )


def _rewrite_lookup(matmuls: Matmuls, node: ir.Node, quantization: Quantization) -> None:
    table, ids = stored_matrix(node.inputs[0]), node.inputs[1]
    if table and ids and node.attributes.get_int("axis", 0) == 0:
        node.outputs[0].replace_all_uses_with(
            matmuls.lookup(quantization.table(Table(*table)), ids)
        )


def _rewrite_matmul(
    matmuls: Matmuls, node: ir.Node, manifest: Manifest, quantization: Quantization | None
) -> bool:
    x, matrix, attributes = node.inputs[0], stored_matrix(node.inputs[1]), node.attributes
    scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    turned = attributes.get_int("transA")
    if x is None or matrix is None or scaled or turned:
        return False
    out_by_in = attributes.get_int("transB")
    name, weight = matrix if out_by_in else (f"{matrix[0]}.T", matrix[1].T)
    role = _role(weight, manifest)
    result, term = _sum_with_bias(node, len(weight))
    bias = stored(term, 1)
    if role is Role.OTHER or (term and (bias is None or bias.size != len(weight))):
        return False
    if term and bias is not None:
        layer = Linear(f"{name}+{term.name}", weight, bias.numpy(), role=role)
    else:
        layer = Linear(name, weight, role=role)
    layer = quantization.linear(layer) if quantization else layer

    g, op = matmuls.g, matmuls.g.op
    rows = op.Reshape(x, g.integers([-1, weight.shape[1]]))
    rows.dtype = ir.DataType.FLOAT
    leading = op.Slice(op.Shape(x), g.integers([0]), g.integers([-1]))
    shape = op.Concat(leading, g.integers([len(weight)]), axis=0)
    result.replace_all_uses_with(op.Reshape(matmuls.linear(rows, layer), shape))
    return True


def _sum_with_bias(matmul: ir.Node, outputs: int) -> tuple[Value, Value | None]:
    """Returns a linear layer's output after its bias, and the bias if there is one."""
    result = matmul.outputs[0]
    if len(matmul.inputs) == 3:
        return result, matmul.inputs[2]
    if len(users := result.consumers()) == 1 and users[0].op_type == "Add":
        for term in users[0].inputs:
            if (bias := stored(term, 1)) is not None and bias.size == outputs:
                return users[0].outputs[0], term
    return result, None


def _role(weight: Floats, manifest: Manifest) -> Role:
    """Guesses a layer's role from its shape, since an imported graph's names are arbitrary."""
    outputs, inputs = weight.shape
    if not manifest.vectors and outputs == manifest.outputs[0].shape[-1]:
        return Role.DECODER if TASKS[manifest.task].head is heads.MASK else Role.OTHER
    if outputs == inputs:
        return Role.ATTENTION
    return Role.FFN_UP if outputs > inputs else Role.FFN_DOWN
