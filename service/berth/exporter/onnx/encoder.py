"""An encoder's whole graph, from its inputs to its output."""

from berth.exporter.onnx.builder import FLOAT, HALF
from berth.exporter.onnx.fused import FusedWriter
from berth.exporter.onnx.matmuls import Matmuls
from berth.exporter.onnx.operations import NodeWriter
from berth.exporter.onnx.packing import LAYOUTS
from berth.model.forward import forward
from berth.model.spec import Encoder
from berth.repository.manifest import Manifest

# Sequences up to this length need no loops: with 16 heads, their scores take 67 MB each.
_LONGEST_WITHOUT_BLOCKS = 1024


def write_encoder(matmuls: Matmuls, encoder: Encoder, manifest: Manifest) -> None:
    """Writes `encoder` into `matmuls.g`, which must be empty."""
    g = matmuls.g
    inputs = {spec.name: g.input(spec) for spec in manifest.inputs}
    packing = LAYOUTS[manifest.layout](g, inputs["attention_mask"])
    # TensorRT, which takes the padded graph, has a fused attention of its own.
    in_blocks = (
        manifest.layout == "unpadded" and manifest.limits.max_length > _LONGEST_WITHOUT_BLOCKS
    )
    # TensorRT fuses standard operators by itself, and does not know ONNX Runtime's.
    is_fused = g.state_type == HALF and manifest.layout == "unpadded"
    writer = (FusedWriter if is_fused else NodeWriter)(
        matmuls, inputs, packing, encoder.head, in_blocks=in_blocks
    )
    x = g.cast(forward(writer, encoder), FLOAT)
    [output] = manifest.outputs
    if "sequence" in output.shape:
        x = packing.spread(x)
    elif "masks" in output.shape:
        width = g.integers([int(output.shape[-1])])
        x = g.op.Reshape(x, g.op.Concat(g.op.Shape(inputs["mask_positions"]), width, axis=0))
    g.output(output, x)
