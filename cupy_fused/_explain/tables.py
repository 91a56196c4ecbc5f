"""A report as text, and as a table for notebooks."""

import html
from collections.abc import Sequence


class Tabular:
    """A title, a table of kernels, and totals."""

    _title: str
    _header: Sequence[str]
    _rows: Sequence[Sequence[str]]
    _totals: dict[str, str]
    _without_rows: Sequence[str] = ()

    def __repr__(self) -> str:
        rows = [self._header, *self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        totals = [f"{name:<10}  {value}" for name, value in self._totals.items()]
        return "\n".join([self._title, *(table if self._rows else self._without_rows), *totals])

    def _repr_html_(self) -> str:
        rows = "".join(_html_row("td", row) for row in self._rows)
        table = (
            f"<table><thead>{_html_row('th', self._header)}</thead><tbody>{rows}</tbody></table>"
        )
        totals = _html_row("th", list(self._totals)) + _html_row("td", list(self._totals.values()))
        # The classes keep notebooks from reading dollar signs in an expression as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._title)}</p>'
            f"{table if rows else ''}<table>{totals}</table></div>"
        )


def scaled(count: float, unit: str) -> str:
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**each for each in range(1, 5))
    return f"{rounded / 1000**power:g} {('', 'k', 'M', 'G', 'T')[power]}{unit}"


def _html_row(tag: str, cells: Sequence[str]) -> str:
    inner = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(inner)}</tr>"
