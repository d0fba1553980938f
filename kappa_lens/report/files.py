"""Write results as JSON and CSV text."""

import json
import re
from typing import Any

import pandas as pd

from kappa_lens.report.formats import plain

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_json(value: Any) -> str:
    """Return strict JSON, in which NaN and infinities are null."""
    return json.dumps(plain(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def as_csv(frame: pd.DataFrame) -> str:
    """Return a frame as CSV that is safe to open in a spreadsheet."""
    safe = frame.rename(columns=_escape_formula)
    for place, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            escaped = pd.Series(map(_escape_formula, column), frame.index, dtype=object)
            safe.isetitem(place, escaped)
    # The csv module quotes a carriage return in a cell only if lines end in one.
    return safe.to_csv(index=False, lineterminator="\r\n")


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
