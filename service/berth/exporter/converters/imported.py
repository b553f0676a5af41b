"""The graph in an ONNX file that another tool wrote."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, ConfigDict

from berth.errors import BerthError
from berth.exporter.converters.base import LONGEST_BY_DEFAULT, ModelInfo
from berth.exporter.converters.onnx_import.adapters import Wiring, adapt, before_sigmoid
from berth.exporter.converters.onnx_import.inputs import recognise_inputs
from berth.exporter.converters.onnx_import.outputs import Output, recognise_output
from berth.exporter.converters.onnx_import.reading import (
    check_full_precision,
    load_graph,
    table_widths,
)
from berth.exporter.converters.onnx_import.trial import Trial
from berth.exporter.options import SHORTEST_LIMIT
from berth.exporter.sources.cross_encoder import CrossEncoder, read_cross_encoder
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.layout import CONFIG, MODULES, holder_of
from berth.exporter.sources.sentence_modules import SentenceModules, read_modules
from berth.exporter.sources.tokenizer.given import MOST_SPARE_TOKENS, check_borrowed, open_tokenizer
from berth.exporter.task_config import (
    MULTI_LABEL,
    TaskConfig,
    TaskOptions,
    check_label_tables,
    check_max_length,
    name_outputs,
)
from berth.model.quantize import Quantization
from berth.repository.manifest import Limits, Manifest
from berth.tasks import TASKS, AnyTask, heads

logger = logging.getLogger(__name__)

_USUAL_LENGTH = 512


class _Config(BaseModel):
    """The config.json that Optimum and PaddleNLP leave beside a graph."""

    model_config = ConfigDict(extra="allow")

    model_type: str = "onnx"
    id2label: dict[int, str | int] | None = None
    label2id: dict[str, Any] | None = None
    problem_type: str | None = None
    max_position_embeddings: int | None = None
    position_biased_input: bool = True
    """A DeBERTa setting. If false, the model has no table of positions."""


class Imported:
    def __init__(
        self,
        path: Path,
        tokenizer: Path,
        casing: str | None,
        options: TaskOptions,
        roles: list[str] | None,
        outputs: list[str] | None,
    ) -> None:
        """`roles` and `outputs` are the values of --inputs and --outputs."""
        self._path, self._options, task = path, options, TASKS[str(options.task)]
        if task.head in (heads.SPLADE, heads.MULTI_VECTOR):
            raise BerthError(f"{task.name} is not for ONNX files. Export the model's checkpoint.")
        self._config = config = _read_config(holder_of(CONFIG, path.parent))
        self._text = text = open_tokenizer(tokenizer, casing)
        model = load_graph(path)
        check_full_precision(model)
        inputs = recognise_inputs(model.graph, roles)
        if (takes_masks := "mask_positions" in inputs) and task.head is not heads.MASK:
            raise BerthError(
                f"the graph takes mask positions, so it is for fill_mask, not {task.name}."
            )
        if task.head is heads.MASK:
            text.special_tokens.require_mask()

        trial = Trial(path, inputs, int(text.special_tokens.pad_id == 0), options.max_length)
        if not trial.embeds(text.size - 1):
            raise BerthError(
                f"the tokenizer has {text.size} tokens, and the graph embeds fewer. "
                "Give the tokenizer that the model was trained with."
            )
        embeds_more = trial.embeds(text.size + MOST_SPARE_TOKENS)
        check_borrowed(text, tokenizer, path.parent, embeds_more=embeds_more)
        logits = _logits_of_sigmoids(model.graph)
        results = {name: result for result, name in logits.items()}
        output = recognise_output(
            trial.results,
            trial.size,
            task,
            outputs and [results.get(name, name) for name in outputs],
            takes_masks=takes_masks,
            vocabulary=text.size,
        )
        output = _with_sigmoid_settled(output, task, logits, outputs or [])
        self._wiring, width, modules = Wiring(inputs, output), output.width, None
        folder = tokenizer if tokenizer.is_dir() else tokenizer.parent
        # A graph with no config is multi-label if the checkpoint that has its tokenizer says so.
        stated = config if config.model_fields_set else _read_config(folder)
        fits = stated is config or len(stated.id2label or ()) == width
        each_alone = fits and stated.problem_type == MULTI_LABEL
        folder, cross = holder_of(MODULES, folder), CrossEncoder()
        if task.head is heads.SEQUENCE:
            cross = read_cross_encoder(folder, config.model_dump())
        if task.head is heads.POOLING:
            modules = self._sentence_modules(folder, trial)
            if modules.vectors.skips_prompt:
                raise BerthError(
                    "include_prompt: false is not for ONNX files. Export the model's checkpoint."
                )
            if output.per == "sequence":
                logger.info("Pooling by %s", ", ".join(modules.modes))
                self._wiring, width = Wiring(inputs, output, modules), modules.width(width)

        limits = self._limits(trial, (modules or cross).max_length)
        named = config.id2label if len(config.id2label or ()) == width else None
        vouched = named or options.labels or outputs or output.names == ("logits",)
        if task.has_labels and width in table_widths(model.graph) and not vouched:
            raise BerthError(
                f"{output.names[0]} is as wide as the embeddings, so it looks like an encoder's "
                f"state and not a trained {task.name} head. If it is one, name it with --outputs."
            )
        if named and task.has_labels and not options.labels:
            check_label_tables(named, config.label2id)
        labels, multi_label = name_outputs(
            task,
            options,
            named or {index: f"LABEL_{index}" for index in range(width)},
            multi_label=output.before_sigmoid or each_alone or (cross.sigmoid and width > 1),
        )
        self.info = ModelInfo(
            config.model_type,
            TaskConfig(task, labels, multi_label, limits.max_length, width, modules, cross),
            limits,
            text,
            takes_token_types="token_type_ids" in inputs,
            # If a guessed attention mask does not hide padding, the guess was wrong.
            must_ignore_padding=any(tensor.presumed for tensor in inputs.values()),
        )

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        quantization: Quantization | None = None,
        *,
        calibrating: bool = False,
    ) -> None:
        adapt(load_graph(self._path), self._wiring, manifest, quantization, calibrating).save(
            folder
        )

    def original(self) -> None:
        return None

    def _sentence_modules(self, folder: Path, trial: Trial) -> SentenceModules:
        """Reads the modules from the tokenizer's folder.

        A graph that pools by itself has already applied the steps after pooling.
        """
        output = self._wiring.output
        if output.per == "sequence":
            return read_modules(folder, output.width)
        modules = read_modules(folder, None)
        norms = np.linalg.norm(trial.results[output.names[0]], axis=-1)
        normalized = bool(np.allclose(norms, 1, atol=1e-4))
        vectors = modules.vectors.model_copy(update={"normalized": normalized})
        return replace(modules, vectors=vectors)

    def _limits(self, trial: Trial, trained_length: int | None) -> Limits:
        wanted, inputs, output = self._options.max_length, self._wiring.inputs, self._wiring.output
        fixed_length = trial.fixed("sequence", output)
        saved, config = trained_length or self._text.max_length, self._config
        positions = config.max_position_embeddings or self._text.max_length or _USUAL_LENGTH
        if not config.position_biased_input:
            positions = saved or positions
        stated = min(saved or positions, positions, LONGEST_BY_DEFAULT)
        longest = fixed_length or trial.longest(wanted or stated, output)
        check_max_length(wanted, longest)
        if longest < SHORTEST_LIMIT:
            raise BerthError(
                f"the graph reads only {longest} tokens. Export it with a longer sequence length."
            )
        # With no mask, only token types can reveal whether padding affects the output.
        segments = "token_type_ids" in inputs and self._text.marks_token_types(pairs=True)
        if fixed_length and not (segments or {"attention_mask", "valid_length"} & inputs.keys()):
            raise BerthError(
                "the graph has a fixed length and no mask, so nothing shows that it ignores "
                "padding. Export it with an attention mask, or with a dynamic length."
            )
        return Limits(
            max_length=wanted or min(longest, trained_length or longest),
            fixed_length=fixed_length,
            fixed_batch=trial.fixed("batch", output),
            fixed_masks=trial.fixed("masks", output) if "mask_positions" in inputs else None,
        )


def _read_config(folder: Path) -> _Config:
    return read_json(_Config, folder / CONFIG, absent="{}")


def _logits_of_sigmoids(graph: ir.Graph) -> dict[str, str]:
    """For each output that a sigmoid makes, the name of what goes into that sigmoid."""
    pairs = ((value, before_sigmoid(value)) for value in graph.outputs)
    return {str(value.name): str(logits.name) for value, logits in pairs if logits is not None}


def _with_sigmoid_settled(
    output: Output, task: type[AnyTask], logits: dict[str, str], given: list[str]
) -> Output:
    """Decides whether to serve the value before the graph's final sigmoid.

    The server applies its own sigmoid or softmax. `given` are the names in --outputs.
    """
    if task.head is heads.POOLING or not logits.keys() & set(output.names):
        return output
    wanted = [logits.get(name, name) for name in output.names]
    if given == wanted or (task.has_labels and output.per == "batch"):
        return replace(output, before_sigmoid=True)
    option = f"--outputs {shlex.quote(','.join(wanted))}"
    if not task.has_one_output:
        raise BerthError(
            f"the graph ends in a sigmoid, and {task.name} would apply a softmax to that. "
            f"To serve the logits, give {option}."
        )
    if not given:
        raise BerthError(
            f"the graph ends in a sigmoid, and rerank would apply another. For a reranker, give "
            f"{option}, which is the score before the sigmoid. For a regression that keeps its "
            f"sigmoid, give --outputs {shlex.quote(output.names[0])}."
        )
    return output
