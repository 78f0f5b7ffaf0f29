"""Render a table of text as plain text, Markdown, HTML or LaTeX, with every cell escaped."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import fill

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]|:(?=//)|(?<=www)\.")
_LATEX_SYMBOLS = str.maketrans(
    {
        # At the start of a row, these would be read as arguments of the preceding line break.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "|": r"\textbar{}",
        "−": "$-$",
        "–": "--",
        "∞": r"$\infty$",
        "†": r"\dag{}",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "×": r"$\times$",
        "µ": r"$\mu$",
        "μ": r"$\mu$",
    }
)
# Word keeps inline styles when a table is pasted, and drops style sheets.
_RULE = "1pt solid"
_TABLE_STYLE = f"border-collapse: collapse; border-top: {_RULE}; border-bottom: {_RULE};"
_CELL_STYLE = "padding: 3pt 8pt; vertical-align: top; text-align: left;"
_HEADER_STYLE = f"{_CELL_STYLE} vertical-align: bottom; border-bottom: 0.5pt solid;"
_NOTE_STYLE = "font-size: 9pt; margin: 3pt 0;"
_INTERVAL = re.compile(r"\((?:[^()<>]* to [^()<>]*|[\d.]+% CrI)\)")
_MAX_LATEX_CHARACTERS = 72
"""About the width of a page, beyond which the cells of a LaTeX table are wrapped."""

type Grid = Sequence[Sequence[str]]
"""The cells by row, with the header first."""


@dataclass(frozen=True)
class TextTable:
    """One or more grids of cells, and the notes below them."""

    grids: Sequence[Grid]
    notes: Sequence[str]

    def to_text(self) -> str:
        notes = "\n".join(fill(note, 90) for note in self.notes)
        return "\n\n".join([*(_format_grid(grid, "simple") for grid in self.grids), notes])

    def to_markdown(self) -> str:
        def escape_cells(cells: Sequence[str]) -> list[str]:
            return [_MARKDOWN_SPECIAL.sub(r"\\\g<0>", text) for text in cells]

        tables = [_format_grid([*map(escape_cells, grid)], "pipe") for grid in self.grids]
        return "\n\n".join([*tables, *escape_cells(self.notes)]) + "\n"

    def to_html(self) -> str:
        def add_style(tag: re.Match[str]) -> str:
            style = {"table": _TABLE_STYLE, "th": _HEADER_STYLE, "td": _CELL_STYLE}[tag[1]]
            return f'<{tag[1]} style="{style}{" " + tag[2] if tag[2] else ""}">'

        # Word would merge two tables without a paragraph between them.
        tables = "\n<p></p>\n".join(_format_grid(grid, "html") for grid in self.grids)
        # The cells are already escaped, so every match is a tag that tabulate wrote.
        tables = re.sub(r'<(table|th|td)(?: style="([^"]*)")?>', add_style, tables)
        tables = _INTERVAL.sub(r'<span style="white-space: nowrap;">\g<0></span>', tables)
        notes = [f'<p style="{_NOTE_STYLE}">{html.escape(note)}</p>' for note in self.notes]
        return "\n".join([tables, *notes]).encode("ascii", "xmlcharrefreplace").decode() + "\n"

    def to_latex(self) -> str:
        from tabulate import LATEX_ESCAPE_RULES

        escapes = str.maketrans(LATEX_ESCAPE_RULES) | _LATEX_SYMBOLS
        parts = []
        for grid in self.grids:
            opening, body = _format_grid(grid, "latex_booktabs").split("\n", 1)
            if columns := _format_wrapped_columns(grid):
                opening = rf"\begin{{tabular}}{{{columns}}}"
                body = re.sub(r" (?=\([^()&\n]* to [^()&\n]*\))", r"\\par ", body)
            table = f"\\noindent{opening}\n{body.translate(_LATEX_SYMBOLS)}"
            parts.append(f"{{\\footnotesize{table}}}" if columns else table)
        parts += [
            rf"{{\footnotesize\noindent {note.translate(escapes)}\par}}" for note in self.notes
        ]
        return "\n\\smallskip\n\n".join(parts) + "\n"


def _format_grid(grid: Grid, table_format: str) -> str:
    from tabulate import tabulate

    alignment = ["left", *["center"] * (len(grid[0]) - 1)]
    return str(tabulate(grid[1:], grid[0], table_format, disable_numparse=True, colalign=alignment))


def _format_wrapped_columns(grid: Grid) -> str | None:
    """Return LaTeX paragraph columns that fill the line, or None if the cells fit without them."""
    widths = [max(map(len, column)) for column in zip(*grid)]
    if sum(widths) + 2 * len(widths) <= _MAX_LATEX_CHARACTERS:
        return None
    weights = [width**0.5 for width in widths]
    alignments = [r"\raggedright", *[r"\centering"] * (len(widths) - 1)]
    return "".join(
        rf">{{{alignment}\arraybackslash}}"
        rf"p{{\dimexpr {0.99 * weight / sum(weights):.3f}\linewidth-2\tabcolsep}}"
        for alignment, weight in zip(alignments, weights)
    )
