"""Render a study's finding, its verdicts and a short table as plain text."""

import textwrap
from collections.abc import Sequence
from typing import Any

from kappa_lens.report import formats
from kappa_lens.report.advice import advice
from kappa_lens.report.captions import Captions
from kappa_lens.report.main_methods import main_methods
from kappa_lens.report.saved_edits import unmade_edits
from kappa_lens.utils.text import printable

_WIDTH = 80
_NAME_WIDTH = 26
_HEADER = ("method", "accuracy", "gain", "95% interval", "AGR", "KLD")


def render_text(results: dict[str, Any], captions: Captions) -> str:
    """Return what `print(study)` shows, at most 80 columns wide."""
    results = formats.plain(results)
    verdict, methods = results.get("verdict") or {}, main_methods(results)
    parts = [_paragraph(verdict.get("summary") or ""), _verdicts(verdict.get("answers") or [])]
    if methods:
        unmade = unmade_edits(results)
        parts.append(_table(_HEADER, [_row(row, row["name"] in unmade) for row in methods]))
    names = [method["name"] for method in methods]
    if spread := [row for row in results.get("spread") or [] if row["name"] in names]:
        header = (f"over {spread[0]['seeds']} new splits", "accuracy", "range", "layer")
        parts.append(_table(header, [(_name(row), *formats.spread(row)) for row in spread]))
    parts.append(_paragraph(" ".join(advice(results, captions)).replace("`", "")))
    parts.append(_paragraph(_where_to_look(results)))
    return "\n\n".join(part for part in parts if part)


def _paragraph(text: str) -> str:
    # A file's name stays on one line, so that it can be copied.
    return textwrap.fill(printable(text), _WIDTH, break_on_hyphens=False)


def _verdicts(answers: Sequence[dict[str, Any]]) -> str:
    width = max((len(item["question"]) for item in answers), default=0)
    return "\n".join(printable(f"{item['question']:{width}}  {item['answer']}") for item in answers)


def _where_to_look(results: dict[str, Any]) -> str:
    rest = "study.methods has every method, and the report has each verdict's reason."
    count = len(results.get("warnings") or [])
    if not count:
        return rest
    return f"{rest} See study.warnings for {count} warning{'' if count == 1 else 's'}."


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


def _row(method: dict[str, Any], is_unmade: bool) -> tuple[str, ...]:
    if is_unmade:
        return (_name(method), "no edit", "", "", "", "")
    return (
        _name(method),
        formats.percent(method.get("accuracy")),
        formats.gain(method),
        formats.interval(method),
        formats.percent(method.get("agr")),
        formats.number(method.get("kld")),
    )
