"""`berth tei`"""

import ipaddress
import logging
import os
import re
import sys
from contextlib import ExitStack
from dataclasses import fields, replace
from errno import EACCES
from pathlib import Path, PurePosixPath
from typing import Any

import typer

from berth.backends.base import Backend, start_backend
from berth.cli.flags import with_flags
from berth.cli.logs import LogFormat, log_as_a_server
from berth.cli.serve import given_key, run_server, with_checked_keys
from berth.cli.tei_flags import TeiCommand, TeiFlags
from berth.engine.settings import Settings
from berth.errors import BerthError, clip
from berth.exporter.options import ExportOptions
from berth.protocols.tei.options import RouterOptions
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import Manifest
from berth.repository.triton_config import GPU_BATCH_ROWS, GPU_BATCH_TOKENS
from berth.server.ports import claim_port
from berth.server.settings import GatewaySettings, TeiGatewaySettings
from berth.server.tracing import check_otel_variables
from berth.tasks.prompts import LONGEST_PROMPT

logger = logging.getLogger(__name__)

COMMAND = TeiCommand

_PRECISIONS: dict[str, Any] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_LEVELS = {"trace": "INFO", "debug": "INFO", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def tei(flags: TeiFlags) -> None:
    """Export and serve one model, with the flags of Text Embeddings Inference (TEI).

    BERTH_* variables set what TEI has no flag for, such as BERTH_BACKEND and BERTH_WORKERS.

    \b
    Example:
      berth tei --model-id sentence-transformers/all-MiniLM-L6-v2 --port 8080
    """
    gateway, settings, access_log = _from_berths_variables()
    log_format = LogFormat.JSON if flags.json_output else LogFormat.TEXT
    log = log_as_a_server(log_format, access=access_log)
    _set_log_level()
    _check(flags, settings)
    _set_library_variables(flags)
    check_otel_variables()
    gateway, settings = _gateway(flags, gateway), _settings(flags, settings)
    _check_port(gateway)
    with ExitStack() as in_use:
        repository, router = _export(flags, settings, in_use)
        own = {field.name: getattr(gateway, field.name) for field in fields(gateway)}
        gateway = TeiGatewaySettings(**own, router=router)
        run_server(repository, [], gateway, settings, log, log_format, access_log)


def _from_berths_variables() -> tuple[GatewaySettings, Settings, bool]:
    """Reads the `BERTH_*` variables as `berth serve` with no flags would."""
    found = []

    def variables(
        access_log: bool = typer.Option(False, envvar="BERTH_ACCESS_LOG"),
        *,
        gateway: GatewaySettings,
        settings: Settings,
    ) -> None:
        found.append((gateway, settings, access_log))

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(with_flags(variables))
    app([], prog_name="berth serve", standalone_mode=False)
    return found[0]


def _set_log_level() -> None:
    level = os.environ.get("LOG_LEVEL", "").lower() or "info"
    if level not in _LEVELS:
        logger.warning("LOG_LEVEL is ignored: Berth takes only %s.", ", ".join(_LEVELS))
    logging.getLogger("berth").setLevel(_LEVELS.get(level, "INFO"))


def _check(flags: TeiFlags, settings: Settings) -> None:
    """Refuses what needs no checkpoint to be found wrong."""
    if not flags.model_id:
        raise BerthError("--model-id is empty.")
    if flags.default_prompt is not None and flags.default_prompt_name is not None:
        raise BerthError("give --default-prompt or --default-prompt-name, not both.")
    if (dense := PurePosixPath(flags.dense_path or "")).is_absolute() or ".." in dense.parts:
        raise BerthError("--dense-path must be a folder inside the model, such as 2_Dense_256.")
    if settings.remote:
        raise BerthError(
            f"berth tei runs its model itself. Unset BERTH_BACKEND={settings.backend}."
        )
    if flags.dtype == "bfloat16" and _is_on_gpu(settings) and settings.backend != "torch":
        raise BerthError("--dtype bfloat16 needs BERTH_BACKEND=torch, which the torch image sets.")
    if _is_on_gpu(settings):  # A missing driver is not worth a download.
        start_backend(settings).close()


def _set_library_variables(flags: TeiFlags) -> None:
    """huggingface_hub and OpenTelemetry read their settings from the environment."""
    if token := flags.hf_token or flags.hf_api_token:
        os.environ["HF_TOKEN"] = token
    if flags.json_output or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if flags.otlp_endpoint:
        os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = flags.otlp_endpoint
        os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "grpc"
        os.environ["OTEL_SERVICE_NAME"] = flags.otlp_service_name


def _gateway(flags: TeiFlags, berths: GatewaySettings) -> GatewaySettings:
    metrics_port = berths.metrics_port if flags.prometheus_port is None else flags.prometheus_port
    # Typer takes an empty variable for an unset one. TEI then allows no origin.
    usual = [] if "CORS_ALLOW_ORIGIN" in os.environ else berths.cors_allow_origin or ["*"]
    berths = with_checked_keys(berths)
    return replace(
        berths,
        host=_host(flags.hostname),
        http_port=flags.port,
        grpc_port=0,
        metrics_port=None if flags.port and metrics_port == flags.port else metrics_port,
        api_key=_api_key(flags.api_key, berths.api_key),
        cors_allow_origin=flags.cors_allow_origin or usual,
        max_body_bytes=flags.payload_limit,
        max_pending_bytes=max(berths.max_pending_bytes, flags.payload_limit),
    )


def _api_key(given: str | None, berths: str | None) -> str | None:
    if (key := given_key(given, "API_KEY")) is None:
        return berths
    if berths not in (None, key):
        raise BerthError("--api-key, or API_KEY, differs from BERTH_API_KEY. Give only one.")
    return key


def _host(hostname: str | None) -> str:
    """TEI ignores a hostname that is no IP address, since Docker sets HOSTNAME to a name."""
    try:
        return str(ipaddress.ip_address(hostname or ""))
    except ValueError:
        host = os.environ.get("BERTH_HOST") or "0.0.0.0"
        if hostname and hostname != os.environ.get("HOSTNAME"):
            logger.warning("--hostname is not an IP address, so Berth listens on %s.", host)
        return host


def _check_port(gateway: GatewaySettings) -> None:
    """Reports a port that cannot be had before the download, and under TEI's flag."""
    for flag, port in (("--port", gateway.http_port), ("--prometheus-port", gateway.metrics_port)):
        try:
            claim_port(gateway.host, port or 0, flag).close()
        except BerthError as error:
            message = str(error).replace("--host ", "--hostname ")
            if getattr(error.__cause__, "errno", None) == EACCES:
                message += (
                    " Or let this user open low ports, with the container's sysctl "
                    "net.ipv4.ip_unprivileged_port_start=0."
                )
            raise BerthError(message) from error


def _settings(flags: TeiFlags, berths: Settings) -> Settings:
    """TEI's limits on a batch are upper bounds. Berth's smaller batches are faster on a CPU."""
    rows, tokens = Backend.batch_rows, Backend.batch_tokens
    if _is_on_gpu(berths):
        rows, tokens = GPU_BATCH_ROWS, GPU_BATCH_TOKENS
    rows, tokens = berths.max_batch_size or rows, berths.max_batch_tokens or tokens
    # `/similarity` has one more input than its batch.
    inputs = max(berths.limits.max_inputs, flags.max_client_batch_size + 1)
    return replace(
        berths,
        poll_interval=0,
        max_batch_size=min(rows, flags.max_batch_requests or rows),
        max_batch_tokens=min(tokens, flags.max_batch_tokens),
        limits=replace(berths.limits, max_inputs=inputs),
    )


def _is_on_gpu(settings: Settings) -> bool:
    return settings.backend_class != settings.registration.cpu


def _export(
    flags: TeiFlags, settings: Settings, in_use: ExitStack
) -> tuple[Repository, RouterOptions]:
    from huggingface_hub.constants import HF_HUB_CACHE

    from berth.cli.tei_export import cached_export
    from berth.exporter.tei.export import TeiExport
    from berth.exporter.tei.files import find_files, is_writable

    dtype = (flags.dtype or "float16") if _is_on_gpu(settings) else "float32"
    if flags.dtype not in (None, dtype):
        logger.warning("--dtype %s has no effect on a CPU: Berth runs float32.", flags.dtype)
    name, dense_path = _name_of(flags.model_id), flags.dense_path and flags.dense_path.rstrip("/")
    wanted = TeiExport(
        name=name,
        unpooled_name=f"{name}.tokens",
        pooling=flags.pooling,
        dense_path=dense_path,
        max_batch_tokens=flags.max_batch_tokens,
        precision=_PRECISIONS[dtype],
        may_use_fp32=flags.dtype is None and dtype == "float16",
        may_shorten=flags.auto_truncate == "true",
    )
    logger.info("Reading %s", flags.model_id)
    given, spare = flags.huggingface_hub_cache, settings.cache_dir
    files = find_files(
        flags.model_id, flags.revision, dense_path, given or Path(HF_HUB_CACHE), spare / "hub"
    )
    cache_dir = given / "berth" if given and is_writable(given / "berth") else spare
    repository, manifest = cached_export(files, wanted, cache_dir, in_use)
    logger.info("Inputs hold up to %d tokens", manifest.limits.max_length)
    has_unpooled = repository.versions(wanted.unpooled_name)
    if manifest.task == "embedding" and not has_unpooled:
        logger.warning("/embed_all is unavailable. To export it again, delete %s.", repository.root)
    return repository, RouterOptions(
        name=name,
        unpooled=Reference(wanted.unpooled_name, 1) if has_unpooled else None,
        is_classifier=manifest.vectors is None,
        served_model_name=flags.served_model_name or flags.model_id,
        max_concurrent_requests=flags.max_concurrent_requests,
        max_client_batch_size=flags.max_client_batch_size,
        auto_truncate=flags.auto_truncate == "true",
        default_prompt=_default_prompt(flags, manifest),
    )


def _name_of(model_id: str) -> str:
    """The model's name on Berth's own routes: the last part of its id, made valid."""
    name = ExportOptions.model_validate({"source": model_id}).reference.name
    return re.sub(r"[^A-Za-z0-9._-]", "-", name).lstrip("._-")[:100] or "model"


def _default_prompt(flags: TeiFlags, manifest: Manifest) -> str:
    name, prompts = flags.default_prompt_name, manifest.all_prompts
    if (name or flags.default_prompt) and manifest.vectors is None:
        flag = "--default-prompt-name" if name else "--default-prompt"
        raise BerthError(f"{flag} is for embedding models, and this is a {manifest.task} model.")
    if name and name not in prompts:
        known = ", ".join(prompts) or "none"
        raise BerthError(f"--default-prompt-name: there is no {clip(name)!r}. Prompts: {known}.")
    prompt = prompts[name] if name else flags.default_prompt or ""
    if len(prompt) > LONGEST_PROMPT:
        raise BerthError(f"--default-prompt is over the limit of {LONGEST_PROMPT} characters.")
    return prompt
