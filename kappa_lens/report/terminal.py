"""The finding and the methods table as plain text."""

import textwrap
from collections.abc import Sequence
from typing import Any

from kappa_lens.report import formats
from kappa_lens.utils.text import printable

_WIDTH = 80
_NAME_WIDTH = 26
_HEADER = ("method", "accuracy", "gain", "95% interval", "AGR", "KLD")


def render_table(results: dict[str, Any]) -> str:
    """The verdict's summary and one line a method, at most 80 columns wide."""
    results = formats.plain(results)
    summary = printable((results.get("verdict") or {}).get("summary") or "")
    parts = [textwrap.fill(summary, _WIDTH)]
    if methods := results.get("methods"):
        parts.append(_table([_HEADER, *map(_row, methods)]))
    if spread := results.get("spread"):
        header = f"over {spread[0]['seeds']} new splits", "accuracy", "range", "layer"
        parts.append(_table([header, *((_name(row), *formats.spread(row)) for row in spread)]))
    return "\n\n".join(filter(None, parts))


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )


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
