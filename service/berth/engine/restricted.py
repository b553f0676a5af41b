"""The engine as an API key with patterns sees it."""

from collections.abc import Iterable
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from berth.engine.engine import Engine
from berth.errors import NotReadyError
from berth.registry.catalog import RestrictedCatalog


class RestrictedEngine(Engine):
    """An engine that has only the models whose names match `patterns`.

    The server gives a request this in place of the whole engine, so no route checks access itself.
    It has a catalog and a router of its own, and shares all else with `whole`.
    """

    def __init__(self, whole: Engine, key_name: str, patterns: Iterable[str]) -> None:
        self._whole, self._key_name = whole, key_name
        self.catalog = RestrictedCatalog(whole.catalog, patterns)
        self.router = whole.router.through(self.catalog)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def check_models_ready(self) -> None:
        """Readiness is the whole server's. Its cause is told only if that is the key's own."""
        try:
            return self._whole.check_models_ready()
        except NotReadyError:
            pass
        self.catalog.check_ready()
        raise NotReadyError("the server is not ready. Its log says why.")

    def scrape(self) -> bytes:
        """The series of the key's own models and requests. The server's totals are left out."""
        families = list(text_string_to_metric_families(self._whole.scrape().decode()))
        for family in families:
            family.samples = [sample for sample in family.samples if self._may_see(sample.labels)]
        return generate_latest(_Collected([family for family in families if family.samples]))

    def _may_see(self, labels: dict[str, str]) -> bool:
        if labels.get("key", self._key_name) != self._key_name:
            return False
        return self.catalog.reaches(model) if (model := labels.get("model")) else "key" in labels


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
