"""A checkpoint's tensors, by their current names and in fp32."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy, and so safetensors, to read bf16.
import numpy as np
from safetensors import SafetensorError, safe_open

from berth.backends.base import Floats
from berth.errors import BerthError, first_line

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}
_OLD_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}


class Weights:
    """Remembers what was read, so that a weight that the graph would ignore can be refused."""

    def __init__(self, folder: Path, prefix: str) -> None:
        """Names are given without `prefix`, which only some checkpoints put before the encoder."""
        self._stored: dict[str, tuple[Any, str]] = {}
        self._read: set[str] = set()
        for path in _files(folder):
            try:
                file: Any = safe_open(path, "numpy")
            except (SafetensorError, OSError) as error:
                raise BerthError(
                    f"{path} cannot be read ({first_line(error)}). Download or save it again."
                ) from error
            for stored_name in file.keys():  # noqa: SIM118
                stem, dot, ending = stored_name.removeprefix(f"{prefix}.").rpartition(".")
                self._stored[stem + _OLD_ENDINGS.get(dot + ending, dot + ending)] = (
                    file,
                    stored_name,
                )

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *shape: int) -> Floats:
        if name not in self:
            raise BerthError(f"the checkpoint has no weight {name}, which its config calls for.")
        file, stored_name = self._stored[name]
        header = file.get_slice(stored_name)
        if header.get_dtype() not in _FLOAT_TYPES:
            raise BerthError(
                f"{name} is stored as {header.get_dtype()}. Export the unquantized checkpoint."
            )
        if tuple(header.get_shape()) != shape:
            raise BerthError(
                f"{name} has shape {header.get_shape()}, but the config calls for {list(shape)}."
            )
        self._read.add(name)
        return np.asarray(file.get_tensor(stored_name), np.float32)

    def refuse_unread(self, harmless: Iterable[str]) -> None:
        """`harmless` are the names of modules that take no part in this task's output."""
        allowed = re.compile(rf"({'|'.join(map(re.escape, harmless))})(\.|$)")
        unread = sorted(
            name for name in self._stored.keys() - self._read if not allowed.match(name)
        )
        if unread:
            more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
            raise BerthError(
                f"the checkpoint has weights that Berth's graph would ignore: "
                f"{', '.join(unread[:3])}{more}. Only the standard architectures can be exported."
            )


def _files(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if not (folder / _INDEX_FILE).exists():
        raise BerthError(
            f"the checkpoint has no {_SINGLE_FILE}. If its weights are in pytorch_model.bin, "
            "load it with transformers and call save_pretrained."
        )
    try:
        shards = json.loads((folder / _INDEX_FILE).read_bytes())["weight_map"].values()
    except (ValueError, KeyError) as error:
        raise BerthError(f"{folder / _INDEX_FILE} is damaged: {first_line(error)}") from error
    return [folder / Path(name).name for name in sorted(set(shards))]
