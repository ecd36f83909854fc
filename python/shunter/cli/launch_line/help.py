"""A command's help as plain text. typer's tables cut long flags short on a narrow terminal."""

from typing import Any

from typer.core import TyperCommand


class GroupedCommand(TyperCommand):
    """Lists the flags under the headings that their `rich_help_panel` gives."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) is not None:
                heading = getattr(parameter, "rich_help_panel", None)
                groups.setdefault(heading or f"{parameter.param_type_name.title()}s", []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)
