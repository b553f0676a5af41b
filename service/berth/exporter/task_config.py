"""What a checkpoint is for: its task, labels and length, from its config and the user's options."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from berth.errors import BerthError
from berth.exporter.options import SHORTEST_LIMIT
from berth.exporter.sources.chat import Chat
from berth.exporter.sources.checkpoint import LABELS_ARE_LOST, Checkpoint
from berth.exporter.sources.colbert import with_late_interaction
from berth.exporter.sources.colbert_config import is_colbert
from berth.exporter.sources.cross_encoder import CrossEncoder
from berth.exporter.sources.layout import adapters_below
from berth.exporter.sources.sentence_config import has_logit_score, has_pooling, is_splade
from berth.exporter.sources.sentence_modules import SentenceModules
from berth.exporter.sources.splade import splade_settings
from berth.exporter.sources.weights import missing_head, saved_class
from berth.model.families.base import Family
from berth.repository.manifest import Vectors
from berth.tasks import TASKS, AnyTask, heads

logger = logging.getLogger(__name__)

MULTI_LABEL = "multi_label_classification"
TRAINED_LENGTH = "berth_max_length"
"""The key of config.json in which `berth train` records the maximum length that it trained on."""


@dataclass(frozen=True)
class TaskOptions:
    """The user's options that override what the checkpoint says."""

    task: str | None = None
    labels: list[str] | None = None
    multi_label: bool = False
    max_length: int | None = None


@dataclass(frozen=True)
class TaskConfig:
    task: type[AnyTask]
    labels: list[str]
    multi_label: bool
    max_length: int
    width: int
    """The size of the output's last axis."""
    sentence_modules: SentenceModules | None = None
    cross_encoder: CrossEncoder = field(default_factory=CrossEncoder)

    @property
    def lowercase(self) -> bool:
        return (self.sentence_modules or self.cross_encoder).lowercase

    @property
    def vectors(self) -> Vectors | None:
        return self.sentence_modules.vectors if self.sentence_modules else None

    @property
    def chat(self) -> Chat | None:
        return (self.sentence_modules or self.cross_encoder).chat


def read_task_config(
    checkpoint: Checkpoint, options: TaskOptions, longest_by_default: int | None = None
) -> TaskConfig:
    config = checkpoint.config
    task = TASKS[options.task] if options.task else _read_task(checkpoint)
    _check_no_adapter_is_lost(checkpoint, task, options)
    check_max_length(options.max_length, checkpoint.max_length)
    _check_splade(checkpoint, task)
    _check_colbert(checkpoint, task)
    modules, cross = None, CrossEncoder()
    width = {heads.ANSWER: 2, heads.MASK: config.vocab_size}.get(task.head, config.num_labels)
    if task.head in (heads.POOLING, heads.MULTI_VECTOR):
        modules = checkpoint.sentence_modules if task.head is heads.POOLING else checkpoint.colbert
        width = modules.width(config.hidden_size)
    else:
        _check_head(checkpoint, task)
    if task.head is heads.SPLADE:
        modules, width = splade_settings(checkpoint.folder), config.vocab_size
    if task.head is heads.SEQUENCE:
        cross = checkpoint.cross_encoder
    named = config.id2label
    if modules and modules.vectors.skips_prompt:
        _require_own_graph(checkpoint, "include_prompt: false")
    if task.head is heads.SEQUENCE and (scoring := checkpoint.scoring_modules):
        _require_own_graph(checkpoint, "a cross-encoder that is saved as modules")
        width = scoring.width(config.hidden_size)
        named = named if len(named) == width else {i: f"LABEL_{i}" for i in range(width)}
    if cross.logit_score:
        _check_logit_score(checkpoint, task)
        width, named = 1, {0: "score"}
    each_alone = config.problem_type == MULTI_LABEL or (cross.sigmoid and width > 1)
    labels, multi_label = name_outputs(task, options, named, multi_label=each_alone)
    if labels and not options.labels:
        check_label_tables(config.id2label, config.label2id)
        if len(labels) > 1 and not multi_label and getattr(config, LABELS_ARE_LOST, False):
            raise BerthError(
                f"peft saved neither the adapter's {len(labels)} labels, nor whether several can "
                "apply at once. Give --labels, with --multi-label if they can. Or save them "
                "beside the adapter: model.config.save_pretrained(FOLDER)."
            )
    length = options.max_length or _default_length(
        checkpoint, (modules or cross).max_length, longest_by_default
    )
    if modules and task.head is heads.MULTI_VECTOR:
        tokenizer, limit = checkpoint.tokenizer, options.max_length or checkpoint.max_length
        usual = tokenizer.max_length or checkpoint.positions
        modules, length = with_late_interaction(
            modules, checkpoint.folder, tokenizer.reference, length, usual, limit
        )
    return TaskConfig(task, labels, multi_label, length, width, modules, cross)


