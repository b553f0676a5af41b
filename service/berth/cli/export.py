"""`berth export`"""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from berth.cli.flags import DEFAULT_REPO, Repo
from berth.errors import BerthError
from berth.exporter.options import ExportOptions
from berth.exporter.plan import read_plan
from berth.repository.layout import Repository
from berth.tasks import TASKS


def export(
    source: Annotated[
        str | None,
        typer.Argument(help="A hub id, optionally with @REVISION, a folder, or FILE.onnx."),
    ] = None,
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Export the models in a TOML plan that are out of date."),
    ] = None,
    repo: Repo = DEFAULT_REPO,
    task: Annotated[
        str | None, typer.Option(help=f"{', '.join(TASKS)}. Default: read from the checkpoint.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: the last part of SOURCE.")] = None,
    version: Annotated[int | None, typer.Option(help="Default: the next number.")] = None,
    max_length: Annotated[
        int | None, typer.Option(help="Tokens in a row. Default: the checkpoint's limit.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B", help="Class names, in the order of the outputs.")
    ] = None,
    multi_label: Annotated[
        bool | None, typer.Option("--multi-label", help="Score each label on its own.")
    ] = None,
    precision: Annotated[str | None, typer.Option(help="fp32 (the default), fp16 or int8.")] = None,
    target: Annotated[
        str | None, typer.Option(help="onnx (the default), or tensorrt, which needs a GPU.")
    ] = None,
    validate: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON Lines to judge fp16 or int8 on, against fp32."),
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(help="The share of answers that must equal fp32's.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A hub id, folder or vocabulary. Default: the model's folder."),
    ] = None,
    casing: Annotated[
        str | None, typer.Option(help="For a bare vocabulary: cased or uncased.")
    ] = None,
    inputs: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="For an ONNX file: each input's role, in their order."),
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Option(metavar="A[,B]", help="For an ONNX file: the output to serve, or start,end."),
    ] = None,
    if_changed: Annotated[
        bool, typer.Option("--if-changed", help="Do nothing if the newest version is up to date.")
    ] = False,
) -> None:
    """Add a version of a model to the repository."""
    flags = {
        "source": source,
        "task": task,
        "name": name,
        "version": version,
        "max-length": max_length,
        "labels": labels,
        "multi-label": multi_label,
        "precision": precision,
        "target": target,
        "validate": validate,
        "min-agreement": min_agreement,
        "tokenizer": tokenizer,
        "casing": casing,
        "inputs": inputs,
        "outputs": outputs,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    if plan and given:
        raise BerthError(f"--plan takes {', '.join(given)} from the plan, not from the command.")
    if not plan and not source:
        raise BerthError("give a SOURCE to export, or --plan FILE.")
    try:
        wanted = read_plan(plan) if plan else [ExportOptions.model_validate(given)]
    except ValidationError as error:
        raise BerthError.from_validation(error).as_flag() from error

    from berth.exporter.export import export as export_one

    for options in wanted:
        try:
            export_one(Repository(repo), options, skip_if_current=if_changed or bool(plan))
        except BerthError as error:
            raise BerthError(f"{options.source}: {error}" if plan else str(error)) from error
