"""Discovers, health-checks and load-balances the Triton replicas behind one host name.

gRPC's own balancing resolves a name again only after a disconnect, and knows nothing of model
versions. So the pool keeps a client for each address, and polls them itself.
"""

import asyncio
import copy
import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from berth.errors import BackendUnavailableError, BerthError
from berth.repository.layout import Reference

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_POLL_TIMEOUT_SECONDS = 5.0
_UNAVAILABLE = {str(grpc.StatusCode[name]) for name in ("UNAVAILABLE", "NOT_FOUND", "CANCELLED")}

T = TypeVar("T")


@dataclass(eq=False)
class LoadedCopy:
    """One version on one replica, until it is unloaded or loaded again."""

    address: str
    inferences: int = 0


@dataclass(eq=False)
class _Replica:
    address: str
    client: Any
    ready: dict[Reference, LoadedCopy] = field(default_factory=dict)
    healthy: bool = True
    health_check: asyncio.Task[None] | None = None
    calls: set[asyncio.Future[Any]] = field(default_factory=set)


class TritonPool:
    """A client for each replica. They run on their own event loop, which any thread may call."""

    def __init__(self, url: str, *, tls: bool = False, ca_file: Path | None = None) -> None:
        host, _, port = url.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise BerthError(f"--triton-url must be HOST:PORT of Triton's gRPC, not {url!r}.")
        self.url, self._host, self._port = url, host.strip("[]"), int(port)
        authorities = ca_file.read_bytes() if ca_file else None
        self._credentials = grpc.ssl_channel_credentials(authorities) if tls or ca_file else None
        self._replicas: list[_Replica] = []
        self._retired: list[_Replica] = []
        self._turn = 0
        self._accepts: Callable[[LoadedCopy], bool] = lambda _: True
        self.closed = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="berth-triton", daemon=True
        )
        self._thread.start()
        self._wait_for(self._first_poll())
        self._polls = asyncio.run_coroutine_threadsafe(self._keep_polling(), self._loop)

    def close(self) -> None:
        self.closed.set()
        self._wait_for(self._disconnect())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def only(self, accepts: Callable[[LoadedCopy], bool]) -> Self:
        """A view of this pool, which uses only the copies of a model that it `accepts`."""
        view = copy.copy(self)
        view._accepts = accepts
        return view

    def copies(self, model: Reference) -> list[LoadedCopy]:
        return [loaded for replica in self._replicas if (loaded := replica.ready.get(model))]

    def has(self, model: Reference) -> bool:
        return any(map(self._accepts, self.copies(model)))

    def call(self, model: Reference, action: Callable[[Any], Awaitable[T]]) -> T:
        """Runs `action(client)` on a replica that has `model`. Fails over to one other."""
        return self._wait_for(self._call(model, action))

    async def _disconnect(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        closings = (replica.client.close() for replica in self._replicas + self._retired)
        await asyncio.gather(*others, *closings, return_exceptions=True)

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _call(self, model: Reference, action: Callable[[Any], Awaitable[T]]) -> T:
        replica = None
        for _ in range(2):
            able = [
                other
                for other in self._replicas
                if other is not replica
                and model in other.ready
                and self._accepts(other.ready[model])
            ]
            if not able:
                break
            # Choose the least busy replica, and break ties by round robin.
            self._turn += 1
            first = self._turn % len(able)
            replica = min(able[first:] + able[:first], key=lambda replica: len(replica.calls))
            call = asyncio.ensure_future(action(replica.client))
            replica.calls.add(call)
            await asyncio.wait([call])
            replica.calls.remove(call)
            if not call.cancelled() and not _is_unavailable(call.exception()):
                return call.result()
            # The replica may only have been overloaded. A health check decides whether it stays.
            self._start_health_check(replica)
        if replica:
            raise BackendUnavailableError(f"Triton at {self.url} did not accept the batch")
        if self.copies(model):
            raise BackendUnavailableError(f"Triton at {self.url} has no verified copy of {model}")
        if any(other.healthy for other in self._replicas):
            raise BackendUnavailableError(f"Triton at {self.url} does not have {model} ready")
        raise BackendUnavailableError(f"Triton at {self.url} is unavailable")

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._poll()
            except Exception:
                logger.exception("Could not poll Triton at %s", self.url)

    async def _first_poll(self) -> None:
        await self._poll()
        await asyncio.gather(*map(self._start_health_check, self._replicas))

    async def _poll(self) -> None:
        known = {replica.address: replica for replica in self._replicas}
        addresses = await self._resolve() or list(known)  # If DNS fails, keep the last addresses.
        self._replicas[:] = [  # In place: views share the list.
            known.pop(address) if address in known else self._connect(address)
            for address in addresses
        ]
        self._retired += known.values()
        for replica in [replica for replica in self._retired if not replica.calls]:
            self._retired.remove(replica)
            await replica.client.close()
        for replica in self._replicas + self._retired:
            self._start_health_check(replica)

    def _start_health_check(self, replica: _Replica) -> asyncio.Task[None]:
        """Checks a replica in its own task, so that a hung replica delays no other."""
        if replica.health_check is None or replica.health_check.done():
            replica.health_check = asyncio.create_task(self._check_health(replica))
        return replica.health_check

    async def _resolve(self) -> list[str]:
        try:
            found = await self._loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        places = {(str(place[0]), self._port) for *_, place in found}
        return sorted(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip, port in places)

    def _connect(self, address: str) -> _Replica:
        options = [
            # Giving any option drops tritonclient's own message sizes.
            ("grpc.max_send_message_length", MAX_GRPC_MESSAGE_SIZE),
            ("grpc.max_receive_message_length", MAX_GRPC_MESSAGE_SIZE),
            ("grpc.initial_reconnect_backoff_ms", 250),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # We dial an address, but certificates and proxy rules speak of the name.
            ("grpc.ssl_target_name_override", self._host),
            ("grpc.enable_http_proxy", 0),
        ]
        return _Replica(
            address, InferenceServerClient(address, creds=self._credentials, channel_args=options)
        )

    async def _check_health(self, replica: _Replica) -> None:
        try:
            index = await replica.client.get_model_repository_index(
                client_timeout=_POLL_TIMEOUT_SECONDS
            )
        except InferenceServerException as error:
            if replica.healthy:
                logger.warning("Triton at %s is unavailable: %s", replica.address, error.message())
            replica.ready, replica.healthy = {}, False
            # A replica that refuses calls may still finish its work. A hung replica never will.
            if error.status() == str(grpc.StatusCode.DEADLINE_EXCEEDED):
                for call in replica.calls:
                    call.cancel()
            return
        if not replica.healthy:
            logger.info("Triton at %s is back", replica.address)
        counts, ready = await _inference_counts(replica.client), {}
        for model in (_reference(entry) for entry in index.models if entry.state == "READY"):
            loaded = replica.ready.get(model) or LoadedCopy(replica.address)
            # The count starts again when Triton, or just the model, is loaded between two polls.
            if (count := counts.get(model, loaded.inferences)) < loaded.inferences:
                loaded = LoadedCopy(replica.address)
            loaded.inferences, ready[model] = count, loaded
        replica.ready, replica.healthy = ready, True


async def _inference_counts(client: Any) -> dict[Reference, int]:
    with suppress(InferenceServerException):  # An operator may have restricted this API.
        statistics = await client.get_inference_statistics(client_timeout=_POLL_TIMEOUT_SECONDS)
        return {_reference(entry): entry.inference_count for entry in statistics.model_stats}
    return {}


def _reference(entry: Any) -> Reference:
    return Reference(entry.name, int(entry.version))


def _is_unavailable(error: BaseException | None) -> bool:
    return isinstance(error, InferenceServerException) and error.status() in _UNAVAILABLE
