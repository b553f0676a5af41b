"""`config.pbtxt`, written and read through Triton's own protobuf."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from berth.decoding import read_text
from berth.errors import BerthError, first_line
from berth.repository.manifest import Manifest, TensorSpec

GPU_BATCH_TOKENS = 8192
"""The default token budget of a batch on a GPU, here or behind Triton."""
GPU_BATCH_ROWS = 256
"""The default limit on that batch's rows, so that texts of 32 tokens fill the budget."""

_MAX_BATCH_SIZES = {"onnx": GPU_BATCH_ROWS, "tensorrt": 64}
# TensorRT reserves memory for the largest batch at the greatest length, which no batch reaches.
_BUDGETS_IN_A_PROFILE = 4
# Unless told so, ONNX Runtime multiplies fp32 in TF32, and may sum its fused norm in fp16.
CUDA_OPTIONS = {"use_tf32": "0", "enable_skip_layer_norm_strict_mode": "1"}

_PLATFORMS = {"onnx": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
_DATA_TYPES = {"int64": triton.TYPE_INT64, "float32": triton.TYPE_FP32}


def profile_rows(manifest: Manifest, max_rows: int, max_tokens: int) -> int:
    """The most rows that a TensorRT engine takes."""
    return max(1, min(max_rows, _BUDGETS_IN_A_PROFILE * max_tokens // manifest.limits.max_length))


def max_batch_size(manifest: Manifest) -> int:
    most = _MAX_BATCH_SIZES[manifest.target]
    return profile_rows(manifest, most, GPU_BATCH_TOKENS) if manifest.target == "tensorrt" else most


def render_config(name: str, manifest: Manifest) -> str:
    return text_format.MessageToString(_build(name, manifest), use_short_repeated_primitives=True)


def check_outputs_fit(name: str, earlier: Manifest, manifest: Manifest) -> None:
    """Refuse a version whose outputs differ from an earlier one's, except in the label count."""

    def described(of: Manifest) -> str:
        config = _build(name, of)
        if of.labels:
            config.output[0].dims[-1] = -1
        return _listed(config.output)

    if (theirs := described(earlier)) != (ours := described(manifest)):
        raise _other_tensors(name, theirs, ours)


def config_with(path: Path, manifest: Manifest) -> str | None:
    """The new text of a model's shared config, or None if `manifest` needs no change to it.

    Triton holds each version to the config's outputs exactly, and takes no -1 for a graph's fixed
    size. But where the config names no outputs, it reads them from each version's own graph.
    """
    text, name = read_text(path), path.parent.name
    try:
        existing = _parse(text)
    except text_format.ParseError as error:
        raise BerthError(f"{path} cannot be parsed: {first_line(error)}") from error
    needed = _build(name, manifest)
    theirs, ours = _signature(existing), _signature(needed)
    is_same = _listed(existing.output) in ("", _listed(needed.output))
    if manifest.labels and existing.output and existing.output[0].dims:
        needed.output[0].dims[-1] = existing.output[0].dims[-1]
    elif not existing.output:
        del needed.output[:]
    if _signature(existing) != _signature(needed):
        raise _other_tensors(name, theirs, ours)
    if manifest.target == "tensorrt" and existing.max_batch_size > (
        most := max_batch_size(manifest)
    ):
        raise BerthError(
            f"{path} allows {existing.max_batch_size} rows, and this plan only {most}. "
            "Lower its max_batch_size, or choose another name with --name."
        )
    if is_same:
        return None
    if existing.output == needed.output and (changed := _without_outputs(text)):
        return changed
    raise BerthError(
        f"this export has another number of labels than {path} allows. "
        "Delete that file's output, which has been edited, or choose another name with --name."
    )


def _without_outputs(text: str) -> str | None:
    """Remove `output` by editing the text, which keeps comments and unknown fields."""
    wanted = _parse(text)
    del wanted.output[:]
    for start in re.finditer(r"\boutput\b", text):
        for end in re.compile(r"[]}>][,;]?\n?").finditer(text, start.end()):
            with suppress(text_format.ParseError):
                if _parse(cut := text[: start.start()] + text[end.end() :]) == wanted:
                    return cut
    return None


def _parse(text: str) -> Any:
    return text_format.Parse(text, triton.ModelConfig(), allow_unknown_field=True)


def _other_tensors(name: str, theirs: str, ours: str) -> BerthError:
    return BerthError(
        f"the earlier versions of {name} are {theirs}, but this export is {ours}. "
        "Choose another name with --name."
    )


def check_served_config(served: Any, manifest: Manifest) -> None:
    """Refuse Triton's model if its tensors differ, as when it serves another repository."""
    theirs, ours = _tensors(served), _tensors(_build(served.name, manifest))
    if theirs != ours:
        raise BerthError(f"Triton's model is {theirs}, but the manifest says {ours}.")


def is_served_on_gpu(served: Any) -> bool:
    return any(group.kind == triton.ModelInstanceGroup.KIND_GPU for group in served.instance_group)


def _build(name: str, manifest: Manifest) -> Any:
    fixed_batch = manifest.limits.fixed_batch

    def describe(spec: TensorSpec) -> dict[str, object]:
        # Triton adds the batch axis itself, unless batching is off.
        axes = spec.shape if fixed_batch else spec.shape[1:]
        dims = [axis if isinstance(axis, int) else -1 for axis in axes]
        return {"name": spec.name, "data_type": _DATA_TYPES[spec.dtype], "dims": dims}

    # Triton merges requests up to its largest preferred size, and runs a larger one alone.
    merged = max(1, min(max_batch_size(manifest), GPU_BATCH_TOKENS // manifest.limits.max_length))
    cuda = {"gpu_execution_accelerator": [{"name": "cuda", "parameters": CUDA_OPTIONS}]}
    return triton.ModelConfig(
        name=name,
        platform=_PLATFORMS[manifest.target],
        version_policy={"all": {}},
        max_batch_size=0 if fixed_batch else max_batch_size(manifest),
        input=[describe(spec) for spec in manifest.inputs],
        output=[describe(spec) for spec in manifest.outputs],
        dynamic_batching=None if fixed_batch else {"preferred_batch_size": [merged]},
        optimization={"execution_accelerators": cuda} if manifest.target == "onnx" else None,
    )


def _signature(config: Any) -> str:
    return f"{config.platform} {_tensors(config)}"


def _tensors(config: Any) -> str:
    return f"({_listed(config.input)}) -> {_listed(config.output)}"


def _listed(tensors: Any) -> str:
    return ", ".join(sorted(f"{tensor.name}{list(tensor.dims)}" for tensor in tensors))
