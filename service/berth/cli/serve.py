"""`berth serve`"""

import subprocess
import sys
from contextlib import closing
from typing import Annotated

import typer

from berth.api.settings import GatewaySettings
from berth.backends.cores import usable_cores
from berth.cli.flags import DEFAULT_REPO, Repo, setting
from berth.engine.runtimes import RUNTIMES
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.repository.layout import Reference, Repository
from berth.tasks.base import RequestLimits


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
    backend: Annotated[str, setting("backend", f"{', '.join(RUNTIMES)}.")] = Settings.backend,
    host: Annotated[str, setting("host", "The address to listen on.")] = GatewaySettings.host,
    http_port: Annotated[
        int, setting("http-port", "0 takes a free one.", min=0, max=65535)
    ] = GatewaySettings.http_port,
    api_key: Annotated[
        str | None, setting("api-key", "Require this bearer key, except for health and metrics.")
    ] = None,
    threads: Annotated[
        int | None, setting("threads", "Cores for inference. Default: the CPU quota.", min=1)
    ] = None,
    max_batch_size: Annotated[
        int, setting("max-batch-size", "Rows in a batch.", min=1)
    ] = Settings.max_batch_size,
    max_batch_tokens: Annotated[
        int, setting("max-batch-tokens", "Tokens in a batch, not counting padding.", min=1)
    ] = Settings.max_batch_tokens,
    max_queue_wait: Annotated[
        float, setting("max-queue-wait", "Seconds of expected wait past which to refuse.", min=0)
    ] = Settings.max_queue_wait,
    request_timeout: Annotated[
        float, setting("request-timeout", "Seconds after which a request is dropped.", min=0.001)
    ] = Settings.request_timeout,
    max_body_bytes: Annotated[
        int, setting("max-body-bytes", "Bytes in a request.", min=1)
    ] = GatewaySettings.max_body_bytes,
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
) -> None:
    """Serve the newest healthy version of every model."""
    from berth.api import server
    from berth.engine.engine import Engine

    if api_key is not None and not api_key.strip():
        raise BerthError("--api-key is empty. Give a key, or leave the flag out.")
    gateway = GatewaySettings(host, http_port, api_key, max_body_bytes)
    settings = Settings(
        backend=backend,
        threads=threads or usable_cores(),
        max_batch_size=max_batch_size,
        max_batch_tokens=max_batch_tokens,
        max_queue_wait=max_queue_wait,
        request_timeout=request_timeout,
        limits=RequestLimits(max_inputs, max_request_tokens, max_top_k, max_masks),
    )
    repository = Repository(repo)
    wanted = [Reference.parse(text) for text in model or ()]
    with server.claim_port(host, http_port) as listener:
        for source in sources or ():
            _export(source, repository)
        if not wanted and not repository.names():
            raise BerthError(f"there are no models in {repo}. Add one with: berth export SOURCE")
        with closing(Engine(repository, settings, wanted)) as engine:
            server.serve(engine, gateway, listener)


def _export(source: str, repository: Repository) -> None:
    """In a process of its own, so that the server never carries transformers or torch."""
    status = subprocess.call(
        [
            sys.executable,
            "-P",
            "-m",
            "berth",
            "export",
            "--if-changed",
            f"--repo={repository.root}",
            "--",
            source,
        ]
    )
    if status:
        raise typer.Exit(status)
