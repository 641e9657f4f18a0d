"""Tables for the terminal. What is in a cell is shown as text, never as markup or escapes."""

from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgeq.ota.names import printable


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def table(
    heads: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Collection[int] = ()
) -> Table:
    """`right` lists the columns of figures."""
    result = Table(box=None, header_style="dim", pad_edge=False, show_header=any(heads))
    for k, head in enumerate(heads):
        result.add_column(text(head), justify="right" if k in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def print_unwrapped(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Indented, and never wrapped or cut, so that a row can be searched for and a type copied."""
    for line in Console(width=10_000).render_lines(
        table([""] * len(rows[0]), rows, right), pad=False
    ):
        print(f"  {''.join(segment.text for segment in line)}".rstrip())
