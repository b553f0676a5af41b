"""What the supervisor does for all its workers: decisions, shared weights and merged metrics."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from operator import add

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from berth.registry.controller import Controller, DesiredState, Follower, StoreReport
from berth.server.workers.channel import Descriptor
from berth.server.workers.member import Member

# A worker that takes longer to answer is reported with its previous metrics.
_SCRAPE_SECONDS = 2
# How the workers' values of a metric are joined. Any other is a sum.
_JOINED_BY: dict[str, Callable[[float, float], float]] = {
    "berth_models_loaded": max,
    "berth_models_failed": max,
    "berth_release": max,
    "berth_queue_wait_seconds": max,
    "process_max_fds": max,
    "process_start_time_seconds": min,
}


class Services(Collector):
    """The calls that workers make to the supervisor."""

    def __init__(self, members: dict[int, Member], controller: Controller) -> None:
        self._members, self._controller = members, controller
        self._files: dict[tuple[str, str], int] = {}
        self._reaped_metrics: list[Metric] = []
        self._deaths = 0
        self._files_lock, self._metrics_lock = threading.Lock(), threading.Lock()

    def sync(self, follower: Follower, report: StoreReport) -> DesiredState | None:
        """Passes a report to the controller, and closes the weights that no worker needs."""
        has_changed = report != follower.report
        desired = self._controller.sync(follower, report)
        if has_changed:
            with self._files_lock:
                in_use = self._controller.fingerprints_in_use()
                for key in [key for key in self._files if key[0] not in in_use]:
                    os.close(self._files.pop(key))
        return desired

    @property
    def revision(self) -> int:
        """The revision of the desired state, which every worker should hold."""
        return self._controller.desired.revision

    def open_shared(self, fingerprint: str, name: str) -> Descriptor:
        with self._files_lock:
            if (fingerprint, name) not in self._files:
                self._files[fingerprint, name] = os.memfd_create("berth-weights")
            return Descriptor(os.dup(self._files[fingerprint, name]))

    def reap(self, member: Member, *, has_died: bool) -> None:
        """Removes a worker that has ended, and keeps its counts in the totals."""
        with self._metrics_lock:
            del self._members[member.index]
            self._reaped_metrics = _merged([*self._reaped_metrics, *_lasting(member.metrics)])
            self._deaths += has_died

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        # Not under the lock, or scrapes that wait for a silent worker would delay its replacement.
        wait([m.scrape() for m in list(self._members.values()) if m.is_listening], _SCRAPE_SECONDS)
        with self._metrics_lock:
            members = list(self._members.values())
            serving = sum(member.is_listening for member in members)
            return [
                *_merged(
                    [*(f for member in members for f in member.metrics), *self._reaped_metrics]
                ),
                GaugeMetricFamily(
                    "berth_workers",
                    "Worker processes that are serving. Only with --workers.",
                    serving,
                ),
                CounterMetricFamily(
                    "berth_worker_deaths",
                    "Workers that died, or were killed for hanging. Only with --workers.",
                    self._deaths,
                ),
            ]


def _merged(families: Iterable[Metric]) -> list[Metric]:
    """Merges the workers' metrics into those of one server.

    prometheus_client's multiprocess mode drops custom collectors and gauges read from a function.
    """
    joined: dict[str, Metric] = {}
    positions: dict[object, int] = {}
    for family in families:
        if family.name not in joined:
            joined[family.name] = Metric(family.name, family.documentation, family.type)
        samples = joined[family.name].samples
        for sample in family.samples:
            position = positions.setdefault((sample.name, *sample.labels.items()), len(samples))
            if position == len(samples):
                samples.append(sample)
                continue
            join = min if sample.name.endswith("_created") else _JOINED_BY.get(sample.name, add)
            samples[position] = sample._replace(value=join(samples[position].value, sample.value))
    return list(joined.values())


def _lasting(families: Iterable[Metric]) -> list[Metric]:
    """The metrics to keep from a dead worker. Prometheus would read their drop as a restart."""
    kept = ("counter", "histogram")
    return [f for f in families if f.type in kept or f.name == "process_start_time_seconds"]
