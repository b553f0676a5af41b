"""What a checkpoint is for: its task, labels and length, from its config and the user's options."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from berth.errors import BerthError
from berth.exporter.families import ANSWER_HEAD, TOKEN_HEAD
from berth.exporter.options import SHORTEST_LIMIT, ExportOptions
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.cross_encoder import CrossEncoder, read_cross_encoder
from berth.exporter.sources.sentence_config import has_pooling
from berth.exporter.sources.sentence_modules import SentenceModules
from berth.exporter.sources.weights import missing_head, saved_class
from berth.tasks import TASKS

logger = logging.getLogger(__name__)

MULTI_LABEL = "multi_label_classification"
TRAINED_LENGTH = "berth_max_length"
"""The key of config.json in which `berth train` leaves the length of its rows."""

SCORING_TASKS = ("classification", "regression")

_TASK_OF_CLASS = {
    "ForSequenceClassification": "classification",
    "ForQuestionAnswering": "question_answering",
    "ForTokenClassification": "token_classification",
    "ForMaskedLM": "fill_mask",
    "ForPreTraining": "fill_mask",
}
# These classes' heads have the same weight names, but each means something else.
_LOOKALIKES = {
    "ForSequenceClassification": {"classification", "regression"},
    "ForTokenClassification": {"token_classification"},
    "ForMultipleChoice": set(),
}


@dataclass(frozen=True)
class Purpose:
    task: str
    labels: list[str]
    multi_label: bool
    max_length: int
    sentence_modules: SentenceModules | None = None
    cross_encoder: CrossEncoder = field(default_factory=CrossEncoder)

    @property
    def lowercase(self) -> bool:
        return (self.sentence_modules or self.cross_encoder).lowercase


def decide_purpose(
    checkpoint: Checkpoint, options: ExportOptions, longest_by_default: int | None = None
) -> Purpose:
    config = checkpoint.config
    task = options.task or _read_task(checkpoint)
    _check_head(checkpoint, task)
    check_max_length(options.max_length, checkpoint.max_length)
    modules, cross = None, CrossEncoder()
    if task == "embedding":
        modules = checkpoint.sentence_modules
    elif task in SCORING_TASKS:
        cross = read_cross_encoder(checkpoint.folder, config.to_dict())
    each_alone = config.problem_type == MULTI_LABEL or cross.sigmoid
    labels, multi_label = name_outputs(task, options, config.id2label, multi_label=each_alone)
    if labels and not options.labels:
        _compare_label_tables(config)
    length = options.max_length or _default_length(
        checkpoint, (modules or cross).max_length, longest_by_default
    )
    return Purpose(task, labels, multi_label, length, modules, cross)


def _default_length(checkpoint: Checkpoint, stated: int | None, bound: int | None) -> int:
    """The length that the model was trained on, as far as its files say."""
    trained = getattr(checkpoint.config, TRAINED_LENGTH, None)
    if not (trained is None or (isinstance(trained, int) and trained >= SHORTEST_LIMIT)):
        raise BerthError(f"{TRAINED_LENGTH} in config.json is not a length. Remove it.")
    most = checkpoint.max_length
    wanted = stated or trained or checkpoint.tokenizer.max_length or most
    if wanted < min(SHORTEST_LIMIT, most):
        key = "max_seq_length" if stated else "model_max_length"
        raise BerthError(f"the checkpoint's {key} is only {wanted} tokens. Give --max-length.")
    length = min(wanted, trained or bound or most, most)
    if length < most:
        logger.info("Rows hold %d tokens. --max-length allows %d.", length, most)
    return length


def _compare_label_tables(config: Any) -> None:
    indices = {str(name): index for index, name in config.id2label.items()}
    for name, index in (config.label2id or {}).items():
        if str(indices.get(name, index)) != str(index):
            logger.warning(
                "In config.json, id2label makes %r output %d, and label2id makes it %s. "
                "Berth took id2label. --labels names the outputs otherwise.",
                *(name, indices[name], index),
            )
            return


def check_max_length(wanted: int | None, limit: int) -> None:
    if (wanted or 0) > limit:
        raise BerthError(f"--max-length is over the model's limit of {limit} tokens.")


def name_outputs(
    task: str, options: ExportOptions, named: Mapping[int, object], *, multi_label: bool
) -> tuple[list[str], bool]:
    """The labels, and whether each is scored on its own. `named` has an entry for each output."""
    if task == "classification":
        return _labels(named, options.labels), options.multi_label or multi_label
    if task == "token_classification" and not options.multi_label:
        return _labels(named, options.labels), False
    if task == "regression" and len(named) != 1:
        raise BerthError(f"regression serves one score; this model has {len(named)} outputs.")
    if options.labels or options.multi_label:
        flag = "--multi-label" if options.multi_label else "--labels"
        raise BerthError(f"{flag} is for classification, and this is {task}.")
    return [], False


def output_width(checkpoint: Checkpoint, task: str) -> int:
    config = checkpoint.config
    if task == "embedding":
        return checkpoint.sentence_modules.width(config.hidden_size)
    return int(
        {"question_answering": 2, "fill_mask": config.vocab_size}.get(task, config.num_labels)
    )


def _read_task(checkpoint: Checkpoint) -> str:
    config, saved_as = checkpoint.config, saved_class(checkpoint.config)
    task = next((task for end, task in _TASK_OF_CLASS.items() if saved_as.endswith(end)), None)
    # Many sentence-transformers folders name a class whose head they do not have.
    has_own_head = task and not checkpoint.needs_torch and _has_head(checkpoint, task)
    if has_pooling(checkpoint.folder):
        if not has_own_head:
            return "embedding"
        logger.warning(
            "The folder holds a %s head, and sentence-transformers' pooling too. "
            "Berth took the head. --task embedding takes the pooling.",
            task,
        )
    if task is None:
        raise BerthError(
            f"the checkpoint ({saved_as}) does not say what its task is. If it has a trained head, "
            f"give --task: {', '.join(TASKS)}."
        )
    one_score = config.num_labels == 1 and config.problem_type != MULTI_LABEL
    if task == "classification" and (one_score or config.problem_type == "regression"):
        return "regression"
    return task


def _check_head(checkpoint: Checkpoint, task: str) -> None:
    if task == "embedding":
        return
    saved_as = saved_class(checkpoint.config)
    lookalike = any(task in own for own in _LOOKALIKES.values()) and any(
        saved_as.endswith(end) and task not in own for end, own in _LOOKALIKES.items()
    )
    # Other architectures' heads are found missing when transformers loads them.
    if lookalike or not (checkpoint.needs_torch or _has_head(checkpoint, task)):
        raise missing_head(checkpoint.config, task)
    if task == "fill_mask":
        checkpoint.tokenizer.special_tokens.require_mask()


def _has_head(checkpoint: Checkpoint, task: str) -> bool:
    heads = {
        "question_answering": ANSWER_HEAD,
        "fill_mask": checkpoint.family.mask_head.dense,
        "token_classification": TOKEN_HEAD,
    }
    return f"{heads.get(task, checkpoint.family.sequence_head.output)}.weight" in checkpoint.weights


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
