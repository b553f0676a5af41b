"""`--help`, with the flags under headings. Typer does that only through rich, which is slow."""

from typing import Any

from berth.cli.repeats import CheckedCommand


class GroupedCommand(CheckedCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or usual
                groups.setdefault(heading, []).append(record)
        for heading in filter(groups.get, groups):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])
