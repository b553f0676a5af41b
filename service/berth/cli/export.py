"""`berth export`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from berth.cli.default_flags import Defaults, NamedPrompts, parse_defaults, parse_prompts
from berth.cli.flags import DEFAULT_REPO, Repo, add_flags
from berth.errors import BerthError, invalid, under_flag
from berth.exporter.options import ExportArguments, ExportOptions
from berth.exporter.plan import read_plan
from berth.options import Option
from berth.repository.layout import Repository


def export(
    source: Annotated[
        str | None,
        typer.Argument(help="The model to export: a hub id[@REVISION], a folder, or FILE.onnx."),
    ] = None,
    plan: Annotated[
        Path | None,
        Option(
            "A TOML file that lists models. Export each one that is out of date.", metavar="FILE"
        ),
    ] = None,
    repo: Repo = DEFAULT_REPO,
    default: Defaults = None,
    named_prompt: NamedPrompts = None,
    **flags: Any,
) -> None:
    """Add a version of a model to the repository.

    \b
    Example:
      berth export cross-encoder/ms-marco-MiniLM-L6-v2 --name relevance
    """
    if_changed, flags = flags.pop("if_changed"), {"source": source, **flags}
    flags |= {"defaults": parse_defaults(default), "prompts": parse_prompts(named_prompt)}
    given = {name.replace("_", "-"): value for name, value in flags.items() if value is not None}
    if plan and given:
        raise BerthError(f"--plan takes {', '.join(given)} from the plan, not from the command.")
    if not plan and not source:
        raise BerthError("give a SOURCE to export, or --plan FILE.")
    try:
        wanted = read_plan(plan) if plan else [ExportOptions.model_validate(given)]
    except ValidationError as error:
        raise under_flag(invalid(error, BerthError)) from error

    from berth.exporter.export import export as export_one

    for options in wanted:
        try:
            export_one(Repository(repo), options, skip_if_current=bool(if_changed or plan))
        except BerthError as error:
            raise BerthError(f"{options.source}: {error}" if plan else str(error)) from error


add_flags(export, ExportArguments)
