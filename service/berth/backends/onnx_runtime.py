"""Embedded ONNX Runtime, on the CPU."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from berth.backends.base import Backend, Feeds, Floats, Session, Version
from berth.backends.memory import release_free_memory
from berth.backends.onnx_graph import OnnxGraph
from berth.backends.padded import GraphRunner, PaddedSession

_FATAL_ONLY = 4  # Failures are raised; the runtime need not print them as well.
_LONG_ROW = 1024
# The runtime would keep a long row's memory for the next one, which may never come.
_SHRINKING = ort.RunOptions()
_SHRINKING.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")


class CpuBackend(Backend):
    runs_in_caller = True

    def open(self, version: Version) -> Session:
        threads = 1 if self.settings.has_many_models else self.intra_op_threads
        runner = OnnxRuntime(OnnxGraph(version.contents), threads)
        return PaddedSession(runner, version.manifest, version.tensorizer)


class OnnxRuntime(GraphRunner):
    """Runs an ONNX graph. A session's threads are fixed, so intra-op runs have their own."""

    def __init__(self, graph: OnnxGraph | Path, threads: int = 1, *, lean: bool = False) -> None:
        """A file's weights stay mapped, so give a path only if nobody else writes to it.

        A `lean` runner is slower, and holds no copy of a file's weights.
        """
        # Each session copies its weights. Fed as inputs, the embedding tables are shared.
        tables = {} if isinstance(graph, Path) else graph.split_tables()
        self._single_thread = self._intra_op = open_session(graph, threads, lean=lean)
        if threads > 1 and not lean:
            self._single_thread = open_session(graph, 1)
        release_free_memory()
        # A view would keep the whole file in memory.
        self._tables = {
            name: ort.OrtValue.ortvalue_from_numpy(table.copy()) for name, table in tables.items()
        }

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        session = self._intra_op if intra_op else self._single_thread
        is_long = any(tensor.shape[-1] > _LONG_ROW for tensor in feeds.values())
        output: Floats = session.run(
            None, {**feeds, **self._tables}, _SHRINKING if is_long else None
        )[0]
        if is_long:
            release_free_memory()
        return output


def open_session(
    graph: OnnxGraph | Path, threads: int, *, lean: bool = False
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # A memory plan is kept per input shape, but sizes inside this graph depend on the mask.
    options.enable_mem_pattern = False
    # Threads that spin on after a run take the event loop's core.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(lean)))
    return create_session(graph, options, ["CPUExecutionProvider"])


def create_session(
    graph: OnnxGraph | Path, options: ort.SessionOptions, providers: Sequence[object]
) -> ort.InferenceSession:
    """Creates a session with fallback off, since a fallback would read freed weights."""
    if isinstance(graph, Path):
        return ort.InferenceSession(graph, options, providers=providers, enable_fallback=0)
    # The session copies these while it is created.
    values = [ort.OrtValue.ortvalue_from_numpy(weight) for weight in graph.weights.values()]
    options.add_external_initializers(list(graph.weights), values)
    return ort.InferenceSession(graph.serialize(), options, providers=providers, enable_fallback=0)
