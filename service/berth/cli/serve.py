"""`berth serve`"""

import os
from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

from berth.api.settings import GatewaySettings
from berth.cli.flags import DEFAULT_REPO, Repo, with_flag_groups
from berth.cli.logs import LogFormat, log_as_a_server
from berth.cli.sources import export_sources
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.options import Option
from berth.repository.layout import Reference, Repository


@with_flag_groups
def serve(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="Hub ids or folders to export first."),
    ] = None,
    repo: Repo = DEFAULT_REPO,
    model: Annotated[
        list[str] | None,
        Option("Options", "Serve only these; ready only with all.", metavar="NAME[@VERSION]"),
    ] = None,
    log_format: Annotated[
        LogFormat, Option("Logging", "auto: text on a terminal, JSON elsewhere.")
    ] = LogFormat.AUTO,
    access_log: Annotated[bool, Option("Logging", "Log a line for each prediction.")] = False,
    *,
    gateway: GatewaySettings,
    settings: Settings,
) -> None:
    """Serve the newest healthy version of every model.

    \b
    Example:
      berth serve dslim/bert-base-NER --http-port 8080
    """
    log = log_as_a_server(log_format, access=access_log)  # Before gRPC is imported.

    from berth.api import server
    from berth.engine.engine import Engine

    # Typer takes an empty variable for an unset one, which would leave the server open.
    api_key = os.environ.get("BERTH_API_KEY") if gateway.api_key is None else gateway.api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise BerthError("--api-key is empty. Give a key, or leave out the flag and BERTH_API_KEY.")
    gateway = replace(gateway, api_key=api_key)
    repository = Repository(repo)
    wanted = [Reference.parse(text) for text in model or ()]
    with server.claim_port(gateway.host, gateway.http_port, "--http-port") as listener:
        server.claim_port(gateway.host, gateway.grpc_port, "--grpc-port").close()
        export_sources(sources or [], repository)
        if not wanted and not repository.names():
            raise BerthError(f"there are no models in {repo}. Add one with: berth export SOURCE")
        # A bulk request is tokenized on all of the server's cores.
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        os.environ.setdefault("RAYON_NUM_THREADS", str(settings.threads))
        with closing(Engine(repository, settings, wanted)) as engine:
            engine.metrics.counter("log_lines_dropped", "Lines not written.", lambda: log.dropped)
            server.serve(engine, gateway, listener)
