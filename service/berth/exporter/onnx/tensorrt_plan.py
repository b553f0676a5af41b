"""Builds `model.plan` for Triton and runs it, through NVIDIA's Polygraphy."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from berth.backends.base import Feeds, Floats
from berth.backends.nvidia import gpu_name
from berth.backends.padded import GraphRunner
from berth.backends.profiles import shape_profiles
from berth.errors import BerthError, first_line
from berth.extras import is_installed, missing_extra
from berth.repository.layout import GRAPH_FILE, PLAN_FILE
from berth.repository.manifest import Manifest
from berth.repository.triton_config import max_batch_size
from berth.tasks.limits import RequestLimits


def check_can_build() -> None:
    if not is_installed("tensorrt", "polygraphy"):
        raise missing_extra("tensorrt", "--target tensorrt builds a plan on a GPU")
    gpu_name(0)
    from polygraphy import cuda

    try:
        cuda.wrapper()  # Check now, rather than fail after minutes of building.
    except OSError as error:
        raise BerthError("the CUDA runtime is missing: pip install nvidia-cuda-runtime") from error


def built_with() -> dict[str, str]:
    """The TensorRT version and GPU model. A plan loads only where both are the same."""
    return {"tensorrt": import_module("tensorrt").__version__, "gpu": gpu_name(0)}


@contextmanager
def build_plan(folder: Path, manifest: Manifest) -> Iterator[GraphRunner]:
    """Writes the plan beside the graph, and yields a runner of that file."""
    from polygraphy.backend import trt

    profile = trt.Profile()
    profiles = shape_profiles(manifest, max_batch_size(manifest), RequestLimits.max_masks)
    for name, shapes in profiles.items():
        profile.add(name, min=shapes.min, opt=shapes.opt, max=shapes.max)
    try:
        # Strongly typed: the graph says what runs in fp16, in TensorRT 10 as in 11.
        network = trt.network_from_onnx_path(str(folder / GRAPH_FILE), strongly_typed=True)
        plan = trt.engine_bytes_from_network(network, trt.CreateConfig(profiles=[profile]))
    except Exception as error:
        raise BerthError(f"TensorRT could not build the plan: {first_line(error)}") from error
    (folder / PLAN_FILE).write_bytes(plan)
    with trt.TrtRunner(trt.engine_from_bytes((folder / PLAN_FILE).read_bytes())) as runner:
        yield _PlanRunner(runner, manifest.outputs[0].name)


class _PlanRunner(GraphRunner):
    def __init__(self, runner: Any, output: str) -> None:
        self._runner, self._output = runner, output

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        # The runner writes its next result into the same buffer.
        output: Floats = self._runner.infer(dict(feeds))[self._output].copy()
        return output
