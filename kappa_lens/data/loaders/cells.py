"""What a cell's text looks like, for where a column's name says too little."""

import re
from collections import Counter
from collections.abc import Sequence

KEY_LIKE = re.compile(r"\(?([A-Za-z]|\d\d?(\.0)?)[).]?")
_NUMBERING = re.compile(
    r"(?i)(?:(?:q|question|item|no)?[ #.]*|[a-z]+[_-])\d[\d.,_]*+(?:e\+?\d+|[a-z])?[.):]?"
)
_ASKS = re.compile(r"[?？؟](?:\s|$)|___")
_SENTENCE = re.compile(r"^\s*+\S++( \S++){5}|\S \S++(?<=[?:.])$")
_VERDICTS = ("true", "false", "yes", "no", "maybe")

# Column -> what most of its cells look like.
Looks = dict[int, str]


def is_numbering(text: str) -> bool:
    """Whether it only counts or names its row: "7", "7b.", "Q7" or "geo_007"."""
    return len(text) < 40 and _NUMBERING.fullmatch(text.strip()) is not None


def asks(text: str) -> bool:
    return _ASKS.search(text) is not None


def is_prose(text: str) -> bool:
    return " " in text or not text.isascii()  # Chinese has no spaces.


def is_sentence(text: str) -> bool:
    return asks(text) or "。" in text or _SENTENCE.search(text) is not None


def is_verdict(text: str) -> bool:
    return text.lower() in _VERDICTS


def look(row: Sequence[str], column: int) -> str | None:
    """What a cell looks like, if that is something that a header's would not."""
    text = row[column] if column < len(row) else ""
    if is_verdict(text):
        return "verdict"
    if KEY_LIKE.fullmatch(text) or is_numbering(text):
        return "number" if any(map(str.isdecimal, text)) else "letter"
    if text and text in row[:column]:
        return "repeat"  # An answer, given as its option's text.
    return "sentence" if is_sentence(text) else None


def usual_looks(rows: Sequence[Sequence[str]]) -> Looks:
    looks = {}
    for column in range(max(map(len, rows), default=0)):
        ((kind, count),) = Counter(look(row, column) for row in rows).most_common(1)
        if kind and 2 * count > len(rows):
            looks[column] = kind
    return looks
