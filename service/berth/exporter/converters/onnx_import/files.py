"""An ONNX file, and the files beside it that hold its weights."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from berth.backends.onnx_graph import find_all
from berth.errors import BerthError, clip


def weight_files(path: Path) -> list[Path]:
    """Returns the graph's external weight files.

    The graph could name any file that the user can read, so paths outside its folder are refused.
    """
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise BerthError(f"{path} is not an ONNX model. Download or export it again.") from error
    if not model.graph.node:
        raise BerthError(f"{path} holds no graph. Download or export it again.")
    locations = {
        entry.value
        for tensor in find_all(model, onnx.TensorProto)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [_beside(path, location) for location in sorted(locations, key=str)]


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
