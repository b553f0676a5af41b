"""Runs what export has built as a server on this machine would."""

import gc
import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from berth.backends.base import Version, start_backend
from berth.backends.memory import release_free_memory
from berth.engine.job import Job
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel, load_model, load_tensorizer
from berth.engine.peers import Peers
from berth.engine.scheduler import Scheduler
from berth.engine.settings import Settings
from berth.errors import BerthError, first_line
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.tasks.prepared import Encoded, Prepared


class KernelsFirst(Settings):
    """Settings that prefer Berth's kernels even if another backend is faster on this machine.

    The kernels must be checked, since other machines may serve the version with them.
    """

    @property
    def may_race(self) -> bool:
        return False


class Runtime:
    """A backend and a scheduler, for folders that have no manifest yet."""

    def __init__(self, wanted: Reference, settings: Settings) -> None:
        self._wanted, self._max_masks = wanted, settings.limits.max_masks
        self.backend = start_backend(settings)
        self.backend.intra_op_threads = 1  # With more, ONNX Runtime opens a second session.
        self._scheduler = Scheduler(
            cores=self.backend.slots, intra_op_cores=1, max_wait=math.inf, metrics=Metrics()
        )

    def close(self) -> None:
        self._scheduler.close()
        self.backend.close()

    def open(self, folder: Path, manifest: Manifest) -> LoadedModel:
        gc.collect()  # The last model's jobs may still hold it, in cycles.
        release_free_memory()
        tensorizer = load_tensorizer(folder, manifest)
        contents = {path.name: np.fromfile(path, np.uint8) for path in folder.iterdir()}
        version = Version(self._wanted, manifest, tensorizer, contents, self._max_masks)
        session = self.backend.open(version)
        return LoadedModel(self._wanted, manifest, tensorizer, session, self.backend)

    def answer(self, model: LoadedModel, inputs: Sequence[Encoded[Any]]) -> list[Any]:
        self._scheduler.submit(model, job := Job(Prepared.of(inputs)))
        return job.future.result()


def check_loads(wanted: Reference, folder: Path) -> None:
    """Checks that a server on this machine can load the version.

    The stored probe outputs come from the ONNX graph, and another backend may serve the version.
    """
    settings = KernelsFirst()
    try:
        with closing(start_backend(settings)) as backend:
            load_model(wanted, folder, settings, backend, Peers())
    except Exception as error:
        raise BerthError(
            "a server on this machine could not load the exported model, "
            f"so nothing was published: {first_line(error)}"
        ) from error
