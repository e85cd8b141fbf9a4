"""A small table, as text and as HTML."""

import html
from collections.abc import Sequence
from typing import NamedTuple


def printable(cell: object) -> str:
    """The cell as text, with control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell))


class Table(NamedTuple):
    """Rows of cells under a header, with a title above and an optional footer below."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    footer: str = ""

    def as_text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(filter(None, [self.title, *lines, self.footer]))

    def as_html(self) -> str:
        def row(tag: str, cells: Sequence[object]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        head = f"<caption>{html.escape(self.title)}</caption><thead>{row('th', self.header)}</thead>"
        footer = f"<p>{html.escape(self.footer)}</p>" if self.footer else ""
        return f"<table>{head}<tbody>{body}</tbody></table>{footer}"
