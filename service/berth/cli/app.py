"""The table of commands."""

from importlib import import_module
from typing import Annotated

import typer

from berth import __version__
from berth.cli.command import Command
from berth.cli.flags import with_flags
from berth.cli.logs import log_to_terminal

_MODULES = {
    "export": "export",
    "configure": "configure",
    "serve": "serve",
    "tei": "tei",
    "predict": "predict",
    "evaluate": "evaluate",
    "compare": "compare",
    "bench": "bench",
    "models": "models",
    "promote": "releases",
    "rollback": "releases",
    "remove": "remove",
    "train": "train",
}


def make_app(wanted: str = "") -> typer.Typer:
    """Builds the CLI. If `wanted` names a command, only it is imported, so startup is fast."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(berth)
    for name in [wanted] if wanted in _MODULES else _MODULES:
        module = import_module(f"berth.cli.{_MODULES[name]}")
        app.command(cls=getattr(module, "COMMAND", Command))(with_flags(getattr(module, name)))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"berth {__version__}")
        raise typer.Exit


def berth(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show Berth's version.")
    ] = False,
) -> None:
    """Export BERT-family encoders and serve them."""
    log_to_terminal()
