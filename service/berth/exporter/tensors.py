"""The tensors that every published graph takes and gives."""

from berth.repository.manifest import Limits, TensorSpec

OUTPUT_AXES = {
    "classification": ["batch"],
    "regression": ["batch"],
    "question_answering": ["batch", "sequence"],
    "fill_mask": ["batch", "masks"],
    "token_classification": ["batch", "sequence"],
    "embedding": ["batch"],
}


def input_specs(task: str, limits: Limits, *, segments: bool) -> list[TensorSpec]:
    axes = {"input_ids": "sequence", "attention_mask": "sequence"}
    if segments:
        axes["token_type_ids"] = "sequence"
    if "masks" in OUTPUT_AXES[task]:
        axes["mask_positions"] = "masks"
    return [
        TensorSpec(name=name, dtype="int64", shape=_shape(["batch", axis], limits))
        for name, axis in axes.items()
    ]


def output_spec(task: str, limits: Limits, width: int) -> TensorSpec:
    name = "embedding" if task == "embedding" else "logits"
    return TensorSpec(name=name, dtype="float32", shape=[*_shape(OUTPUT_AXES[task], limits), width])


def _shape(axes: list[str], limits: Limits) -> list[int | str]:
    fixed = {
        "batch": limits.fixed_batch,
        "sequence": limits.fixed_length,
        "masks": limits.fixed_masks,
    }
    return [fixed[axis] or axis for axis in axes]
