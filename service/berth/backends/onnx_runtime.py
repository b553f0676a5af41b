"""Embedded ONNX Runtime."""

from pathlib import Path

import onnxruntime as ort

from berth.backends.base import Feeds, Floats

_FATAL_ONLY = 4  # Failures are raised; the runtime need not print them as well.


class OnnxRuntime:
    """A session's thread count is fixed, so there is one for narrow runs and one for wide."""

    available = True

    def __init__(self, graph: Path, threads: int = 1) -> None:
        self._narrow = open_session(graph, 1)
        self._wide = open_session(graph, threads) if threads > 1 else self._narrow

    def run(self, feeds: Feeds, *, wide: bool = False) -> Floats:
        output: Floats = (self._wide if wide else self._narrow).run(None, feeds)[0]
        return output


def open_session(graph: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # A memory plan is kept per input shape, but sizes inside this graph depend on the mask.
    options.enable_mem_pattern = False
    # Threads that spin on after a run take the event loop's core.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
