"""One version of a model, loaded and ready to run."""

import time
from collections.abc import Sequence
from pathlib import Path

from berth.backends.base import Backend, Floats
from berth.backends.profiles import length_buckets
from berth.engine.policy import BatchLimits
from berth.engine.probes import probe_feeds, replay_probes
from berth.engine.runtimes import Runtime
from berth.engine.settings import Settings
from berth.engine.shapes import Shapes
from berth.errors import BackendAwayError, BerthError
from berth.repository.contents import read_verified
from berth.repository.layout import GRAPH_FILE, PLAN_FILE, TOKENIZER_FILE, Reference
from berth.repository.manifest import Manifest, read_manifest, verify_checksums
from berth.tasks import TASKS, AnyTask
from berth.text.tensorizer import Row, Tensorizer
from berth.text.tokenizer import parse_tokenizer

# The estimate of speed follows about this many of the latest tokens.
_SPEED_MEMORY_TOKENS = 4096


class Model:
    def __init__(
        self,
        reference: Reference,
        manifest: Manifest,
        tensorizer: Tensorizer,
        backend: Backend,
        settings: Settings,
    ) -> None:
        self.reference = reference
        self.name, self.version = reference.name, reference.version or 0
        self.manifest = manifest
        self.tensorizer = tensorizer
        self.backend = backend
        self._tasks: dict[type[AnyTask], AnyTask] = {}
        self.task = self.bind(TASKS[manifest.task])
        limits = manifest.limits
        self.batch_limits = BatchLimits(
            max_rows=min(settings.max_batch_size, limits.fixed_batch or settings.max_batch_size),
            max_tokens=settings.batch_tokens,
            paddable=limits.paddable,
        )
        buckets = length_buckets(limits.max_length) if manifest.target == "tensorrt" else []
        self.shapes = Shapes(limits, tensorizer, buckets)
        self.seconds_per_token = 0.0
        """To run a token, on one core."""
        self.decode_seconds_per_token = 0.0

    def bind(self, task: type[AnyTask]) -> AnyTask:
        if task not in self._tasks:
            self._tasks[task] = task(self.manifest, self.tensorizer)
        return self._tasks[task]

    def run(self, rows: Sequence[Row], *, wide: bool = False) -> Floats:
        return self.shapes.run(self.backend, rows, wide=wide)

    def check_available(self) -> None:
        if not self.backend.available:
            raise BackendAwayError(f"the backend of {self.reference} is away")

    def note_speed(self, tokens: int, core_seconds: float) -> None:
        self.seconds_per_token = _moving_mean(self.seconds_per_token, tokens, core_seconds)

    def note_decoding(self, tokens: int, core_seconds: float) -> None:
        """Apart from running, since one batch may end an input of thousands of rows."""
        mean = _moving_mean(self.decode_seconds_per_token, tokens, core_seconds)
        self.decode_seconds_per_token = mean

    def seconds_for(self, tokens: float) -> float:
        """To run and decode them, on one core."""
        return tokens * (self.seconds_per_token + self.decode_seconds_per_token)

    def warm_up(self) -> None:
        """Check the stored answers on both kinds of run, and take a first measure of speed."""
        replay_probes(self.backend, self.manifest, wide=True)
        started = time.perf_counter()
        replay_probes(self.backend, self.manifest)
        masks = (probe_feeds(probe)["attention_mask"] for probe in self.manifest.probes)
        if tokens := sum(int(mask.sum()) for mask in masks):
            self.note_speed(tokens, time.perf_counter() - started)


def _moving_mean(mean: float, tokens: int, seconds: float) -> float:
    weight = tokens / (tokens + _SPEED_MEMORY_TOKENS) if mean else 1.0
    return mean + weight * (seconds / tokens - mean)


def load_model(reference: Reference, folder: Path, settings: Settings, runtime: Runtime) -> Model:
    manifest = read_manifest(folder)
    if manifest.task not in TASKS:
        raise BerthError(f"this Berth does not know the task {manifest.task}. Upgrade it.")
    names = (
        {TOKENIZER_FILE} if runtime.remote else {TOKENIZER_FILE, GRAPH_FILE, *manifest.checksums}
    )
    if PLAN_FILE in names:  # Only Triton loads it.
        verify_checksums(folder, manifest, only=[PLAN_FILE])
    files = read_verified(folder, manifest, sorted(names - {PLAN_FILE}))
    tensorizer = _tensorizer(files[TOKENIZER_FILE].tobytes(), manifest)
    model = Model(
        reference, manifest, tensorizer, runtime.open(reference, files, manifest), settings
    )
    model.warm_up()
    return model


def load_tensorizer(folder: Path, manifest: Manifest) -> Tensorizer:
    """For a version that is still being built, and has no checksums yet."""
    return _tensorizer((folder / TOKENIZER_FILE).read_bytes(), manifest)


def _tensorizer(tokenizer: bytes, manifest: Manifest) -> Tensorizer:
    return Tensorizer(
        parse_tokenizer(tokenizer.decode()),
        max_length=manifest.limits.max_length,
        pad_id=manifest.special_tokens.pad_id,
        input_names=[spec.name for spec in manifest.inputs],
        **manifest.tokenizing.model_dump(),
    )
