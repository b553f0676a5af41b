"""Embedded OpenVINO, on the CPU."""

import threading
from typing import Any

import openvino

from berth.backends.base import Backend, Feeds, Floats, Session, Version
from berth.backends.onnx_graph import OnnxGraph
from berth.backends.padded import GraphRunner, PaddedSession

_EXACT = {
    # Left alone, OpenVINO chooses bf16 or quantizes by itself where the CPU makes that faster.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    # Each model would pin its threads to the same cores. Berth's scheduler shares them out.
    "ENABLE_CPU_PINNING": False,
}


class OpenVinoBackend(Backend):
    def open(self, version: Version) -> Session:
        runner = OpenVino(OnnxGraph(version.contents), self.slots, self.intra_op_threads)
        return PaddedSession(runner, version.manifest, version.tensorizer)


class OpenVino(GraphRunner):
    """Runs a graph compiled twice: with a stream per core, and with one intra-op stream."""

    def __init__(self, graph: OnnxGraph, threads: int, intra_op_threads: int) -> None:
        core = openvino.Core()
        model = _read(core, graph)

        def compiled(streams: int, cores: int) -> Any:
            layout = {"NUM_STREAMS": str(streams), "INFERENCE_NUM_THREADS": cores}
            return core.compile_model(model, "CPU", _EXACT | layout)

        self._single_thread = compiled(threads, threads)
        self._intra_op = (
            compiled(1, intra_op_threads) if intra_op_threads > 1 else self._single_thread
        )
        self._requests = threading.local()

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        # An inference request serves one thread at a time.
        requests = vars(self._requests)
        kind = "intra_op" if intra_op else "single_thread"
        if kind not in requests:
            requests[kind] = (
                self._intra_op if intra_op else self._single_thread
            ).create_infer_request()
        output: Floats = requests[kind].infer(dict(feeds))[0]
        return output


def _read(core: Any, graph: OnnxGraph) -> Any:
    """Builds an OpenVINO model from a graph in memory.

    OpenVINO reads external weights only from files, so they enter as inputs and become constants.
    """
    weights = graph.split_weights()
    model = core.read_model(graph.serialize())
    for parameter in model.get_parameters():
        if (weight := weights.get(parameter.friendly_name)) is not None:
            parameter.output(0).replace(openvino.op.Constant(weight, shared_memory=True).output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model
