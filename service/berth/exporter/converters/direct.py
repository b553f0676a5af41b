"""Berth's own graph, written straight from a checkpoint's weights."""

from berth.exporter.converters.base import Description, Original
from berth.exporter.onnx.builder import Graph
from berth.exporter.onnx.heads import build_graph
from berth.exporter.options import ExportOptions
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.extras import torch_is_installed
from berth.exporter.task_config import decide_purpose, output_width
from berth.repository.manifest import Limits, Manifest


class Direct:
    def __init__(self, checkpoint: Checkpoint, options: ExportOptions) -> None:
        self._checkpoint = checkpoint
        purpose = decide_purpose(checkpoint, options)
        self.description = Description(
            architecture=checkpoint.config.model_type,
            purpose=purpose,
            layout="padded" if options.target == "tensorrt" else "unpadded",
            limits=Limits(max_length=purpose.max_length),
            tokenizer=checkpoint.tokenizer,
            takes_segments=checkpoint.takes_segments(purpose.task),
            width=output_width(checkpoint, purpose.task),
            must_ignore_padding=True,
        )

    def build(self, manifest: Manifest, g: Graph) -> Graph:
        return build_graph(self._checkpoint, manifest, g)

    def original(self) -> Original | None:
        if not torch_is_installed():
            return None
        from berth.exporter.checks.reference import TransformersModel

        return TransformersModel(self._checkpoint, self.description.purpose.task)
