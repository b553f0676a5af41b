"""The request path: validate, preprocess, schedule, postprocess."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Annotated, Any, Generic, TypeVar

from prometheus_client import generate_latest
from pydantic import Field
from typing_extensions import TypedDict

from berth.backends.base import start_backend
from berth.engine.admission import PendingBytes, TokenizerThreads
from berth.engine.capture.recorder import Recorder
from berth.engine.capture.records import Exchange
from berth.engine.coalescing import Coalescer, Work
from berth.engine.job import Job
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel, SentRequest, model_loader
from berth.engine.peers import Peers
from berth.engine.scheduler import Scheduler
from berth.engine.settings import Settings
from berth.engine.shadow import Answered, Shadows
from berth.engine.trace import Trace
from berth.errors import DeadlineExceededError, InvalidRequestError, NotReadyError
from berth.registry.catalog import Catalog
from berth.registry.reconciler import Link, Reconciler
from berth.registry.router import Router
from berth.registry.store import Store
from berth.repository.layout import Reference, Repository
from berth.tasks import AnyTask
from berth.tasks.base import validate
from berth.tasks.defaults import Options
from berth.tasks.limits import RequestBudget
from berth.tasks.prepared import Prepared
from berth.tokenization.tokenizer import INLINE_CHARACTERS

ResultT = TypeVar("ResultT")


class Usage(TypedDict):
    tokens: Annotated[
        int, Field(description="Tokens that the model read, including special tokens.")
    ]


class Reply(TypedDict, Generic[ResultT]):
    model: str
    version: int
    results: Annotated[list[ResultT], Field(description="One result for each input, in order.")]
    usage: Usage


class Engine:
    """Answers requests from a repository's models. Every transport calls `predict`.

    Without `loads_first`, the models load in the background. `trials` serves canaries and shadows.
    """

    def __init__(
        self,
        repository: Repository,
        settings: Settings,
        wanted: Sequence[Reference] = (),
        peers: Peers | None = None,
        *,
        loads_first: bool = True,
        trials: bool = True,
    ) -> None:
        self.settings, self.peers = settings, peers or Peers()
        self.metrics = Metrics()
        self._backend = start_backend(settings)
        policy = settings.registry_policy(wanted, workers=self.peers.workers, trials=trials)
        link = self.peers.link or Link.local(repository, policy)
        load = model_loader(repository, settings, self._backend, self.peers)
        self._store = store = Store(repository, policy, self._backend, load, self.metrics)
        self.catalog = catalog = Catalog(policy, store, link.generation)
        self.router = Router(repository, policy, catalog, store, settings.request_timeout)
        self.reconciler = Reconciler(link, policy, store, catalog)
        self._coalescer = Coalescer(self._run, lambda key: self._scheduler.queued(key))
        self._tokenizers = TokenizerThreads(settings.threads, settings.max_queue_wait)
        self._scheduler = Scheduler(
            cores=self._backend.slots,
            intra_op_cores=self._backend.intra_op_threads,
            max_wait=settings.max_queue_wait,
            metrics=self.metrics,
        )
        self.metrics.gauge(
            "queue_wait_seconds",
            "Estimated time to tokenize and run all waiting work.",
            lambda: self._tokenizers.backlog() + self._scheduler.backlog(),
        )
        limits = settings.limits
        self._shadows = Shadows(store, limits, self.metrics, self._scheduler, self._backend)
        self._recorder = Recorder(settings, self.metrics) if settings.capture else None
        self.replies = replies = PendingBytes(
            "replies in progress",
            limits.max_pending_reply_bytes,
            "--max-pending-reply-bytes",
            limits.check_reply,
            self.peers.reply_bytes,
        )
        """The bytes of results being decoded, and of replies that clients have not yet taken."""
        self.metrics.gauge(
            "pending_reply_bytes",
            "Bytes in replies that clients have not yet read. See --max-pending-reply-bytes.",
            lambda: replies.total,
        )
        self.draining = False
        """Whether the server is stopping: readiness fails, and requests are still answered."""
        self.metrics.gauge(
            "models_loaded",
            "Versions that are live, on trial or pinned, whether or not they are in memory.",
            lambda: len(catalog.entries),
        )
        self.metrics.gauge(
            "models_failed",
            "Versions that cannot be loaded. /v1/models says why.",
            lambda: len(catalog.failures),
        )
        self.metrics.gauge(
            "model_memory_bytes",
            "Bytes of --max-memory that are in use, or 0 without that flag.",
            lambda: store.bytes,
        )
        self.metrics.release(catalog.roles)
        if loads_first:
            self.reconciler.settle()
        self.reconciler.start()

    def close(self) -> None:
        self.reconciler.close()
        self._store.close()
        self._shadows.close()
        self._scheduler.close()
        self._backend.close()
        self._tokenizers.close()
        if self._recorder:
            self._recorder.close()

    @property
    def has_crashed(self) -> bool:
        return self._scheduler.crashed

    def check_alive(self) -> None:
        if self.has_crashed:
            raise NotReadyError("a worker has died. Restart the server.")

    def check_ready(self) -> None:
        self.check_alive()
        if self.draining:
            raise NotReadyError("the server is stopping")
        self.check_models_ready()

    def check_models_ready(self) -> None:
        self.catalog.check_ready()

    def scrape(self) -> bytes:
        """The metrics of all workers, in Prometheus's text format. It may block."""
        return self.peers.scrape() if self.peers.scrape else generate_latest(self.metrics.registry)

    async def predict(
        self,
        task: type[AnyTask],
        payload: object,
        trace: Trace | None = None,
        *,
        model: LoadedModel | None = None,
        timeout: float | None = None,
        route_defaults: Options | None = None,
        on_prepared: Callable[[Prepared[Any]], None] | None = None,
    ) -> Reply[Any]:
        """Answers a request given as plain data. Cancelling drops its sequences from the queue.

        Pass `model` if it is already leased from `router.lease`. `route_defaults` are the option
        defaults of another service's API. `on_prepared` is called with the tokenized request.
        Results may hold arrays: see `Task.plain`.
        """
        trace = trace or Trace()
        budget = RequestBudget(self.settings.limits)
        if not isinstance(payload, dict):
            raise InvalidRequestError('the request must be an object, such as {"inputs": ...}')
        if isinstance(inputs := payload.get("inputs"), list):
            budget.check("inputs", len(inputs), "max_inputs")
        limit = self.settings.request_timeout
        seconds = min(limit, timeout or limit)
        # Validate before choosing a model, so that a bad request loads nothing.
        checked = None if model else validate(task.request_type, payload)
        sent = SentRequest(task, payload, route_defaults, checked)
        wanted = checked.model if checked else None
        with (
            nullcontext(model) if model else await self.router.lease(wanted, trace, task, seconds)
        ) as model:
            other_labels = self.catalog.labels_of(model.name)
            bound, request = sent.bind(model, budget, other_labels)
            model.check_available()
            deadline = asyncio.get_running_loop().time() + seconds - trace.load
            work = Work(model, bound, request, budget, seconds, deadline, trace, on_prepared)
            try:
                results = await self._coalescer.run(work)
            except TimeoutError:
                whose = "--request-timeout" if seconds == limit else "the request's timeout"
                raise DeadlineExceededError(f"no answer within {seconds:g} s ({whose})") from None
        self.metrics.observe_results(model.reference, bound, results)
        capture = None
        if self._recorder and task.runs_model:
            exchange = Exchange(model.reference, bound, request, results, trace.request_id)
            capture = partial(self._recorder.offer, exchange)
        if task.runs_model and (shadow := self.catalog.shadow_of(model)):
            sizes = (bound.characters(item, request) for item in request.inputs)
            answered = Answered(sent, other_labels, model.manifest, results)
            self._shadows.offer(shadow, answered, sizes, capture)
        elif capture:
            capture(None)
        usage = Usage(tokens=budget.tokens)
        return Reply(model=model.name, version=model.version, results=results, usage=usage)

    async def _run(self, work: Work) -> list[Any]:
        model, task, request, trace = work.model, work.task, work.request, work.trace
        key_name = trace.key_name
        self._admit_early(work)
        started = time.perf_counter()
        characters = sum([task.characters(item, request) for item in request.inputs])
        if is_inline := characters <= INLINE_CHARACTERS:
            prepared = task.preprocess(request, work.budget)
        else:
            tokenize = partial(self._admit_and_preprocess, work)
            prepared = await self._tokenizers.run(tokenize, characters, work.seconds, key_name)
        if work.on_prepared:
            work.on_prepared(prepared)
        if not task.runs_model:
            trace.tokenize = time.perf_counter() - started
            return [encoded.decode([]) for encoded in prepared.encoded.values()]
        with closing(self.replies.open(key_name)) as reply:
            count_rechecks = partial(self.metrics.count_rechecks, model.reference)
            job = Job(
                prepared, trace.request_id, reply.add, task.reply_bytes, count_rechecks, key_name
            )
            is_admitted = is_inline and len(job.batch) == len(request.inputs)
            self._scheduler.submit(model, job, None if is_admitted else work.seconds)
            results = await asyncio.wrap_future(job.future)
        first_ran = job.started_at or job.queued_at
        trace.tokenize, trace.queue = job.queued_at - started, first_ran - job.queued_at
        now = time.perf_counter()
        trace.inference, trace.decoded = now - first_ran, now - trace.started
        return results

    def _admit_early(self, work: Work) -> None:
        """Checks capacity before tokenizing, at one sequence per input, to refuse cheaply."""
        rows = len(work.request.inputs)
        self._scheduler.admit(work.trace.key_name, work.model, rows, 0, work.seconds)

    def _admit_and_preprocess(self, work: Work) -> Prepared[Any]:
        self._admit_early(work)  # The queue may have filled while this waited for a thread.
        return work.task.preprocess(work.request, work.budget)


def passes(check: Callable[[], None]) -> bool:
    """Whether a health check passes, for transports that report health as a flag."""
    try:
        check()
    except NotReadyError:
        return False
    return True