def check_max_length(wanted: int | None, limit: int) -> None:
    if (wanted or 0) > limit:
        raise BerthError(f"--max-length is over the model's limit of {limit} tokens.")


def name_outputs(
    task: type[AnyTask], options: TaskOptions, named: Mapping[int, object], *, multi_label: bool
) -> tuple[list[str], bool]:
    """Returns the labels, and whether the model is multi-label. `named` is like id2label."""
    if task.has_one_output and len(named) != 1:
        raise BerthError(f"{task.name} serves one score; this model has {len(named)} outputs.")
    may_score_alone = task.has_labels and task.head.per == "batch"
    if (options.multi_label and not may_score_alone) or (options.labels and not task.has_labels):
        flag = "--multi-label" if options.multi_label else "--labels"
        raise BerthError(f"{flag} is for classification, and this is {task.name}.")
    labels = _labels(named, options.labels) if task.has_labels else []
    return labels, may_score_alone and (options.multi_label or multi_label)


def _read_task(checkpoint: Checkpoint) -> type[AnyTask]:
    config, saved_as = checkpoint.config, saved_class(checkpoint.config)
    fitting = [task for task in TASKS.values() if saved_as.endswith(task.head.saved_as)]
    if is_splade(checkpoint.folder):
        return _task_of(heads.SPLADE)
    if is_colbert(checkpoint.folder):
        return _task_of(heads.MULTI_VECTOR)
    if has_logit_score(checkpoint.folder):
        return TASKS["regression"]
    if scoring := checkpoint.scoring_modules:
        return TASKS["regression" if scoring.width(config.hidden_size) == 1 else "classification"]
    if checkpoint.stack or has_pooling(checkpoint.folder):
        # Many such folders name a class whose head they lack, or keep the head of pretraining.
        if fitting and fitting[0].head is not heads.MASK and checkpoint.has(fitting[0].head):
            raise BerthError(
                f"the folder holds a trained head ({saved_as}), and sentence-transformers' pooling "
                f"too. Give --task {_task_with_head(config, fitting).name} or --task embedding. "
                "Without modules.json, the folder is served with its head."
            )
        return _task_of(heads.POOLING)
    return _task_with_head(config, fitting)


def _task_with_head(config: Any, fitting: list[type[AnyTask]]) -> type[AnyTask]:
    one_score = config.num_labels == 1 and config.problem_type != MULTI_LABEL
    is_score = one_score or config.problem_type == "regression"
    return next((task for task in fitting if task.has_one_output == is_score), fitting[0])


def _task_of(head: heads.HeadKind) -> type[AnyTask]:
    return next(task for task in TASKS.values() if task.head is head)


def _check_no_adapter_is_lost(
    checkpoint: Checkpoint, task: type[AnyTask], options: TaskOptions
) -> None:
    """Refuses a base model that has an adapter in a subfolder, which the user may have meant.

    With --task, this only warns.
    """
    for adapter in adapters_below(checkpoint.folder):
        if not options.task:
            raise BerthError(
                f"the folder holds a base model, and an adapter in {adapter}. To apply the "
                f"adapter, export that folder. To serve the base alone, give --task {task.name}."
            )
        logger.warning("The adapter in %s is left out. To apply it, export that folder.", adapter)


