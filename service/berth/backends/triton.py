"""`--backend triton`: runs models on a pool of Triton servers."""

import logging
import math
from typing import Any

import numpy as np
from tritonclient.grpc import InferInput

from berth.backends.base import Backend, Feeds, Floats, Session, Version
from berth.backends.padded import GraphRunner, PaddedSession
from berth.backends.probes import replay_probes
from berth.backends.settings import BackendSettings
from berth.backends.triton_pool import TritonPool
from berth.backends.triton_verified import VerifiedTritonModel
from berth.errors import BerthError
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.repository.triton_config import (
    GPU_BATCH_ROWS,
    GPU_BATCH_TOKENS,
    check_served_config,
    is_served_on_gpu,
)

logger = logging.getLogger(__name__)


class TritonBackend(Backend):
    batch_rows, batch_tokens, runs_int8 = GPU_BATCH_ROWS, GPU_BATCH_TOKENS, False

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self.slots, self.intra_op_threads = settings.triton_batches, 1
        if not (url := settings.triton_url):
            raise BerthError("--backend triton needs --triton-url HOST:PORT.")
        self._pool = TritonPool(url, tls=settings.triton_tls, ca_file=settings.triton_ca_file)

    def open(self, version: Version) -> Session:
        reference, manifest, tensorizer = version.reference, version.manifest, version.tensorizer
        told: list[bool] = []

        def open_model(pool: TritonPool) -> TritonModel:
            model = TritonModel(pool, reference, manifest, self.settings.request_timeout)
            if not (model.is_on_gpu or told or manifest.precision == "int8"):
                told.append(True)
                logger.warning(
                    "Triton runs %s on its CPU. If it has a GPU, check its driver.", reference
                )
            return model

        runner = VerifiedTritonModel(
            self._pool,
            reference,
            open_model,
            lambda one: replay_probes(PaddedSession(one, manifest, tensorizer), manifest),
        )
        return PaddedSession(runner, manifest, tensorizer)

    def close(self) -> None:
        self._pool.close()


class TritonModel(GraphRunner):
    """A model on Triton. Calls name the exact version, whose tokenizer made the token ids."""

    def __init__(
        self, pool: TritonPool, reference: Reference, manifest: Manifest, timeout: float
    ) -> None:
        self._pool, self._reference = pool, reference
        self._output = manifest.outputs[0].name
        self._which: dict[str, Any] = {
            "model_name": reference.name,
            "model_version": str(reference.version),
            # gRPC treats an infinite timeout as already expired.
            "client_timeout": timeout if math.isfinite(timeout) else None,
        }
        config = pool.call(reference, lambda client: client.get_model_config(**self._which)).config
        check_served_config(config, manifest)
        self.is_on_gpu = is_served_on_gpu(config)
        if self.is_on_gpu and manifest.precision == "int8":
            raise BerthError(
                "Triton has it on a GPU, which has no kernels for its int8 matmuls. Export it with "
                "--precision fp16, or add instance_group [{kind: KIND_CPU}] to its config.pbtxt."
            )
        self._max_rows: int = config.max_batch_size

    @property
    def available(self) -> bool:
        return self._pool.has(self._reference)

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        """Runs a batch, in parts if Triton's batch size is lower than the gateway's."""
        rows = len(feeds["input_ids"])
        step = self._max_rows or rows
        parts = [self._infer(feeds, slice(start, start + step)) for start in range(0, rows, step)]
        return np.concatenate(parts)

    def _infer(self, feeds: Feeds, rows: slice) -> Floats:
        inputs = [
            InferInput(name, tensor[rows].shape, "INT64").set_data_from_numpy(tensor[rows])
            for name, tensor in feeds.items()
        ]
        result = self._pool.call(
            self._reference, lambda client: client.infer(inputs=inputs, **self._which)
        )
        output: Floats = result.as_numpy(self._output)
        return output
