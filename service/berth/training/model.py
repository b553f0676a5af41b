"""The source's encoder under the task's head, as transformers builds it."""

import copy
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from berth.exporter.converters.base import ModelInfo
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.torch_models import load_for_training
from berth.exporter.sources.weights import saved_class
from berth.exporter.task_config import MULTI_LABEL, TRAINED_LENGTH, TaskConfig
from berth.repository.manifest import Limits
from berth.tasks import heads
from berth.training import pooling, tag_set
from berth.training.corpus import result_labels
from berth.training.new_head import new_output_layer
from berth.training.options import TrainOptions
from berth.training.training_set import TrainingSet

logger = logging.getLogger(__name__)


def choose_labels(checkpoint: Checkpoint, options: TrainOptions, found: list[str]) -> list[str]:
    """Chooses the new model's labels.

    If the source already has the data's labels, its order and spelling are kept, and so is its
    head. A tagger needs only the data's entity types, and keeps its own tagging scheme.
    """
    own = _own_labels(checkpoint.config, options)
    is_ordered = options.labels and (not options.is_tagger or tag_set.are_tags(options.labels))
    if is_ordered or (options.is_tagger and tag_set.completed(own) != own):
        return found
    ours, theirs = (sorted(map(str.casefold, result_labels(x, options))) for x in (found, own))
    return own if ours == theirs else found


@contextmanager
def trainable_model(
    checkpoint: Checkpoint, options: TrainOptions, dataset: TrainingSet
) -> Iterator[tuple[Any, bool]]:
    """The model to train, and whether its head is to be fitted first.

    Save it only after the block, which rescales a new head.
    """
    transformers.set_seed(options.seed)
    config = _config(checkpoint, options, dataset)
    model, is_new = load_for_training(checkpoint.folder, config, options.task)
    is_sequence_task = options.kind.head is heads.SEQUENCE
    has_own_outputs = is_sequence_task or options.is_tagger
    is_new |= has_own_outputs and not _head_fits(checkpoint.config, options, dataset.labels)
    if is_new:
        logger.info("The head is new, so its scores before training are no better than chance.")
    can_be_fitted = is_sequence_task and bool(dataset.labels and dataset.items)
    is_fitted = is_new and can_be_fitted and not options.random_head
    if pooling.has_pooling_layer(model) and (is_new or not is_sequence_task):
        pooling.remove_pooling_layer(model)
    if is_fitted and checkpoint.family:
        pooling.pool_by_mean(model)
    if pooling.has_pooling_layer(model):
        pooling.hold_pooling_layer(model)
    if is_fitted or pooling.has_pooling_layer(model):
        _turn_off_head_dropout(model)
    with new_output_layer(model, dataset) if is_new and has_own_outputs else nullcontext():
        yield model, is_fitted


def save(model: Any, checkpoint: Checkpoint, dataset: TrainingSet, folder: Path) -> None:
    model.save_pretrained(folder)
    checkpoint.tokenizer.save(folder, segments=dataset.takes_token_types)
    for path in folder.glob("*.safetensors"):  # safetensors writes them with mode 600.
        shutil.copymode(folder / "config.json", path)


def describe(checkpoint: Checkpoint, options: TrainOptions, dataset: TrainingSet) -> ModelInfo:
    """The trained model, as export will find it."""
    config, length = _config(checkpoint, options, dataset), dataset.max_length
    width = config.vocab_size if options.kind.head is heads.MASK else config.num_labels
    return ModelInfo(
        config.model_type,
        TaskConfig(options.kind, dataset.labels, options.multi_label, length, width),
        Limits(max_length=length),
        checkpoint.tokenizer,
        dataset.takes_token_types,
    )


def _config(checkpoint: Checkpoint, options: TrainOptions, dataset: TrainingSet) -> Any:
    config = copy.deepcopy(checkpoint.config)
    names = dataset.labels or ["LABEL_0", "LABEL_1"][: 1 if options.kind.has_one_output else 2]
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = "regression" if options.kind.has_one_output else None
    if options.kind.has_labels and not options.is_tagger:
        config.problem_type = MULTI_LABEL if options.multi_label else "single_label_classification"
    setattr(config, TRAINED_LENGTH, dataset.max_length)
    return config


def _turn_off_head_dropout(model: Any) -> None:
    """Disables the head's dropout, whose noise would drown the differences between rows."""
    for module in set(model.modules()) - set(model.base_model.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0


def _own_labels(config: Any, options: TrainOptions) -> list[str]:
    if not (options.kind.has_labels or options.kind.has_one_output):
        return []
    if not saved_class(config).endswith(options.kind.head.saved_as):
        return []
    return [str(name) for _, name in sorted(config.id2label.items())]


def _head_fits(config: Any, options: TrainOptions, labels: list[str]) -> bool:
    """Whether the source's head can be reused.

    Another task's head, or one for other labels, may have the same name and shape.
    """
    own = _own_labels(config, options)
    if (config.problem_type == MULTI_LABEL) != options.multi_label:
        return False
    if options.kind.has_one_output:
        return len(own) == 1
    return list(map(str.casefold, own)) == list(map(str.casefold, labels))
