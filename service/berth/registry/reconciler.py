"""The loop that brings one process's store and catalog to the desired state."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

from berth.registry.catalog import Catalog
from berth.registry.controller import Controller, DesiredState, Follower, StoreReport
from berth.registry.routes import Policy
from berth.registry.store import ModelT, Store
from berth.repository.layout import Repository

_IDLE_TICK_SECONDS = 0.125
# The tick while a switch waits for other workers.
_BUSY_TICK_SECONDS = 0.02


@dataclass(frozen=True)
class Link:
    """A process's connection to its controller, which with workers is in the supervisor."""

    sync: Callable[[StoreReport], DesiredState | None]
    generation: Sequence[int]

    @classmethod
    def local(cls, repository: Repository, policy: Policy) -> "Link":
        """A link to a new controller in this process."""
        generation, follower = [0], Follower(0)
        controller = Controller(repository, policy, generation)
        controller.followers.append(follower)
        return cls(partial(controller.sync, follower), generation)


class Reconciler(Generic[ModelT]):
    """A thread that reports the store to the controller, and applies the answer."""

    def __init__(
        self, link: Link, policy: Policy, store: Store[ModelT], catalog: Catalog[ModelT]
    ) -> None:
        self._link, self._store, self._catalog = link, store, catalog
        self._tick = min(_IDLE_TICK_SECONDS, policy.poll_interval or _IDLE_TICK_SECONDS)
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="berth-registry", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._store.changed.set()
        if self._thread.is_alive():
            self._thread.join()

    def settle(self) -> None:
        """Returns once no load or switch is outstanding."""
        with self._lock:
            while not self._reconcile():
                self._wait()

    def _run(self) -> None:
        while not self._is_closed:
            with self._lock:
                self._reconcile()
            self._wait()

    def _wait(self) -> None:
        is_switching = self._catalog.desired.proposed is not None
        self._store.changed.wait(
            min(self._tick, _BUSY_TICK_SECONDS) if is_switching else self._tick
        )

    def _reconcile(self) -> bool:
        """Applies each new desired state. Returns whether no load or switch is outstanding."""
        store, catalog = self._store, self._catalog
        while True:
            store.changed.clear()
            report = store.report(catalog.desired.revision)
            try:
                desired = self._link.sync(report)
            except (TimeoutError, ConnectionError):  # Without its controller, nothing changes.
                store.reconcile(())
                return False
            if desired:
                catalog.desired = desired
                store.want(desired.wanted, desired.standby)
            is_settled = catalog.desired.is_settled
            store.reconcile(report.failed if is_settled else ())
            if not desired or is_settled or self._is_closed:
                return is_settled
