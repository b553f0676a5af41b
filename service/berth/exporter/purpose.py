"""What a checkpoint is for: its task, labels and length, from its config and the user's options."""

from dataclasses import dataclass

from berth.errors import BerthError
from berth.exporter.checkpoint import Checkpoint
from berth.exporter.families import ANSWER_HEAD
from berth.exporter.options import ExportOptions
from berth.tasks import TASKS

_MULTI_LABEL = "multi_label_classification"

_TASK_OF_CLASS = {
    "ForSequenceClassification": "classification",
    "ForQuestionAnswering": "question_answering",
    "ForMaskedLM": "fill_mask",
    "ForPreTraining": "fill_mask",
}
# Their weights have the same names as a served head's, but mean something else.
_LOOKALIKE_CLASSES = ("ForTokenClassification", "ForMultipleChoice")


@dataclass(frozen=True)
class Purpose:
    task: str
    labels: list[str]
    multi_label: bool
    max_length: int


def decide_purpose(checkpoint: Checkpoint, options: ExportOptions) -> Purpose:
    config = checkpoint.config
    saved_as = (config.architectures or ["unnamed class"])[0]
    if saved_as.endswith(_LOOKALIKE_CLASSES):
        raise BerthError(f"the checkpoint is a {saved_as}. Berth serves: {', '.join(TASKS)}.")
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
    if options.labels or options.multi_label:
        raise BerthError(f"--labels and --multi-label are for classification, and this is {task}.")
    return Purpose(task, [], False, max_length)


def _read_task(checkpoint: Checkpoint, saved_as: str) -> str:
    config = checkpoint.config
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
    heads = {"question_answering": ANSWER_HEAD, "fill_mask": family.mask_head.dense}
    if f"{heads.get(task, family.sequence_head.output)}.weight" not in checkpoint.weights:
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
