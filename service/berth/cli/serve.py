"""`berth serve`"""

import logging
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.backends.nvidia import log_unused_gpu
from berth.cli.command import Command
from berth.cli.flags import DEFAULT_REPO, Repo
from berth.cli.logs import LogFormat, LogWriter, log_as_a_server
from berth.cli.sources import export_sources
from berth.engine.capture.folder import prepare_capture_folder
from berth.engine.peers import Peers
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.options import setting
from berth.repository.layout import Reference, Repository
from berth.server.keys import read_key_file
from berth.server.ports import claim_listeners, claim_port
from berth.server.settings import GatewaySettings, TeiGatewaySettings
from berth.server.tracing import check_otel_variables

if TYPE_CHECKING:
    from berth.engine.engine import Engine

logger = logging.getLogger(__name__)

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class _ServeCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(word.partition("=")[0] == "--model-id" for word in args):
            raise BerthError(
                "--model-id is a flag of Text Embeddings Inference. Use berth tei in place of "
                "berth serve: it takes all of TEI's flags."
            )
        return super().parse_args(ctx, args)


COMMAND = _ServeCommand


def serve(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="Hub ids or folders to export first."),
    ] = None,
    repo: Repo = DEFAULT_REPO,
    model: Annotated[
        list[str] | None,
        setting(
            "Options",
            "Serve only this model or version, and be ready only once it can serve. Repeatable.",
            metavar="NAME[@VERSION]",
        ),
    ] = None,
    log_format: Annotated[
        LogFormat, setting("Logging", "auto: text on a terminal, JSON elsewhere.")
    ] = LogFormat.AUTO,
    access_log: Annotated[bool, setting("Logging", "Log a line for each prediction.")] = False,
    *,
    gateway: GatewaySettings,
    settings: Settings,
) -> None:
    """Serve the live version of every model.

    \b
    Example:
      berth serve dslim/bert-base-NER --http-port 8080
    """
    log = log_as_a_server(log_format, access=access_log)  # Before gRPC is imported.
    prepare_capture_folder(settings.capture)
    check_otel_variables()
    gateway = with_checked_keys(gateway)
    _check_teis_key_is_not_lost(gateway)
    repository = Repository(repo)
    wanted = [Reference.parse(text) for text in model or ()]
    with claim_listeners(gateway):  # A port that is taken is not worth an export.
        claim_port(gateway.host, gateway.grpc_port, "--grpc-port").close()
    export_sources(sources or [], repository)
    if not wanted and not repository.names():
        fix = "Add one with: berth export SOURCE"
        if "MODEL_ID" in os.environ:
            fix = "To serve MODEL_ID as TEI does, run: berth tei"
        raise BerthError(f"there are no models in {repo}. {fix}")
    run_server(repository, wanted, gateway, settings, log, log_format, access_log)


def run_server(
    repository: Repository,
    wanted: list[Reference],
    gateway: GatewaySettings,
    settings: Settings,
    log: LogWriter,
    log_format: LogFormat,
    access_log: bool,
) -> None:
    """Serves in this process or in workers, until a signal comes."""
    log_unused_gpu(settings)
    if gateway.workers == 1:
        from berth.server import server

        with (
            claim_listeners(gateway) as listeners,
            closing(_open_engine(repository, wanted, log, gateway, settings, Peers())) as engine,
        ):
            server.serve(engine, gateway, listeners)
        return

    from berth.server.workers.supervisor import supervise

    open_engine = partial(_open_in_worker, repository, wanted, log_format, access_log, gateway)
    supervise(open_engine, repository, wanted, settings, gateway)


def given_key(flag: str | None, variable: str) -> str | None:
    """The API key from `--api-key`, or else from `variable`. An empty key is an error."""
    # Typer takes an empty variable for an unset one, which would leave the server open.
    key = os.environ.get(variable) if flag is None else flag
    if key is not None and not (key := key.strip()):
        raise BerthError(f"--api-key is empty. Give a key, or leave out the flag and {variable}.")
    return key


def with_checked_keys(gateway: GatewaySettings) -> GatewaySettings:
    api_key = given_key(gateway.api_key, "BERTH_API_KEY")
    if gateway.api_key_file:
        read_key_file(gateway.api_key_file)
    elif "BERTH_API_KEY_FILE" in os.environ:
        raise BerthError("BERTH_API_KEY_FILE is empty. Give a file, or unset it.")
    return replace(gateway, api_key=api_key)


def _check_teis_key_is_not_lost(gateway: GatewaySettings) -> None:
    """`API_KEY` protects a TEI server. `serve` does not read it: other programs use it too."""
    if "API_KEY" not in os.environ or os.environ["API_KEY"].strip() == gateway.api_key:
        return
    said = "API_KEY is set, and only berth tei reads it."
    if gateway.api_key or gateway.api_key_file:
        logger.warning("%s This server takes only its own keys.", said)
    elif gateway.host in _LOOPBACK and "MODEL_ID" not in os.environ:
        logger.warning("%s This server asks for no key. To require one, set BERTH_API_KEY.", said)
    else:
        raise BerthError(
            f"{said} This server would answer without a key. Set BERTH_API_KEY, or run berth tei. "
            "To serve with no key, unset API_KEY."
        )


def _open_engine(
    repository: Repository,
    wanted: list[Reference],
    log: LogWriter,
    gateway: GatewaySettings,
    settings: Settings,
    peers: Peers,
) -> "Engine":
    from berth.engine.engine import Engine

    # A bulk request is tokenized on all of this process's cores.
    os.environ["RAYON_NUM_THREADS"] = str(settings.threads)
    # A probe with no client certificate sees only whether the port is open. TEI opens it last too.
    is_tei = isinstance(gateway, TeiGatewaySettings)
    loads_first = is_tei or bool(gateway.tls_client_ca_file)
    engine = Engine(repository, settings, wanted, peers, loads_first=loads_first)
    if is_tei and (failures := engine.catalog.failures):  # No other version will ever come.
        engine.close()
        raise BerthError(f"the model cannot be loaded: {next(iter(failures.values()))}")
    engine.metrics.counter(
        "log_lines_dropped",
        "Log lines that were dropped, because the log could not take them.",
        lambda: log.dropped,
    )
    return engine


def _open_in_worker(
    repository: Repository,
    wanted: list[Reference],
    log_format: LogFormat,
    access_log: bool,
    gateway: GatewaySettings,
    settings: Settings,
    peers: Peers,
) -> "Engine":
    log = log_as_a_server(log_format, access=access_log)
    if gateway.api_key_file:  # A worker that replaces a dead one waits for a usable file.
        read_key_file(gateway.api_key_file)
    return _open_engine(repository, wanted, log, gateway, settings, peers)
