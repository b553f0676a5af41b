"""An ONNX file, and the files beside it that hold its weights."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from berth.errors import BerthError, clip


def weight_files(path: Path) -> list[Path]:
    """A graph names these itself, and could name any file that the user may read."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise BerthError(f"{path} is not an ONNX model. Download or export it again.") from error
    if not model.graph.node:
        raise BerthError(f"{path} holds no graph. Download or export it again.")
    locations = {
        entry.value
        for tensor in _tensors(model)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [_beside(path, location) for location in sorted(locations, key=str)]


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """At any depth: in attributes, subgraphs, functions and sparse tensors as well."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)


def _beside(path: Path, location: str | bytes) -> Path:
    said = f"{path} keeps weights in {clip(str(location))!r}"
    if isinstance(location, bytes) or "\0" in location:
        raise BerthError(f"{said}, which is not a file name.")
    file = path.parent / location
    inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if inside and not file.is_file():
        raise BerthError(f"{said}, which is missing. Copy it along with the graph.")
    if not (inside and file.resolve().is_relative_to(path.parent.resolve())):
        raise BerthError(f"{said}, which leads out of its folder. Keep a copy beside the graph.")
    if file.stat().st_nlink > 1:
        raise BerthError(f"{said}, which is a hard link. Keep a copy beside the graph.")
    return file
