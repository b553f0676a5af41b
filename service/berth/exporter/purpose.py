"""What a checkpoint is for: its task, labels and length, from its config and the user's options."""

from dataclasses import dataclass

from berth.errors import BerthError
from berth.exporter.checkpoint import Checkpoint
from berth.exporter.families import ANSWER_HEAD, TOKEN_HEAD
from berth.exporter.options import ExportOptions
from berth.exporter.sentence_modules import has_pooling
from berth.repository.manifest import Vectors
from berth.tasks import TASKS

_MULTI_LABEL = "multi_label_classification"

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
    vectors: Vectors | None = None


def decide_purpose(checkpoint: Checkpoint, options: ExportOptions) -> Purpose:
    config = checkpoint.config
    saved_as = (config.architectures or ["unnamed class"])[0]
    task = options.task or _read_task(checkpoint, saved_as)
    _check_head(checkpoint, task, saved_as)

    if (options.max_length or 0) > checkpoint.max_length:
        raise BerthError(
            f"--max-length is over the model's limit of {checkpoint.max_length} tokens."
        )
    max_length = options.max_length or checkpoint.max_length
    if task == "classification":
        multi_label = options.multi_label or config.problem_type == _MULTI_LABEL
        return Purpose(task, _labels(checkpoint, options.labels), multi_label, max_length)
    if task == "token_classification" and not options.multi_label:
        return Purpose(task, _labels(checkpoint, options.labels), False, max_length)
    if options.labels or options.multi_label:
        flag = "--multi-label" if options.multi_label else "--labels"
        raise BerthError(f"{flag} is for classification, and this is {task}.")
    if task == "embedding":
        modules = checkpoint.sentence_modules
        own_length = min(modules.max_length or checkpoint.tokenizer_length, max_length)
        return Purpose(task, [], False, options.max_length or own_length, modules.vectors)
    return Purpose(task, [], False, max_length)


def _read_task(checkpoint: Checkpoint, saved_as: str) -> str:
    config = checkpoint.config
    if has_pooling(checkpoint.folder):
        return "embedding"
    task = next((task for end, task in _TASK_OF_CLASS.items() if saved_as.endswith(end)), None)
    if task is None:
        raise BerthError(
            f"the checkpoint ({saved_as}) does not say what its task is. If it has a trained head, "
            f"give --task: {', '.join(TASKS)}."
        )
    one_score = config.num_labels == 1 and config.problem_type != _MULTI_LABEL
    if task == "classification" and (one_score or config.problem_type == "regression"):
        return "regression"
    return task


def _check_head(checkpoint: Checkpoint, task: str, saved_as: str) -> None:
    family = checkpoint.family
    if task == "embedding":
        return
    heads = {
        "question_answering": ANSWER_HEAD,
        "fill_mask": family.mask_head.dense,
        "token_classification": TOKEN_HEAD,
    }
    lookalike = any(saved_as.endswith(end) and task not in own for end, own in _LOOKALIKES.items())
    if (
        lookalike
        or f"{heads.get(task, family.sequence_head.output)}.weight" not in checkpoint.weights
    ):
        raise BerthError(
            f"the checkpoint ({saved_as}) has no trained {task} head. "
            "Fine-tune it first, or choose a checkpoint that was."
        )
    if task == "regression" and checkpoint.config.num_labels != 1:
        raise BerthError(
            f"regression serves one score; this model has {checkpoint.config.num_labels} outputs."
        )
    if task == "fill_mask":
        checkpoint.special_tokens.require_mask()


def _labels(checkpoint: Checkpoint, given: list[str] | None) -> list[str]:
    named = checkpoint.config.id2label
    count = checkpoint.config.num_labels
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