def _check_splade(checkpoint: Checkpoint, task: type[AnyTask]) -> None:
    if task.head is not heads.SPLADE and is_splade(checkpoint.folder):
        raise BerthError(f"this is a SPLADE model, which cannot do {task.name}. Leave out --task.")
    if task.head is heads.SPLADE:  # A traced graph would hold every token's logits.
        _require_own_graph(checkpoint, task.name)


def _check_colbert(checkpoint: Checkpoint, task: type[AnyTask]) -> None:
    if task.head is heads.MULTI_VECTOR:
        _require_own_graph(checkpoint, task.name)
    elif is_colbert(checkpoint.folder):
        raise BerthError(
            f"this is a ColBERT model, which cannot do {task.name}. Leave out --task: "
            "the exported model can also rerank."
        )


def _require_own_graph(checkpoint: Checkpoint, what: str) -> None:
    if not checkpoint.family:
        raise BerthError(
            f"{what} needs Berth's own graph, and this model can only be traced, "
            f"since {checkpoint.why_traced}."
        )


def _check_logit_score(checkpoint: Checkpoint, task: type[AnyTask]) -> None:
    if not task.has_one_output:
        raise BerthError(f"a yes/no reranker is served by --task regression, not {task.name}.")
    _require_own_graph(checkpoint, "a yes/no reranker")


def _check_head(checkpoint: Checkpoint, task: type[AnyTask]) -> None:
    head, family = task.head, checkpoint.family
    alike = (family or Family).lookalike_heads
    others = {other.head for other in TASKS.values() if other.head.name in alike} - {head}
    endings = ("ForMultipleChoice", *(end for other in others for end in other.saved_as))
    is_lookalike = head.name in alike and saved_class(checkpoint.config).endswith(endings)
    if is_lookalike:
        raise missing_head(checkpoint.config, task.name)
    # For a traced model, a missing head is detected later, when transformers loads it.
    if family and not checkpoint.has(head):
        raise missing_head(checkpoint.config, task.name, checkpoint.missing_weights(head))
    if head is heads.MASK:
        checkpoint.tokenizer.special_tokens.require_mask()


def _default_length(checkpoint: Checkpoint, stated: int | None, bound: int | None) -> int:
    """The length that the model was trained on, as far as its files say."""
    trained = getattr(checkpoint.config, TRAINED_LENGTH, None)
    if not (trained is None or (isinstance(trained, int) and trained >= SHORTEST_LIMIT)):
        raise BerthError(f"{TRAINED_LENGTH} in config.json is not a valid length. Remove it.")
    most = checkpoint.max_length
    saved = stated or trained or checkpoint.tokenizer.max_length
    wanted = saved if saved and saved <= most else checkpoint.positions
    if wanted < min(SHORTEST_LIMIT, most):
        key = "max_seq_length" if stated else "model_max_length"
        raise BerthError(f"the checkpoint's {key} is only {wanted} tokens. Give --max-length.")
    length = min(wanted, trained or bound or most, most)
    if length < max(wanted, checkpoint.positions):
        logger.info(
            "The model reads %d tokens at once. --max-length can raise that to %d.", length, most
        )
    return length


def check_label_tables(id2label: Mapping[int, object], label2id: Mapping[str, Any] | None) -> None:
    """Refuses an id2label and a label2id that disagree, since training may have used either.

    A name that only label2id has is left over from the base model, and is ignored.
    """
    for name, index in (label2id or {}).items():
        places = [str(n) for n, own in id2label.items() if str(own).lower() == str(name).lower()]
        if places and str(index) not in places:
            raise BerthError(
                f"in config.json, id2label makes {name!r} output {places[0]}, and label2id makes "
                f"it output {index}. Correct the wrong one, or give --labels in the order of the "
                "outputs."
            )


def _labels(named: Mapping[int, object], given: list[str] | None) -> list[str]:
    count = len(named)
    if given is None and set(named) != set(range(count)):
        raise BerthError(
            f"id2label in config.json does not count from 0 to {count - 1}. Give --labels."
        )
    labels = [str(named[index]) for index in range(count)] if given is None else given
    if len(labels) != count:
        raise BerthError(f"--labels has {len(labels)} names, but the model has {count} outputs.")
    if "" in labels or len(set(labels)) != count:
        raise BerthError("each output needs a name of its own. Give them with --labels.")
    return labels
