"""A loaded version of a model: how it loads, its measured speed, and a request bound to it."""

import logging
import time
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from berth.backends.base import Backend, Floats, Session, Version
from berth.backends.memory import release_free_memory
from berth.backends.probes import batch_of, replay_probes
from berth.engine.batching import BatchLimits
from berth.engine.peers import Peers
from berth.engine.settings import Settings
from berth.errors import BackendUnavailableError
from berth.registry.catalog import check_fits
from berth.registry.routes import Entry, fingerprint
from berth.repository.contents import read_verified
from berth.repository.layout import PLAN_FILE, TOKENIZER_FILE, Reference, Repository
from berth.repository.manifest import Manifest, read_manifest, verify_checksums
from berth.repository.variants import PrecisionVariant, fp32_variant, int8_variant
from berth.tasks import TASKS, AnyTask, task_of_version
from berth.tasks.base import Request, validate
from berth.tasks.defaults import Options, resolve
from berth.tasks.limits import RequestBudget
from berth.tokenization.chat import ChatTensorizer
from berth.tokenization.dropping import DroppingTensorizer
from berth.tokenization.tensorizer import Tensorizer, TokenSequence, pack
from berth.tokenization.tokenizer import parse_tokenizer

logger = logging.getLogger(__name__)

# The speed estimate is a moving average over about this many tokens.
_SPEED_MEMORY_TOKENS = 4096
# Close calls are rare, so their share is averaged over more tokens.
_SHARE_MEMORY_TOKENS = 32_768


@dataclass
class SecondPass:
    """The fp32 model that runs an int8 model's close calls again."""

    model: "LoadedModel"
    threshold: float
    share: float = 0.0
    """The share of the latest work that was run again."""

    def note(self, work: int, close_work: int) -> None:
        self.share += (close_work - self.share * work) / (work + _SHARE_MEMORY_TOKENS)


class LoadedModel:
    """A version in memory: its tokenizer, its backend session and its measured speed."""

    def __init__(
        self,
        reference: Reference,
        manifest: Manifest,
        tensorizer: Tensorizer,
        session: Session,
        backend: Backend,
    ) -> None:
        self.reference = reference
        self.name, self.version = reference.name, reference.version or 0
        self.manifest = manifest
        self.tensorizer = tensorizer
        self.session = session
        self.backend_name = session.backend or backend.settings.backend
        self.second_pass: SecondPass | None = None
        self._tasks: dict[type[AnyTask], AnyTask] = {}
        self.task = self.bind(TASKS[manifest.task])
        limits = manifest.limits
        self.batch_limits = BatchLimits(
            max_rows=min(
                filter(None, (backend.max_batch_size, limits.fixed_batch, session.max_rows))
            ),
            max_tokens=backend.max_batch_tokens,
            paddable=limits.paddable,
            padding=session.padding,
            attention_length=manifest.attention_length,
        )
        self.seconds_per_token = 0.0
        """The time to run one token of `Cost.work` on one core."""
        self.decode_seconds_per_token = 0.0

    @property
    def precision(self) -> str:
        """The precision of the first pass."""
        return "int8" if self.second_pass else self.manifest.precision

    def describe(self) -> str:
        how = f"{self.manifest.task}, {self.precision} on {self.backend_name}"
        if self.second_pass:
            how += f", close calls in fp32 on {self.second_pass.model.backend_name}"
        return how

    def bind(self, task: type[AnyTask]) -> AnyTask:
        if task not in self._tasks:
            self._tasks[task] = task(self.manifest, self.tensorizer)
        return self._tasks[task]

    def run(self, rows: Sequence[TokenSequence], *, intra_op: bool = False) -> list[Floats]:
        """Each sequence's output, for a caller that does not go through the scheduler."""
        output = self.session.run(batch := pack(rows), intra_op=intra_op)
        return batch.split(output, per_sequence=self.manifest.has_output_per_sequence)

    def check_available(self) -> None:
        if not self.session.available:
            raise BackendUnavailableError(f"the backend of {self.reference} is unavailable")

    def note_speed(self, rows: int, work: int, core_seconds: float) -> None:
        """Updates the measured speed with one batch.

        Padding to a longer neighbour is not known at admission, so it counts as lost speed.
        A fixed batch's spare rows count as work: they are full by the time that a queue forms.
        """
        if self.batch_limits.fixed_rows:
            work = work * self.batch_limits.max_rows // rows
        self.seconds_per_token = _moving_mean(self.seconds_per_token, work, core_seconds)

    def note_decoding(self, work: int, core_seconds: float) -> None:
        """Updates the speed of decoding. One batch may complete an input of many sequences."""
        mean = _moving_mean(self.decode_seconds_per_token, work, core_seconds)
        self.decode_seconds_per_token = mean

    def seconds_for(self, work: float) -> float:
        """The time to run and decode `work` on one core, with its likely second passes."""
        seconds = work * (self.seconds_per_token + self.decode_seconds_per_token)
        if second_pass := self.second_pass:
            seconds += second_pass.model.seconds_for(work * second_pass.share)
        return seconds

    def warm_up(self) -> None:
        """Checks the stored answers, intra-op parallel and on one core, and measures the speed."""
        replay_probes(self.session, self.manifest, intra_op=True)
        started = time.perf_counter()
        replay_probes(self.session, self.manifest)
        batches = (batch_of(probe.inputs) for probe in self.manifest.probes)
        if work := sum(cost.work for batch in batches for cost in self.batch_limits.costs(batch)):
            self.seconds_per_token = (time.perf_counter() - started) / work


