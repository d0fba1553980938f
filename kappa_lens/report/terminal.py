"""Render a study's verdict and its table of methods as plain text."""

import textwrap
from collections.abc import Sequence
from typing import Any

from kappa_lens.report import formats
from kappa_lens.utils.text import printable

_WIDTH = 80
_NAME_WIDTH = 26
_HEADER = ("method", "accuracy", "gain", "95% interval", "AGR", "KLD")


def render_table(results: dict[str, Any]) -> str:
    """Return the verdict's summary and one line a method, at most 80 columns wide."""
    results = formats.plain(results)
    verdict = results.get("verdict") or {}
    parts = [textwrap.fill(printable(verdict.get("summary") or ""), _WIDTH)]
    if methods := results.get("methods"):
        parts.append(_table(_HEADER, [_row(method) for method in methods]))
    if spread := results.get("spread"):
        header = (f"over {spread[0]['seeds']} new splits", "accuracy", "range", "layer")
        parts.append(_table(header, [(_name(row), *formats.spread(row)) for row in spread]))
    return "\n\n".join(part for part in parts if part)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _name(method: dict[str, Any]) -> str:
    name = printable(" ".join(str(method["name"]).split()))
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."


def _row(method: dict[str, Any]) -> tuple[str, ...]:
    return (
        _name(method),
        formats.percent(method.get("accuracy")),
        formats.gain(method),
        formats.interval(method),
        formats.percent(method.get("agr")),
        formats.number(method.get("kld")),
    )
