"""Finds the range of each matmul's inputs, which smoothing needs."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from berth.backends.base import Feeds, Floats
from berth.backends.cores import usable_cores
from berth.backends.onnx_runtime import open_session
from berth.backends.padded import GraphRunner, PaddedSession
from berth.exporter.converters.base import Converter
from berth.model.quantize import Channels
from berth.repository.layout import GRAPH_FILE
from berth.repository.manifest import Manifest
from berth.tasks.prepared import Encoded
from berth.tokenization.tensorizer import Tensorizer, pack


class _Recorder(GraphRunner):
    """Runs a graph whose extra outputs are statistics of the matmuls' inputs, and records them."""

    def __init__(self, graph: Path, own_output: str) -> None:
        self._session, self._own_output = open_session(graph, usable_cores(), lean=True), own_output
        self.names = [out.name for out in self._session.get_outputs() if out.name != own_output]
        self.runs: list[list[Floats]] = []

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        output: Floats
        output, *seen = self._session.run([self._own_output, *self.names], feeds)
        self.runs.append(seen)
        return output


def calibrate(
    converter: Converter,
    manifest: Manifest,
    tensorizer: Tensorizer,
    inputs: Sequence[Encoded[Any]],
    scratch: Path,
) -> dict[str, Channels]:
    """Returns the range of each linear layer's input. Creates and removes the folder `scratch`."""
    scratch.mkdir()
    converter.write(scratch, manifest, calibrating=True)
    recorder = _Recorder(scratch / GRAPH_FILE, manifest.outputs[0].name)
    session = PaddedSession(recorder, manifest, tensorizer)
    for encoded in inputs:
        recorder.run(session.feeds(pack(encoded.rows[:1]))[0])
    shutil.rmtree(scratch)
    columns = zip(recorder.names, *recorder.runs, strict=True)
    return {name: Channels.merged(seen) for name, *seen in columns}
