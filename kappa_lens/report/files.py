"""Results as JSON and CSV."""

import json
import re
from typing import Any

import pandas as pd

from kappa_lens.report.formats import plain

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_json(value: Any) -> str:
    """NaN and infinities become null."""
    return json.dumps(plain(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def as_csv(frame: pd.DataFrame) -> str:
    safe = frame.rename(columns=_defused)
    for place, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            safe.isetitem(place, pd.Series(map(_defused, column), frame.index, dtype=object))
    # The csv module quotes a carriage return in a cell only if lines end in one.
    return safe.to_csv(index=False, lineterminator="\r\n")


def _defused(cell: object) -> object:
    """With an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
