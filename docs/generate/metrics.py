"""metrics.md, from the registry of a server that has every optional part turned on."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from berth.cli.logs import LogWriter
from berth.cli.serve import _open_engine
from berth.engine.peers import Peers
from berth.engine.settings import Settings
from berth.repository.layout import Repository
from berth.server.gateway import Gateway
from berth.server.settings import GatewaySettings
from berth.server.workers.services import Services
from docs.generate.markdown import codes, prose, table

_INTRODUCTION = """\
# Metrics

```sh
curl localhost:8000/metrics
```

`/metrics` has these metrics in Prometheus's text format, beside the usual `process_...` ones. A
metric with labels appears once it has a value. Sum over `version` for a model's total.
[Operations](operations.md) says how to scrape a server that has API keys, and
[Deployment](deployment.md) has a dashboard and alerts. `berth tei` adds TEI's own `te_...` metrics:
see [Move from TEI](guides/move-from-tei.md)."""


def page() -> Iterator[str]:
    yield _INTRODUCTION
    rows = []
    for family, labels in _families():
        if not family.name.startswith("process_"):
            name = family.name + ("_total" if family.type == "counter" else "")
            rows.append((f"`{name}`", family.type, codes(labels), prose(family.documentation)))
    yield table(("Metric", "Type", "Labels", "Meaning"), sorted(rows))


def _families() -> list[tuple[Any, tuple[str, ...]]]:
    """Each metric with its label names, which prometheus_client has no public way to give."""
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys")
        keys.write_text("docs 0123456789abcdef\n")
        repository, settings = Repository(Path(folder, "repo")), GatewaySettings(api_key_file=keys)
        log = LogWriter()
        with (
            closing(_open_engine(repository, [], log, settings, Settings(), Peers())) as engine,
            closing(Gateway(engine, settings)),
        ):
            collectors = [*engine.metrics.registry._collector_to_names, Services({}, None)]
            return [
                (family, getattr(collector, "_labelnames", getattr(family, "_labelnames", ())))
                for collector in collectors
                for family in collector.collect()
            ]
