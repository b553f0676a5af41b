"""The flags and variables of Text Embeddings Inference's router, as of its release 1.9.3."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from berth import __version__
from berth.cli.command import Command


def _flag(group: str, name: str, help: str, **details: Any) -> Any:
    """As in TEI, a flag's variable is its name in capitals."""
    variable = name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, help=help, envvar=variable, rich_help_panel=group, **details)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"berth {__version__}")
        raise typer.Exit


_SHORT = {"-h": "--help", "-p": "--port", "-V": "--version"}
_MODEL, _LIMITS, _NETWORK = "Model", "Limits", "Network"
_LOGS, _UNUSED = "Logs and traces", "Accepted, with no effect"


@dataclass(frozen=True)
class TeiFlags:
    model_id: Annotated[str, _flag("Options", "--model-id", "A hub id or a folder.")]
    revision: Annotated[
        str | None, _flag(_MODEL, "--revision", "A commit, branch or tag on the hub.")
    ] = None
    dtype: Annotated[
        Literal["float16", "float32", "bfloat16"] | None,
        _flag(_MODEL, "--dtype", "For a GPU, where the default is float16. A CPU runs float32."),
    ] = None
    served_model_name: Annotated[
        str | None,
        _flag(_MODEL, "--served-model-name", "The name in OpenAI's replies. Default: --model-id."),
    ] = None
    pooling: Annotated[
        Literal["cls", "mean", "splade", "last-token"] | None,
        _flag(_MODEL, "--pooling", "Default: from 1_Pooling/config.json, or else cls for a BERT."),
    ] = None
    auto_truncate: Annotated[
        Literal["true", "false"],
        _flag(_MODEL, "--auto-truncate", "Truncate a long input, unless its request says not to."),
    ] = "true"
    default_prompt_name: Annotated[
        str | None,
        _flag(_MODEL, "--default-prompt-name", "The model's prompt for requests that name none."),
    ] = None
    default_prompt: Annotated[
        str | None,
        _flag(
            _MODEL,
            "--default-prompt",
            "A text to put before the inputs of requests that name no prompt.",
        ),
    ] = None
    dense_path: Annotated[
        str | None, _flag(_MODEL, "--dense-path", "A folder to replace the model's Dense module.")
    ] = None
    hf_token: Annotated[
        str | None, _flag(_MODEL, "--hf-token", "For a private or gated model.")
    ] = None
    hf_api_token: Annotated[
        str | None, _flag(_MODEL, "--hf-api-token", "The earlier name of --hf-token.")
    ] = None
    huggingface_hub_cache: Annotated[
        Path | None,
        _flag(_MODEL, "--huggingface-hub-cache", "Holds the downloads, and Berth's exports."),
    ] = None
    max_concurrent_requests: Annotated[
        int, _flag(_LIMITS, "--max-concurrent-requests", "Inputs in progress.", min=1)
    ] = 512
    max_batch_tokens: Annotated[
        int, _flag(_LIMITS, "--max-batch-tokens", "Tokens in a batch, and in an input.", min=8)
    ] = 16384
    max_batch_requests: Annotated[
        int | None, _flag(_LIMITS, "--max-batch-requests", "Inputs in a batch.", min=1)
    ] = None
    max_client_batch_size: Annotated[
        int, _flag(_LIMITS, "--max-client-batch-size", "Inputs in a request.", min=1)
    ] = 32
    payload_limit: Annotated[
        int, _flag(_LIMITS, "--payload-limit", "Bytes in a request.", min=1)
    ] = 2_000_000
    hostname: Annotated[
        str | None, _flag(_NETWORK, "--hostname", "The IP address to listen on. Default: 0.0.0.0.")
    ] = None
    port: Annotated[
        int, _flag(_NETWORK, "--port", "Or -p. 0 takes a free one.", min=0, max=65535)
    ] = 3000
    prometheus_port: Annotated[
        int | None,
        _flag(_NETWORK, "--prometheus-port", "Also serve /metrics here.", min=0, max=65535),
    ] = None
    api_key: Annotated[
        str | None,
        _flag(
            _NETWORK, "--api-key", "Require this bearer key, except for health and te_* metrics."
        ),
    ] = None
    cors_allow_origin: Annotated[
        list[str] | None,
        _flag(
            _NETWORK,
            "--cors-allow-origin",
            "An origin whose web pages may call the server. Default: any.",
        ),
    ] = None
    json_output: Annotated[bool, _flag(_LOGS, "--json-output", "Log in JSON.")] = False
    otlp_endpoint: Annotated[
        str | None, _flag(_LOGS, "--otlp-endpoint", "Send traces here, as OTLP over gRPC.")
    ] = None
    otlp_service_name: Annotated[
        str, _flag(_LOGS, "--otlp-service-name", "The service's name in traces.")
    ] = "text-embeddings-inference.server"
    tokenization_workers: Annotated[
        int | None, _flag(_UNUSED, "--tokenization-workers", "Berth tokenizes on all its cores.")
    ] = None
    uds_path: Annotated[
        str | None, _flag(_UNUSED, "--uds-path", "Berth has no separate backend process.")
    ] = None
    disable_spans: Annotated[
        bool, _flag(_UNUSED, "--disable-spans", "Berth's log has no spans.")
    ] = False
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show Berth's version.")
    ] = False


class TeiCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Spells out TEI's short flags, and `--auto-truncate` with no value."""
        spelled = []
        for word, following in zip(args, [*args[1:], "-"], strict=False):
            if word == "--auto-truncate" and following.startswith("-"):
                spelled.append(f"{word}=true")
            else:
                spelled.append(_SHORT.get(word) or re.sub(r"^-p=?(?=\d+$)", "--port=", word))
        return super().parse_args(ctx, spelled)
