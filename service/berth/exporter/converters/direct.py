"""Berth's own graph, written from the `Encoder` that a family reads out of a checkpoint."""

from pathlib import Path

from berth.exporter.converters.base import ModelInfo, Original
from berth.exporter.onnx.builder import FLOAT, HALF, Graph
from berth.exporter.onnx.encoder import write_encoder
from berth.exporter.onnx.matmuls import Matmuls
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.marks import reading_marks
from berth.exporter.task_config import TaskOptions, read_task_config
from berth.extras import is_installed
from berth.model.cost import attention_length, longest_within
from berth.model.quantize import Quantization
from berth.model.spec import Encoder
from berth.repository.description import write_description
from berth.repository.manifest import Limits, Manifest

# Multiply-adds in the longest row that export runs: about two seconds on one core.
_CHECK_WORK = 6 * 10**10
# The checked length is at least this, to exceed the usual windows, buckets and BERT's 512.
_LEAST_CHECKED = 576


def longest_checked(encoder: Encoder) -> int:
    return max(longest_within(encoder, _CHECK_WORK), _LEAST_CHECKED)


class Direct:
    def __init__(self, checkpoint: Checkpoint, options: TaskOptions, layout: str) -> None:
        self._checkpoint = checkpoint
        assert checkpoint.family
        config = read_task_config(checkpoint, options, checkpoint.family.longest_by_default)
        self._encoder = checkpoint.encoder(config.task.head)
        takes_token_types = checkpoint.takes_token_types(config.task.name)
        if config.vectors and config.vectors.marks_tokens:
            self._encoder, takes_token_types = reading_marks(self._encoder, config.vectors), True
        self.info = ModelInfo(
            checkpoint.config.model_type,
            config,
            Limits(max_length=config.max_length),
            checkpoint.tokenizer,
            takes_token_types,
            layout,
            must_ignore_padding=True,
            attention_length=attention_length(self._encoder),
            longest_checked=longest_checked(self._encoder),
        )

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        quantization: Quantization | None = None,
        *,
        calibrating: bool = False,
    ) -> None:
        encoder = quantization.encoder(self._encoder) if quantization else self._encoder
        g = Graph(HALF if quantization and quantization.has_half_states else FLOAT)
        write_encoder(Matmuls(g, calibrating=calibrating), encoder, manifest)
        g.save(folder)
        write_description(folder, encoder, g.offset_of)

    def original(self) -> Original | None:
        if not is_installed("torch"):
            return None
        from berth.exporter.checks.reference import TransformersModel

        config = self.info.config
        return TransformersModel(self._checkpoint, config.task.name, config.sentence_modules)
