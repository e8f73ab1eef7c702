"""Tables for the terminal, which are also valid Markdown."""

from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# So that a log, which has no width of its own, does not get its cells cut short.
_WIDTH = 300


def table_of(rows: Iterable[Mapping[str, object]]) -> Table:
    """A column for each key of any row."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(str(row.get(column, ""))) for column in columns))
    return table


def show(table: Table) -> None:
    Console(width=_WIDTH).print(table)
