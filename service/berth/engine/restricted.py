"""A view of the engine for an API key that may use only some models."""

import re
from collections.abc import Iterable
from typing import Any

from berth.engine.engine import Engine
from berth.errors import NotReadyError
from berth.registry.catalog import RestrictedCatalog

# prometheus_client's parser would rename TEI's counters, so lines are kept as they are.
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
# Comments name no model. Only `berth tei` has `te_*` metrics, and it shows them to anyone.
_PUBLIC_LINES = ("# ", "te_")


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
        """Checks the whole server's readiness, but names a cause only in the key's own models."""
        try:
            return self._whole.check_models_ready()
        except NotReadyError:
            pass
        self.catalog.check_ready()
        raise NotReadyError("the server is not ready. Its log says why.")

    def scrape(self) -> bytes:
        """The series of the key's own models and requests. The server's totals are left out."""
        lines = self._whole.scrape().decode().split("\n")
        return "".join(f"{line}\n" for line in lines if self._may_see(line)).encode()

    def _may_see(self, line: str) -> bool:
        if line.startswith(_PUBLIC_LINES):
            return True
        labels = dict(_LABEL.findall(line))
        if labels.get("key", self._key_name) != self._key_name:
            return False
        return self.catalog.reaches(model) if (model := labels.get("model")) else "key" in labels
