"""The types that every stage shares: tables of numbered rows, and the user's overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from kappa_lens.data.loaders.limits import MAX_OPTIONS, MAX_ROWS, check_limit
from kappa_lens.data.questions import Question
from kappa_lens.utils.errors import KappaLensError

# The roles that a user can give to a column.
ROLES = (
    "question",
    "context",
    "options",
    "wrong",
    "answer",
    "id",
    "group",
    "split",
    "category",
    "references",
)
AnswersAre = Literal["letter", "from-0", "from-1", "text"]
Columns = Mapping[str, str | Sequence[str] | None]
Record = dict[str, Any]


class BadRowError(Exception):
    """The reason why a row is no question.

    It also stands in for a row or a cell that could not be parsed, so that all bad rows can be
    reported together.
    """


class Row(NamedTuple):
    number: int  # As the user's editor or spreadsheet counts it.
    cells: Record | BadRowError


@dataclass
class Table:
    """The rows of one file, sheet or JSON list, and the warnings that reading them gave."""

    name: str
    rows: list[Row]
    split: str | None = None
    warnings: list[str] = field(default_factory=list)
    has_header: bool = True

    def __post_init__(self) -> None:
        check_limit(self.name, len(self.rows), MAX_ROWS, "rows")

    @property
    def records(self) -> list[Record]:
        """The cells of the rows that could be parsed."""
        return [row.cells for row in self.rows if isinstance(row.cells, dict)]


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The user's instructions for reading a source. `load_questions` describes each field."""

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
