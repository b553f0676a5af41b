"""The graph that torch traces from transformers' own model, for any architecture."""

import gc
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from berth.errors import BerthError, first_line
from berth.exporter.checks.reference import TransformersModel
from berth.exporter.converters.base import LONGEST_BY_DEFAULT, ModelInfo, Original
from berth.exporter.converters.onnx_import.adapters import Wiring, adapt
from berth.exporter.converters.onnx_import.inputs import Input
from berth.exporter.converters.onnx_import.outputs import Output
from berth.exporter.converters.onnx_import.reading import load_graph
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.task_config import TaskOptions, read_task_config
from berth.model.quantize import Quantization
from berth.repository.manifest import Limits, Manifest
from berth.tasks.heads import Per

logger = logging.getLogger(__name__)

# The oldest opset that torch writes without converting.
_OPSET = 18
# No axis has size 1 and no two are equal, since tracing would specialize on either.
_TRACED_SHAPE = (3, 7)


class Traced:
    def __init__(self, checkpoint: Checkpoint, options: TaskOptions, scratch: Path) -> None:
        config = read_task_config(checkpoint, options, LONGEST_BY_DEFAULT)
        self._checkpoint, self._file = checkpoint, scratch / "traced.onnx"
        self._original = TransformersModel(checkpoint, config.task.name, config.sentence_modules)
        self.info = ModelInfo(
            checkpoint.config.model_type,
            config,
            Limits(max_length=config.max_length),
            checkpoint.tokenizer,
            checkpoint.takes_token_types(config.task.name),
        )

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        quantization: Quantization | None = None,
        *,
        calibrating: bool = False,
    ) -> None:
        config, head = self.info.config, self.info.config.task.head
        inputs = [spec.name for spec in manifest.inputs if spec.name != "mask_positions"]
        if not self._file.exists():
            logger.info("Tracing with torch, since %s", self._checkpoint.why_traced)
            self._trace(inputs, head.torch_outputs)
        pooling = config.sentence_modules
        per: Per = "batch" if head.per == "batch" and not pooling else "sequence"
        width = self._checkpoint.config.hidden_size if pooling else config.width
        wiring = Wiring(
            {name: Input(name, ir.DataType.INT64, (None, None)) for name in inputs},
            Output(head.torch_outputs, per, width),
            pooling,
        )
        adapt(load_graph(self._file), wiring, manifest, quantization, calibrating).save(folder)

    def original(self) -> Original:
        return self._original

    def _trace(self, inputs: list[str], outputs: tuple[str, ...]) -> None:
        example = {name: torch.zeros(_TRACED_SHAPE, dtype=torch.int64) for name in inputs}
        example["attention_mask"][:, :-1] = 1
        dynamic = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        try:
            with _quiet(), _old_objects_frozen():
                program = torch.export.export(
                    _Plain(self._original.model, outputs).eval(),
                    (example,),
                    dynamic_shapes=(dict.fromkeys(inputs, dynamic),),
                    strict=False,
                )
                converted = torch.onnx.export(
                    program,
                    input_names=inputs,
                    output_names=outputs,
                    opset_version=_OPSET,
                    dynamo=True,
                    verbose=False,
                )
        except Exception as error:
            raise BerthError(
                f"torch cannot export this {self.info.architecture} model: "
                f"{first_line(error.__cause__ or error)}\n"
                "If another tool can write it as ONNX, export that file."
            ) from error
        assert converted is not None
        converted.save(self._file, external_data=True)


class _Plain(torch.nn.Module):
    """A model that gives only the tensors that its task reads."""

    def __init__(self, model: Any, outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self._outputs = model, outputs

    def forward(self, tensors: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        result = self.model(**tensors, return_dict=True)
        return tuple(result[name] for name in self._outputs)


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Freezes existing objects, so that the garbage collector does not rescan torch's imports."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences torch, which logs internal warnings and prints the whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
