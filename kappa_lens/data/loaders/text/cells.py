"""Read a cell's value, and tell what kind of text it holds."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from kappa_lens.data.loaders.table import BadRowError, Record

CellKind = Literal["boolean", "number", "letter", "repeat", "sentence"]

# A letter or a small number, such as could name an option.
LABEL_LIKE = re.compile(r"\(?([A-Za-z]|\d\d?(\.0)?)[).]?")
_NUMBERING = re.compile(
    r"(?i)(?:(?:q|question|problem|exercise|item|no)?[ #.(]*|[a-z]+[_-])"
    r"\d[\d.,_]*+(?:e\+?\d+|[a-z]| of \d+)?[.):]?"
)
_CODE = re.compile(r"[A-Za-z_.-]*\d[\w.-]*|[IVX]+[.)]?", re.ASCII)
_ASKS = re.compile(r"[?？؟](?:\s|$)|___")
# Six words, or two and a closing stop.
_SENTENCE = re.compile(r"^\s*+\S++( \S++){5}|\S \S++(?<=[?:.])$")
_BOOLEANS = ("true", "false", "yes", "no", "maybe")
_RIGHT_FLAGS = ("1", "1.0", "true", "yes", "y", "x", "correct", "right", "✓", "✔")
_WRONG_FLAGS = ("0", "0.0", "false", "no", "n", "", "incorrect", "wrong", "-")
_FLAGS = dict.fromkeys(_RIGHT_FLAGS, True) | dict.fromkeys(_WRONG_FLAGS, False)


def get_cell(record: Record, column: str) -> Any:
    """Return the value in a column, where "a.b" reaches into a nested record."""
    if column in record:
        return record[column]
    parent, _, child = column.partition(".")
    if child and isinstance(record.get(parent), dict):
        return get_cell(record[parent], child)
    return None


def as_text(value: Any) -> str:
    """Return a single value as its source wrote it, and "" for a blank, a list or a record."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | BadRowError) or is_blank(value):
        return ""
    return str(value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def joined_text(value: Any) -> str:
    """Return a cell's text, or that of the items in its list."""
    return " ".join(map(as_text, as_list(value))).strip()


def as_flag(value: Any) -> bool | None:
    """Return whether a flag marks its option as right, or None for a value that is no flag."""
    if isinstance(value, list | dict | BadRowError):
        return None
    return _FLAGS.get(as_text(value).strip().lower())


def short_repr(value: Any) -> str:
    """Quote a value for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def list_names(names: Iterable[str]) -> str:
    """Quote the first twenty names for a message."""
    return ", ".join(map(short_repr, list(names)[:20]))


def most(values: Iterable[object]) -> bool:
    """Return whether more than half of the values are true."""
    counts = Counter(map(bool, values))
    return counts[True] > counts[False]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | dict) and not value)


def is_withheld(answer: Any) -> bool:
    """Return whether an answer is blank or -1, as in a benchmark's secret test split."""
    return is_blank(answer) or as_text(answer) == "-1"


def holds_several(value: Any) -> bool:
    """Return whether a cell lists several items, also as text."""
    if isinstance(value, list | dict):
        return len(value) > 1
    return re.search(r"[|;\n]|^[\[{]", as_text(value)) is not None


def is_numbering(text: str) -> bool:
    """Return whether a text only numbers its row, as "7", "(7b)", "Q7" and "geo_007" do."""
    return len(text) < 40 and _NUMBERING.fullmatch(text.strip()) is not None


def is_code(text: str) -> bool:
    """Return whether a text may be an id, as "7", "BIO101", "2-1" and "IV" may."""
    return is_numbering(text) or _CODE.fullmatch(text) is not None


def asks(text: str) -> bool:
    """Return whether a text has a question mark or a blank to fill."""
    return _ASKS.search(text) is not None


def is_phrase(text: str) -> bool:
    """Return whether a text may be several words."""
    return " " in text or not text.isascii()  # Chinese has no spaces.


def is_sentence(text: str) -> bool:
    return asks(text) or "。" in text or _SENTENCE.search(text) is not None


def is_boolean(text: str) -> bool:
    return text.lower() in _BOOLEANS


def cell_kind(row: Sequence[str], column: int) -> CellKind | None:
    """Classify a cell, or return None if it could as well be a column's name."""
    text = row[column] if column < len(row) else ""
    if is_boolean(text):
        return "boolean"
    if LABEL_LIKE.fullmatch(text) or is_numbering(text):
        return "number" if any(map(str.isdecimal, text)) else "letter"
    if text and text in row[:column]:
        return "repeat"  # An answer, given as its option's text.
    return "sentence" if is_sentence(text) else None


def column_kinds(rows: Sequence[Sequence[str]]) -> dict[int, CellKind]:
    """Return the kind of each column in which most cells are of one kind."""
    kinds = {}
    for column in range(max(map(len, rows), default=0)):
        counts = Counter(cell_kind(row, column) for row in rows)
        kind, count = counts.most_common(1)[0]
        if kind and 2 * count > len(rows):
            kinds[column] = kind
    return kinds
