"""What every command adds to typer's: headings in `--help`, and a check of repeated flags."""

import logging
from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from berth.errors import BerthError

logger = logging.getLogger(__name__)

# These flags take a column, list, file, key or query. A user who repeats one wants both values.
_ADDING_METAVARS = ("NAME", "A,B", "A[,B]", "FILE", "SHARE|FILE")
_ADDING_NAMES = ("_file", "api_key", "query")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses a repeated flag if dropping a value would surprise. Otherwise the last wins.

        Scripts override their own defaults by repeating a flag.
        """
        single = [
            flag
            for flag in self.params
            if isinstance(flag, TyperOption) and not (flag.multiple or flag.is_flag)
        ]
        listing = copy(self)
        listing.params = [_repeatable(flag) if flag in single else flag for flag in self.params]
        given = listing.make_parser(ctx).parse_args(list(args))[0]
        # A value may be a secret, so no message shows one.
        for flag in (flag for flag in single if len(set(given.get(str(flag.name), ()))) > 1):
            if flag.metavar in _ADDING_METAVARS or str(flag.name).endswith(_ADDING_NAMES):
                hint = ", with commas between its parts" if "," in str(flag.metavar) else ""
                raise BerthError(f"{flag.opts[0]} takes one value. Give it once{hint}.")
            logger.warning("%s is given more than once. The last one counts.", flag.opts[0])
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the flags under headings. Typer does that only through rich, which is slow."""
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or usual
                groups.setdefault(heading, []).append(record)
        for heading in filter(groups.get, groups):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])


def _repeatable(flag: Any) -> Any:
    twin = copy(flag)
    twin.multiple = True
    return twin
