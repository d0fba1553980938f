"""What every container is turned into: tables of numbered rows. Also the limits and overrides."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from kappa_lens.data.questions import Question
from kappa_lens.utils.errors import KappaLensError

MAX_OPTIONS = 26
MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_NESTING = 64

ROLES = (
    *("question", "context", "options", "wrong", "answer"),
    *("id", "group", "split", "category", "references"),
)
AnswersAre = Literal["letter", "from-0", "from-1", "text"]
Columns = Mapping[str, str | Sequence[str] | None]


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What the user said about a source; `load_questions` describes each field."""

    skip_invalid: bool = False
    allow_unanswered: bool = False
    columns: Columns = field(default_factory=dict)
    answers_are: AnswersAre | None = None
    table: str | None = None
    header_row: int | None = None
    delimiter: str | None = None
    option_separator: str | None = None
    encoding: str | None = None
    options: Sequence[str] = ()
    pin: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping):
            raise KappaLensError("Give `columns` as a mapping, such as {'answer': 'Key'}.")
        for role in self.columns:
            if role not in ROLES:
                raise KappaLensError(f"Unknown column role {role!r}; use {', '.join(ROLES)}.")
        if self.answers_are not in (None, *get_args(AnswersAre)):
            known = ", ".join(get_args(AnswersAre))
            raise KappaLensError(f"--answers-are is {self.answers_are!r}; use one of {known}.")
        if self.options:
            Question("?", self.options)  # Raises unless they are two or more texts.
            check_limit("--options", len(self.options), MAX_OPTIONS, "options")
        if self.options and (self.columns.get("options") or self.columns.get("wrong")):
            raise KappaLensError("Give --options or a column of options, not both.")
        if isinstance(self.pin, str):
            raise KappaLensError("Give `pin` as a list of texts, such as ['No idea'].")
        if self.header_row is not None and self.header_row < 0:
            raise KappaLensError("--header-row counts from 1; give 0 for a file with no header.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise KappaLensError(f"--delimiter is {self.delimiter!r}; give one, such as ';'.")


class BadRowError(Exception):
    """Why one row is no question. As a value, it marks a row or cell that could not be parsed."""


class Options(NamedTuple):
    """One row's options, with the labels and the right-or-wrong flags that the source gave them."""

    texts: list[str]
    labels: Sequence[str] = ()
    marks: list[Any] | None = None


class Row(NamedTuple):
    number: int
    cells: dict[str, Any] | BadRowError


@dataclass
class Table:
    name: str
    rows: list[Row]
    split: str | None = None
    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    implied_options: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_limit(self.name, len(self.rows), MAX_ROWS, "rows")

    @property
    def records(self) -> list[dict[str, Any]]:
        return [row.cells for row in self.rows if isinstance(row.cells, dict)]


def check_limit(name: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise KappaLensError(f"{name} is over the limit of {limit:,} {unit}; use a part of it.")


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise KappaLensError(
            f"{name} is over the size limit of {MAX_BYTES >> 20} MiB, unpacked; use a part of it."
        )


def cell(record: dict[str, Any], column: str) -> Any:
    """The value in a column, where "a.b" reaches into a nested record."""
    if column in record:
        return record[column]
    parent, _, child = column.partition(".")
    return cell(record[parent], child) if child and isinstance(record.get(parent), dict) else None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | dict) and not value)


def is_withheld(answer: Any) -> bool:
    return is_blank(answer) or as_text(answer) == "-1"


def as_text(value: Any) -> str:
    """A single value as its source wrote it; "" for a blank, a list or a record."""
    if isinstance(value, str):
        return value
    return "" if isinstance(value, list | dict | BadRowError) or is_blank(value) else str(value)


def most(verdicts: Iterable[object]) -> bool:
    """Whether more than half are true."""
    counts = Counter(map(bool, verdicts))
    return counts[True] > counts[False]


def shown(value: Any) -> str:
    """A value for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
