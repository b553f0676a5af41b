"""All that only a GPU can run: streams, pinned buffers and CUDA graphs."""

import gc
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from berth.backends.base import DeviceLostError, Floats
from berth.backends.pytorch.batch import Batch, Packed, Shape
from berth.backends.pytorch.plan import Plan
from berth.backends.pytorch.runner import Finish, PlanRunner
from berth.errors import first_line

logger = logging.getLogger(__name__)


class Gpu:
    """A GPU's three streams, so that uploads and downloads overlap with compute."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        streams = (torch.cuda.Stream(device) for _ in range(3))  # type: ignore[no-untyped-call]
        self.upload, self.compute, self.download = streams
        self.queueing = threading.Lock()
        """Guards `compute`: CUDA graphs share memory, and a capture needs the whole stream."""

    def settle(self) -> None:
        """Waits for queued work, and raises `DeviceLostError` if the GPU has failed.

        After a fault such as a bad address, every later CUDA call in the process fails too.
        """
        try:
            with self.queueing:
                self.compute.synchronize()
        except RuntimeError as error:
            raise DeviceLostError(f"the GPU has failed: {first_line(error)}") from error


@dataclass(frozen=True)
class Captured:
    shape: Shape
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Tensor


class CudaRunner(PlanRunner):
    def __init__(self, plan: Plan, gpu: Gpu, dtype: torch.dtype) -> None:
        super().__init__(plan)
        self._gpu, self._dtype = gpu, dtype
        self._graphs: list[Captured] = []
        torch.cuda.current_stream(gpu.device).synchronize()  # Wait for the weights' upload.

    def capture(self, shapes: Sequence[Shape], sample: Packed) -> None:
        """Captures a CUDA graph per shape, largest first, so that the rest reuse its memory."""
        gpu, pool = self._gpu, torch.cuda.graph_pool_handle()
        for shape in reversed(shapes):
            host = torch.empty(shape.size, dtype=torch.int32)
            sample.write(host.numpy(), shape)
            with gpu.queueing, torch.cuda.device(gpu.device), torch.cuda.stream(gpu.compute):
                buffer, graph = host.to(gpu.device), torch.cuda.CUDAGraph()
                batch = Batch.of(buffer, shape, self._dtype)
                try:
                    self.plan.run(batch)  # A capture may not compile a kernel or load a library.
                except torch.OutOfMemoryError:
                    logger.warning("The GPU has no memory for batches of %d tokens.", shape.tokens)
                    continue
                # Other threads may be waiting for their outputs meanwhile.
                with (
                    _undisturbed(),
                    torch.cuda.graph(graph, pool, gpu.compute, capture_error_mode="thread_local"),
                ):
                    output = self.plan.run(batch)
            self._graphs.insert(0, Captured(shape, graph, buffer, output))

    def run(self, packed: Packed, dtype: torch.dtype, finish: Finish) -> Floats:
        try:
            return self._run(packed, dtype, finish)
        except Exception:
            self._gpu.settle()  # Wait now, while the traceback keeps the batch's tensors alive.
            raise

    def _run(self, packed: Packed, dtype: torch.dtype, finish: Finish) -> Floats:
        gpu, graphs = self._gpu, self._graphs if dtype == self._dtype else []
        captured = next((each for each in graphs if each.shape.holds(packed.shape)), None)
        shape = captured.shape if captured else packed.shape
        # Each tensor lives until the last copy has ended, so no stream reuses its memory early.
        with torch.cuda.device(gpu.device), torch.inference_mode():
            host = torch.empty(shape.size, dtype=torch.int32, pin_memory=True)
            packed.write(host.numpy(), shape)
            with torch.cuda.stream(gpu.upload):
                buffer = host.to(gpu.device, non_blocking=True)
                uploaded = gpu.upload.record_event()
            with gpu.queueing, torch.cuda.stream(gpu.compute):
                gpu.compute.wait_event(uploaded)
                if captured:
                    captured.input.copy_(buffer)
                    captured.graph.replay()
                    output = finish(captured.output).clone()  # The next replay overwrites it.
                else:
                    output = finish(self.plan.run(Batch.of(buffer, shape, dtype)))
                computed = gpu.compute.record_event()
            # On the host, and not in the stream: a capture on `compute` may have begun by now.
            computed.synchronize()
            with torch.cuda.stream(gpu.download):
                result = torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
                result.copy_(output, non_blocking=True)
                gpu.download.record_event().synchronize()
        return result.numpy().copy()  # Pinned memory is scarce, and a request may keep its rows.


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps a capture apart from the graphs of retired versions.

    Destroying one breaks a capture on the same thread, and frees the stream's cuBLAS workspace.
    So each capture gets a workspace in its own pool, as in torch.compile's graphs.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()
