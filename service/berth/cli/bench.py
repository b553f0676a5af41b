"""`berth bench`"""

import json
from typing import Annotated

import typer

from berth.cli.flag_groups import EngineFlags, ModelName
from berth.cli.terminal import table
from berth.options import Option


def bench(
    model: ModelName,
    *,
    tokens: Annotated[int, Option("Tokens in each text.", min=2)] = 32,
    seconds: Annotated[
        float, Option("Seconds to measure latency, and again to measure throughput.", min=0)
    ] = 5.0,
    as_json: Annotated[bool, Option("Print the figures as JSON.", flag="--json")] = False,
    engine: EngineFlags,
) -> None:
    """Time a model on each backend that is installed here, with no HTTP and no tokenizing.

    \b
    Example:
      berth bench tickets --tokens 128
    """
    from berth.backends.race import cpu_name
    from berth.library.timing import time_runtimes

    with engine.finding(model, {}) as pending:
        length = min(tokens, pending.manifest.limits.max_length)
        timings = time_runtimes(pending, length, seconds)
        name = pending.found.source or str(pending.found.reference)
    if as_json:
        report = {"model": name, "cpu": cpu_name(), "threads": engine.threads, "tokens": length}
        typer.echo(json.dumps(report | {"runtimes": [vars(each) for each in timings]}))
        return
    settings = pending.settings
    is_local = settings.backend_class == settings.registration.cpu and not settings.remote
    where = f", on {engine.threads} cores of {cpu_name()}" * is_local
    only_int8 = ", without recheck" * bool(pending.manifest.recheck)
    typer.echo(f"{name}{where}, with texts of {length} tokens{only_int8}")
    rows = [
        [t.runtime, f"{t.latency_ms:.2f}", f"{t.texts_per_second:.1f}", "yes" * t.is_default]
        for t in timings
    ]
    typer.echo(table([["backend", "latency, ms", "texts/s", "default"], *rows]))
