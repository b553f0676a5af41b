"""`encoder.json`: a version's `Encoder`, for runtimes that do not run the ONNX graph.

Its arrays point into the graph's file of weights. One that is not there is written out.
"""

import json
import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from berth.errors import BerthError, first_line
from berth.model import spec
from berth.repository.contents import Contents
from berth.repository.layout import DESCRIPTION_FILE, WEIGHTS_FILE

_KINDS: dict[str, Any] = {name: kind for name, kind in vars(spec).items() if is_dataclass(kind)}


class LaterDescriptionError(BerthError):
    """`encoder.json` names a kind of part, or a field, that this release of Berth lacks."""


def write_description(
    folder: Path, encoder: spec.Encoder, offset_of: Callable[[spec.Array], int | None]
) -> None:
    seen: dict[int, int] = {}

    def plain(part: Any) -> Any:
        if isinstance(part, tuple):
            return list(map(plain, part))
        if not (isinstance(part, np.ndarray) or is_dataclass(part)):
            return part
        if id(part) in seen:  # Such as the positions that all layers share.
            return {"same_as": seen[id(part)]}
        if isinstance(part, np.ndarray):
            order = "F" if np.isfortran(part) else "C"
            entry = {"dtype": part.dtype.name, "shape": part.shape, "order": order}
            offset = offset_of(part)
            entry |= {"values": part.tolist()} if offset is None else {"offset": offset}
        else:
            entry = {"kind": type(part).__name__}
            # Defaults are left out, so that an earlier release can run what needs no new field.
            own = ((field, getattr(part, field.name)) for field in fields(part))
            entry |= {
                field.name: plain(value) for field, value in own if value is not field.default
            }
        seen[id(part)] = len(seen)
        return entry

    content = json.dumps(plain(encoder), separators=(",", ":"))
    (folder / DESCRIPTION_FILE).write_text(content + "\n", encoding="utf-8")


def read_description(contents: Contents) -> spec.Encoder | None:
    """Parse `encoder.json`, or return None if there is none. Arrays are views of `contents`."""
    if DESCRIPTION_FILE not in contents:
        return None
    made: list[Any] = []

    def make(entry: dict[str, Any]) -> Any:
        if "same_as" in entry:
            return made[entry["same_as"]]
        if "kind" in entry:
            kind = _KINDS.get(name := entry.pop("kind"))
            if not kind or entry.keys() - {field.name for field in fields(kind)}:
                raise LaterDescriptionError(
                    f"{DESCRIPTION_FILE} is from a later Berth: this one cannot run its {name!r}."
                )
            made.append(kind(**{k: tuple(v) if type(v) is list else v for k, v in entry.items()}))
        elif "values" in entry:
            made.append(np.array(entry["values"], entry["dtype"], order=entry["order"]))
        else:
            made.append(_view(contents[WEIGHTS_FILE], **entry))
        return made[-1]

    try:
        encoder: spec.Encoder = json.loads(contents[DESCRIPTION_FILE].tobytes(), object_hook=make)
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise BerthError(f"{DESCRIPTION_FILE} is damaged: {first_line(error)}") from error
    return encoder


def _view(
    weights: NDArray[np.uint8], dtype: str, shape: list[int], order: Literal["C", "F"], offset: int
) -> spec.Array:
    # Unlike `ndarray`, `frombuffer` refuses objects, and any offset outside the buffer.
    flat = np.frombuffer(weights, dtype, math.prod(shape), offset)
    # A small array may follow an odd number of int8 weights.
    return np.require(flat, requirements=["ALIGNED"]).reshape(shape, order=order)
