"""Loads a graph into one plain form, whichever exporter wrote it."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from berth.backends.base import Floats
from berth.errors import BerthError, first_line

# The first opset with all the operators that adapters, pooling and int8 need.
_OLDEST_OPSET = 11
_QUANTIZED_OPERATORS = ("Quantize", "Dequantize", "Integer", "QLinear", "QAttention", "MatMulNBits")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

SAME_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def load_graph(path: Path) -> ir.Model:
    """Loads and normalizes an ONNX model. External weights are read only when they are needed."""
    try:
        model = ir.load(path.absolute(), format="protobuf")
        ir.passes.Sequential(
            common.InlinePass(),
            common.RemoveInitializersFromInputsPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.IdentityEliminationPass(),
            common.ClearMetadataAndDocStringPass(),  # torch leaves its stack traces there.
        )(model)
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise BerthError(f"{path} is not a valid ONNX model: {cause}") from error
    if (opset := model.opset_imports.get("", 0)) < _OLDEST_OPSET:
        raise BerthError(f"{path} has opset {opset}. Export it with {_OLDEST_OPSET} or later.")
    return model


def check_full_precision(model: ir.Model) -> None:
    """Refuses a quantized or 16-bit graph.

    Berth quantizes by itself, with a scale for each token, and checks the result against fp32.
    """
    operators = {node.op_type for node in model.graph.all_nodes()}
    fix = "Give the fp32 file, and add --precision"
    if any(operator.startswith("DynamicQuantize") for operator in operators):
        raise BerthError(
            "the file is quantized with one scale for a whole batch, so an answer would depend on "
            f"its batch neighbours. {fix} int8."
        )
    if any(word in operator for operator in operators for word in _QUANTIZED_OPERATORS):
        raise BerthError(
            f"the file is quantized, so Berth cannot compare it with fp32. {fix} int8."
        )
    if any(value.dtype in _HALVES for value in model.graph.initializers.values()):
        raise BerthError(
            f"the file is in 16 bits, so Berth cannot compare it with fp32. {fix} fp16."
        )


def table_widths(graph: ir.Graph) -> set[int]:
    """The widths of the embedding tables, which usually equal the encoder's hidden size."""
    tables = (stored(node.inputs[0], 2) for node in graph if node.op_type == "Gather")
    return {table.shape.numpy()[1] for table in tables if table is not None}


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.domain == "" and node.op_type in op_types else None


def stored(value: ir.Value | None, rank: int) -> ir.TensorProtocol | None:
    """Returns `value`'s tensor if it is a stored fp32 weight of this rank, or else None."""
    tensor = value.const_value if value else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != rank:
        return None
    return tensor


def stored_matrix(value: ir.Value | None) -> tuple[str, Floats] | None:
    """A weight's name and values. Exporters leave a Transpose before one that is tied."""
    if (transpose := made_by(value, "Transpose")) and (inner := stored_matrix(transpose.inputs[0])):
        turned = list(transpose.attributes.get_ints("perm", [1, 0])) == [1, 0]
        return (f"{inner[0]}.T", inner[1].T) if turned else inner
    if value and (tensor := stored(value, 2)) is not None:
        return str(value.name), tensor.numpy()
    return None
