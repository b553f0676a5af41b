"""The table of commands."""

from typing import Annotated

import typer

from berth import __version__
from berth.cli.compare import compare
from berth.cli.evaluate import evaluate
from berth.cli.export import export
from berth.cli.help import GroupedCommand
from berth.cli.logs import log_to_terminal
from berth.cli.models import models
from berth.cli.predict import predict
from berth.cli.releases import promote, rollback
from berth.cli.remove import remove
from berth.cli.serve import serve
from berth.cli.train import train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    export,
    serve,
    predict,
    evaluate,
    compare,
    models,
    promote,
    rollback,
    remove,
    train,
):
    app.command(cls=GroupedCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"berth {__version__}")
        raise typer.Exit


@app.callback()
def berth(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show Berth's version.")
    ] = False,
) -> None:
    """Export BERT-family encoders and serve them."""
    log_to_terminal()
