"""A checkpoint's tensors, by their current names and in fp32."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy, and so safetensors, to read bf16.
import numpy as np
from safetensors import SafetensorError, safe_open

from berth.backends.base import Floats
from berth.errors import BerthError, first_line
from berth.exporter.sources.layout import MERGE, PICKLE, SAFETENSORS
from berth.extras import require_torch

WRAPPERS = r"^module\.(?:_orig_mod\.)?|_orig_mod\."
"""What DataParallel and torch.compile add to the names of weights."""

LOSSES = ("loss_fct", "loss_fn", "criterion", "class_weights")
"""Training scripts leave these among a model's weights."""

FROM_ADAPTER = "berth_from_adapter"
"""The key of config.json that marks a checkpoint which export has merged from an adapter."""

_FLOAT_TYPES = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_OLD_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}


@dataclass(frozen=True)
class _Stored:
    dtype: str
    shape: Sequence[int]
    load: Callable[[], Any]


class Weights:
    """A checkpoint's weights. Records which were read, so that unread ones can be refused."""

    def __init__(
        self, folder: Path, prefix: str = "", files: tuple[str, str] = (SAFETENSORS, PICKLE)
    ) -> None:
        """Strips the pattern `prefix` from the weights' names. Only some checkpoints have it."""
        self._stored: dict[str, _Stored] = {}
        self._read: set[str] = set()
        for stored_name, tensor in _open(folder, *files).items():
            if "lora_" in stored_name and SAFETENSORS in files:
                raise BerthError(
                    f"the weights hold an unmerged LoRA adapter ({stored_name}). {MERGE}"
                )
            unwrapped = re.sub(WRAPPERS, "", stored_name)
            stem, dot, ending = re.sub(rf"^({prefix})\.", "", unwrapped).rpartition(".")
            name = stem + _OLD_ENDINGS.get(dot + ending, dot + ending)
            if name.endswith(("weight", "bias")) and tensor.dtype not in _FLOAT_TYPES:
                raise BerthError(
                    f"{name} is stored as {tensor.dtype}. Export the unquantized checkpoint."
                )
            self._stored[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def check_not_nested(self, name: str) -> None:
        """Raise if `name`, which every such model has, is there only inside another module."""
        nested = (other for other in self._stored if other.endswith(f".{name}"))
        if name not in self and (found := next(nested, None)):
            raise BerthError(
                f"the weights are named as parts of a larger module, such as {found}. "
                "Call save_pretrained on the transformers model inside it."
            )

    def read(self, name: str, *shape: int) -> Floats:
        if name not in self:
            raise MissingWeightError(name)
        tensor = self._stored[name]
        if tuple(tensor.shape) != shape:
            raise wrong_shape(name, tensor.shape, shape)
        self._read.add(name)
        # A pickle keeps torch's strides, which writers of raw bytes would ignore.
        return np.asarray(tensor.load(), np.float32, order="C")

    def shape_of(self, name: str) -> Sequence[int]:
        """Returns the stored shape, for a weight whose size no config states."""
        if name not in self:
            raise MissingWeightError(name)
        return self._stored[name].shape

    def read_all(self) -> dict[str, Floats]:
        return {
            name: self.read(name, *tensor.shape)
            for name, tensor in self._stored.items()
            if tensor.dtype in _FLOAT_TYPES
        }

    def refuse_unread(self, harmless: Iterable[str]) -> None:
        """Raises if any weight was not read, except in the modules that `harmless` names."""
        allowed = re.compile(rf"({'|'.join(map(re.escape, harmless))})(\.|$)")
        unread = sorted(
            name for name in self._stored.keys() - self._read if not allowed.match(name)
        )
        if unread:
            raise ignored_weights(unread)


class Placeholders:
    """Gives zeros for the weights that a checkpoint lacks, so as to list them all."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.missing: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def read(self, name: str, *shape: int) -> Floats:
        if name in self:
            return self._weights.read(name, *shape)
        self.missing.append(name)
        return np.zeros(shape, np.float32)


class MissingWeightError(BerthError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the checkpoint has no weight {name}, which its config calls for.")


def missing_head(config: Any, task: str, weights: Iterable[str] = ()) -> BerthError:
    """The error for a missing head. `weights` are the missing names, without the model's prefix."""
    modules = sorted({name.partition(".")[0] for name in weights})
    if modules and getattr(config, FROM_ADAPTER, False):
        return BerthError(
            f"the adapter has no trained {task} head, or only part of one. peft saves a layer "
            "that the base lacks only if it is told to: train again with "
            f"modules_to_save={json.dumps(modules)}."
        )
    return BerthError(
        f"the checkpoint ({saved_class(config)}) has no trained {task} head. "
        "Fine-tune it first, or choose a fine-tuned checkpoint."
    )


def wrong_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> BerthError:
    return BerthError(f"{name} has shape {list(stored)}, but the config calls for {list(wanted)}.")


def ignored_weights(names: Sequence[str]) -> BerthError:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return BerthError(
        f"the checkpoint has weights that Berth's graph would ignore: "
        f"{', '.join(names[:3])}{more}. Only transformers' own architectures can be exported."
    )


def saved_class(config: Any) -> str:
    return str((config.architectures or ["unnamed class"])[0])


def _open(folder: Path, safetensors: str, pickle: str) -> dict[str, _Stored]:
    for file_name, read in ((safetensors, _read_safetensors), (pickle, _read_pickle)):
        if paths := stored_in(folder / file_name):
            return {name: tensor for path in paths for name, tensor in read(path).items()}
    raise BerthError(f"{folder} has no {safetensors} or {pickle}.")


def stored_in(whole: Path) -> list[Path]:
    """The file `whole`, or else the shards that its index names."""
    index = whole.with_name(f"{whole.name}.index.json")
    if whole.exists() or not index.exists():
        return [whole] if whole.exists() else []
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise BerthError(f"{index} is damaged: {first_line(error)}") from error
    if any(Path(shard).name != shard for shard in shards):
        raise BerthError(f"{index} names a shard in another folder. Save the model again.")
    return [whole.with_name(shard) for shard in shards]


def _read_safetensors(path: Path) -> dict[str, _Stored]:
    try:
        file: Any = safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        raise BerthError(
            f"{path} cannot be read ({first_line(error)}). Download or save it again."
        ) from error
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: _Stored(header.get_dtype(), header.get_shape(), partial(file.get_tensor, name))
        for name, header in headers.items()
    }


def _read_pickle(path: Path) -> dict[str, _Stored]:
    require_torch(f"the weights are in {path.name}")
    from berth.exporter.sources.pickles import read_pickle

    return {
        name: _Stored(str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.detach().float)
        for name, tensor in read_pickle(path).items()
    }
