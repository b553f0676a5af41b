"""`berth serve`"""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from berth.api.settings import GatewaySettings
from berth.api.tls import Tls
from berth.backends.cores import usable_cores
from berth.cli import flags
from berth.cli.flags import DEFAULT_REPO, Repo, setting
from berth.cli.logs import LogFormat, log_as_a_server
from berth.cli.sources import export_sources
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.repository.layout import Reference, Repository
from berth.tasks.base import RequestLimits

_DAY = 24 * 60 * 60


def serve(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="Hub ids or folders to export first."),
    ] = None,
    repo: Repo = DEFAULT_REPO,
    model: Annotated[
        list[str] | None,
        setting("model", "Serve only these, and be ready only with all.", metavar="NAME[@VERSION]"),
    ] = None,
    backend: flags.Backend = Settings.backend,
    device: flags.Device = None,
    triton_url: flags.TritonUrl = None,
    triton_tls: flags.TritonTls = False,
    triton_ca_file: flags.TritonCaFile = None,
    triton_batches: Annotated[
        int, setting("triton-batches", "Batches in flight to Triton.", min=1)
    ] = Settings.triton_batches,
    cache_dir: flags.CacheDir = None,
    poll_interval: Annotated[
        float,
        setting("poll-interval", "Seconds between looks for new versions; 0 for none.", min=0),
    ] = Settings.poll_interval,
    host: Annotated[str, setting("host", "The address to listen on.")] = GatewaySettings.host,
    http_port: Annotated[
        int, setting("http-port", "0 takes a free one.", min=0, max=65535)
    ] = GatewaySettings.http_port,
    grpc_port: Annotated[
        int, setting("grpc-port", "0 takes a free one.", min=0, max=65535)
    ] = GatewaySettings.grpc_port,
    api_key: Annotated[
        str | None, setting("api-key", "Require this bearer key, except for health and metrics.")
    ] = None,
    tls_cert_file: Annotated[
        Path | None, setting("tls-cert-file", "Speak TLS on both ports, with this PEM chain.")
    ] = None,
    tls_key_file: Annotated[Path | None, setting("tls-key-file", "The chain's key.")] = None,
    tls_client_ca_file: Annotated[
        Path | None, setting("tls-client-ca-file", "Require client certificates from these.")
    ] = None,
    drain_delay: Annotated[
        float, setting("drain-delay", "Seconds to go on accepting after SIGTERM.", min=0)
    ] = GatewaySettings.drain_delay,
    log_format: Annotated[
        LogFormat, setting("log-format", "auto: text on a terminal, JSON elsewhere.")
    ] = LogFormat.AUTO,
    access_log: Annotated[bool, setting("access-log", "Log a line for each prediction.")] = False,
    threads: flags.Threads = None,
    max_batch_size: flags.MaxBatchSize = Settings.max_batch_size,
    max_batch_tokens: flags.MaxBatchTokens = None,
    max_queue_wait: Annotated[
        float, setting("max-queue-wait", "Seconds of expected wait past which to refuse.", min=0)
    ] = Settings.max_queue_wait,
    request_timeout: Annotated[
        float, setting("request-timeout", "Seconds after which a request is dropped.", min=0.001)
    ] = Settings.request_timeout,
    max_body_bytes: Annotated[
        int, setting("max-body-bytes", "Bytes in a request.", min=1)
    ] = GatewaySettings.max_body_bytes,
    max_pending_bytes: Annotated[
        int, setting("max-pending-bytes", "Bytes in all the requests in progress.", min=1)
    ] = GatewaySettings.max_pending_bytes,
    max_json_depth: Annotated[
        int, setting("max-json-depth", "Levels of nesting in a body.", min=8, max=500)
    ] = GatewaySettings.max_json_depth,
    max_connections: Annotated[
        int, setting("max-connections", "On each port.", min=1, max=2**31 - 1)
    ] = GatewaySettings.max_connections,
    max_connection_age: Annotated[
        int,
        setting(
            "max-connection-age", "Seconds until clients reconnect; 0 for never.", min=0, max=_DAY
        ),
    ] = GatewaySettings.max_connection_age,
    read_timeout: Annotated[
        float,
        setting("read-timeout", "Seconds to send a request, or take a reply.", min=0.1, max=_DAY),
    ] = GatewaySettings.read_timeout,
    max_inputs: Annotated[
        int, setting("max-inputs", "Inputs in a request.", min=1)
    ] = RequestLimits.max_inputs,
    max_request_tokens: Annotated[
        int, setting("max-request-tokens", "Tokens in all of a request's rows.", min=1)
    ] = RequestLimits.max_request_tokens,
    max_top_k: Annotated[
        int, setting("max-top-k", "Answers or candidates that a request may ask for.", min=1)
    ] = RequestLimits.max_top_k,
    max_masks: Annotated[
        int, setting("max-masks", "Masks in a text.", min=1)
    ] = RequestLimits.max_masks,
    max_labels: Annotated[
        int, setting("max-labels", "Labels in a zero-shot request.", min=1)
    ] = RequestLimits.max_labels,
    max_reply_bytes: Annotated[
        int, setting("max-reply-bytes", "Bytes in a reply.", min=1)
    ] = RequestLimits.max_reply_bytes,
    max_pending_reply_bytes: Annotated[
        int, setting("max-pending-reply-bytes", "Bytes in all the replies not yet taken.", min=1)
    ] = RequestLimits.max_pending_reply_bytes,
) -> None:
    """Serve the newest healthy version of every model."""
    log = log_as_a_server(log_format, access=access_log)  # Before gRPC is imported.

    from berth.api import server
    from berth.engine.engine import Engine

    # Typer takes an empty variable for an unset one, which would leave the server open.
    api_key = os.environ.get("BERTH_API_KEY") if api_key is None else api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise BerthError("--api-key is empty. Give a key, or leave out the flag and BERTH_API_KEY.")
    gateway = GatewaySettings(
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        api_key=api_key,
        tls=Tls.from_flags(tls_cert_file, tls_key_file, tls_client_ca_file),
        max_body_bytes=max_body_bytes,
        max_pending_bytes=max_pending_bytes,
        max_json_depth=max_json_depth,
        max_connections=max_connections,
        max_connection_age=max_connection_age,
        read_timeout=read_timeout,
        drain_delay=drain_delay,
    )
    settings = Settings(
        backend=backend,
        device=device,
        triton_url=triton_url,
        triton_tls=triton_tls,
        triton_ca_file=triton_ca_file,
        triton_batches=triton_batches,
        cache_dir=cache_dir or Settings().cache_dir,
        poll_interval=poll_interval,
        threads=threads or usable_cores(),
        max_batch_size=max_batch_size,
        max_batch_tokens=max_batch_tokens,
        max_queue_wait=max_queue_wait,
        request_timeout=request_timeout,
        limits=RequestLimits(
            max_inputs=max_inputs,
            max_request_tokens=max_request_tokens,
            max_top_k=max_top_k,
            max_masks=max_masks,
            max_labels=max_labels,
            max_reply_bytes=max_reply_bytes,
            max_pending_reply_bytes=max_pending_reply_bytes,
        ),
    )
    repository = Repository(repo)
    wanted = [Reference.parse(text) for text in model or ()]
    with server.claim_port(host, http_port, "--http-port") as listener:
        server.claim_port(host, grpc_port, "--grpc-port").close()
        export_sources(sources or [], repository)
        if not wanted and not repository.names():
            raise BerthError(f"there are no models in {repo}. Add one with: berth export SOURCE")
        with closing(Engine(repository, settings, wanted)) as engine:
            engine.metrics.counter("log_lines_dropped", "Lines not written.", lambda: log.dropped)
            server.serve(engine, gateway, listener)
