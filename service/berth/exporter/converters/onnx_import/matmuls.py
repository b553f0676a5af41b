"""Hands a graph's weights to a `Graph`, so that they get the precisions that Berth's own do."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from berth.backends.base import Floats
from berth.errors import BerthError
from berth.exporter.converters.onnx_import.reading import stored, stored_matrix
from berth.exporter.onnx.builder import Affine, Graph, Role, Value
from berth.repository.manifest import Manifest


def rewrite_products(g: Graph, nodes: Iterable[ir.Node], manifest: Manifest) -> None:
    """The nodes that are replaced stay behind, unused."""
    rewritten = 0
    for node in nodes:
        if node.domain == "" and node.op_type == "Gather":
            _rewrite_lookup(g, node)
        elif node.domain == "" and node.op_type in ("MatMul", "Gemm"):
            rewritten += _rewrite_product(g, node, manifest)
    if not rewritten:
        raise BerthError(
            "the graph has no plain products with weights, so Berth cannot reduce its precision "
            "in a way that keeps an answer independent of its batch. Export it in fp32."
        )


def _rewrite_lookup(g: Graph, node: ir.Node) -> None:
    table, ids = stored_matrix(node.inputs[0]), node.inputs[1]
    if table and ids and node.attributes.get_int("axis", 0) == 0:
        node.outputs[0].replace_all_uses_with(g.lookup(*table, ids))


def _rewrite_product(g: Graph, node: ir.Node, manifest: Manifest) -> bool:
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
        layer = Affine(f"{name}+{term.name}", weight, bias.numpy(), role)
    else:
        layer = Affine(name, weight, np.zeros(len(weight), np.float32), role)

    op = g.op
    rows = op.Reshape(x, g.integers([-1, weight.shape[1]]))
    rows.dtype = ir.DataType.FLOAT
    leading = op.Slice(op.Shape(x), g.integers([0]), g.integers([-1]))
    shape = op.Concat(leading, g.integers([len(weight)]), axis=0)
    result.replace_all_uses_with(op.Reshape(g.linear(rows, layer), shape))
    return True


def _sum_with_bias(product: ir.Node, outputs: int) -> tuple[Value, Value | None]:
    """The value that a linear layer ends in, and what was added to reach it."""
    result = product.outputs[0]
    if len(product.inputs) == 3:
        return result, product.inputs[2]
    if len(users := result.consumers()) == 1 and users[0].op_type == "Add":
        for term in users[0].inputs:
            if (bias := stored(term, 1)) is not None and bias.size == outputs:
                return users[0].outputs[0], term
    return result, None


def _role(weight: Floats, manifest: Manifest) -> Role:
    """Names say nothing here, but shapes nearly tell."""
    outputs, inputs = weight.shape
    if manifest.task != "embedding" and outputs == manifest.outputs[0].shape[-1]:
        return Role.DECODER if manifest.task == "fill_mask" else Role.OTHER
    if outputs == inputs:
        return Role.ATTENTION
    return Role.EXPAND if outputs > inputs else Role.CONTRACT
