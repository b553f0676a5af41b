"""A model's latency and throughput on each runtime, for `berth bench`."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from berth.backends.auto import entrants
from berth.backends.base import Backend, Session, start_backend
from berth.backends.race import interleaved, sample_batch
from berth.engine.model import LoadedModel, load_model
from berth.engine.peers import Peers
from berth.errors import BerthError, first_line
from berth.library.pending import Pending
from berth.tokenization.batch import TokenBatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    runtime: str
    latency_ms: float
    """The latency of a single text, on up to 8 cores."""
    texts_per_second: float
    """The throughput, with a full batch on each core."""
    is_default: bool
    """Whether a server with these flags would use this runtime."""


def time_runtimes(pending: Pending, length: int, seconds: float) -> list[Timing]:
    """Times each runtime, as the median of interleaved rounds. Highest throughput first."""
    with ExitStack() as stack:
        loaded = _load_each(pending, stack)
        threads = stack.enter_context(ThreadPoolExecutor(max(b.slots for b, _ in loaded.values())))
        manifest, default = pending.manifest, next(iter(loaded))
        alone: dict[str, Callable[[], object]] = {}
        busy: dict[str, Callable[[], object]] = {}
        texts = {}
        for name, (backend, model) in loaded.items():
            limits = model.batch_limits
            rows = max(1, min(limits.max_rows, limits.max_tokens // length))
            batches = [sample_batch(manifest, [length] * rows)] * backend.slots
            alone[name] = partial(
                model.session.run, sample_batch(manifest, [length]), intra_op=True
            )
            busy[name] = partial(_run_at_once, threads, model.session, batches)
            texts[name] = rows * backend.slots
        latencies, times = interleaved(alone, seconds), interleaved(busy, seconds)
    timings = (
        Timing(name, 1000 * median(latencies[name]), count / median(times[name]), name == default)
        for name, count in texts.items()
    )
    return sorted(timings, key=lambda timing: -timing.texts_per_second)


def _load_each(pending: Pending, stack: ExitStack) -> dict[str, tuple[Backend, LoadedModel]]:
    """Loads the model on the configured backend, and then, with `auto`, on its other choices."""

    def load(name: str) -> tuple[Backend, LoadedModel]:
        settings = replace(pending.settings, backend=name)
        backend = stack.enter_context(closing(start_backend(settings)))
        return backend, load_model(
            pending.found.reference, pending.folder, settings, backend, Peers()
        )

    settings, chosen = pending.settings, load(pending.settings.backend)
    loaded = {chosen[1].backend_name: chosen}
    if settings.backend != "auto" or settings.device not in (None, "cpu"):
        return loaded
    for name in entrants(pending.manifest):
        try:
            loaded[name] = loaded.get(name) or load(name)
        except BerthError as error:
            logger.warning("Leaving out %s: %s", name, first_line(error))
    return loaded


def _run_at_once(threads: Executor, session: Session, batches: list[TokenBatch]) -> None:
    list(threads.map(session.run, batches))