@dataclass(slots=True)
class SentRequest:
    """A request before defaults are applied. Each version that runs it adds its own."""

    task: type[AnyTask]
    payload: Options
    route_defaults: Options | None = None
    request: Request | None = None
    """The payload, if it has been validated already."""

    def bind(
        self, model: LoadedModel, budget: RequestBudget, other_labels: Collection[str]
    ) -> tuple[AnyTask, Request]:
        """Returns the task on `model`, and the checked request with that version's defaults."""
        manifest = model.manifest
        check_fits(self.task, model.name, manifest)
        task = task_of_version(self.task, manifest)
        resolved, request = resolve(task, self.payload, manifest, self.route_defaults), self.request
        if request is None or task is not self.task or resolved != self.payload:
            request = validate(task.request_type, resolved)
        bound = model.bind(task)
        bound.check_options(request, budget)
        bound.check_labels(request, other_labels)
        return bound, request


def _moving_mean(mean: float, tokens: int, seconds: float) -> float:
    weight = tokens / (tokens + _SPEED_MEMORY_TOKENS) if mean else 1.0
    return mean + weight * (seconds / tokens - mean)


def load_model(
    reference: Reference,
    folder: Path,
    settings: Settings,
    backend: Backend,
    peers: Peers,
    manifest: Manifest | None = None,
    tensorizers: MutableMapping[str, Tensorizer] | None = None,
) -> LoadedModel:
    """Verifies, loads and warms a version. `tensorizers` is a cache that models share."""
    manifest = manifest or read_manifest(folder)
    if PLAN_FILE in manifest.checksums and not settings.remote:  # Only Triton loads it.
        verify_checksums(folder, manifest, only=[PLAN_FILE])
    tokenizer = read_verified(folder, manifest, [TOKENIZER_FILE])
    tensorizers = {} if tensorizers is None else tensorizers
    kind = repr((manifest.checksums[TOKENIZER_FILE], _tensorizer_options(manifest)))
    tensorizers[kind] = tensorizer = tensorizers.get(kind) or _tensorizer(
        tokenizer[TOKENIZER_FILE].tobytes(), manifest
    )

    def load(variant: PrecisionVariant) -> LoadedModel:
        """Loads one precision variant. Its files are then freed, unless the session uses them."""
        contents = {**tokenizer, **({} if settings.remote else variant.read(folder))}
        key = fingerprint(reference, manifest), variant.suffix
        shared = partial(peers.open_shared, *key) if peers.open_shared else None
        masks = settings.limits.max_masks
        version = Version(reference, variant.manifest, tensorizer, contents, masks, shared)
        session = backend.open(version)
        model = LoadedModel(reference, variant.manifest, tensorizer, session, backend)
        model.warm_up()
        return model

    # The larger variant first, so that its files are never in memory beside the other.
    model = load(fp32_variant(manifest) if manifest.recheck else PrecisionVariant(manifest))
    if (recheck := manifest.recheck) and backend.runs_int8:
        release_free_memory()
        second_pass = SecondPass(model, recheck.threshold, recheck.share)
        model = load(int8_variant(manifest, recheck))
        model.second_pass = second_pass
    elif recheck:
        logger.info("%s runs in fp32 alone: this backend does not run int8", reference)
    model.manifest = manifest  # The whole version's manifest, not the first-pass variant's.
    return model


def model_loader(
    repository: Repository, settings: Settings, backend: Backend, peers: Peers
) -> Callable[[Entry], LoadedModel]:
    """The function with which the registry's store loads a version."""
    # Models that were tuned from one base have one tokenizer, and parsing it holds the GIL.
    tensorizers: WeakValueDictionary[str, Tensorizer] = WeakValueDictionary()

    def load(entry: Entry) -> LoadedModel:
        folder = repository.version_folder(entry.name, entry.version)
        return load_model(
            entry.reference, folder, settings, backend, peers, entry.manifest, tensorizers
        )

    return load


def load_tensorizer(folder: Path, manifest: Manifest) -> Tensorizer:
    """Loads the tokenizer of a version that is still being built, and has no checksums yet."""
    return _tensorizer((folder / TOKENIZER_FILE).read_bytes(), manifest)


def _tensorizer(tokenizer: bytes, manifest: Manifest) -> Tensorizer:
    kind: Callable[..., Tensorizer] = ChatTensorizer if manifest.tokenizing.chat else Tensorizer
    if manifest.tokenizing.dropped_id is not None:
        kind = DroppingTensorizer
    return kind(parse_tokenizer(tokenizer.decode()), **_tensorizer_options(manifest))


def _tensorizer_options(manifest: Manifest) -> dict[str, Any]:
    return {
        "max_length": manifest.limits.max_length,
        "pad_id": manifest.special_tokens.pad_id,
        "input_names": [spec.name for spec in manifest.inputs],
        **manifest.tokenizing.model_dump(exclude_none=True),
    }
