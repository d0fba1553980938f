"""A table's columns, those of nested records included, and which of them have a role."""

import re
from collections.abc import Collection
from typing import Any

from kappa_lens.data.loaders.names import loosely_named, named, squash
from kappa_lens.data.loaders.table import (
    MAX_COLUMNS,
    Table,
    as_text,
    cell,
    check_limit,
    is_blank,
    most,
    shown,
)
from kappa_lens.utils.errors import KappaLensError

# Role -> columns. Beside the public roles there are "labels" and "marks", which run parallel to
# the options, and "sequel", which follows the question. With neither "options" nor "wrong", the
# options are implied, or else inside the question's text.
Layout = dict[str, list[str]]
_SAMPLE = 200


class NoQuestionsError(KappaLensError):
    """A table holds something else, such as a workbook's sheet of notes."""


class TableColumns:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.records = table.records
        self.taken: set[str] = set()
        self.top = list(dict.fromkeys(key for record in self.records for key in record))
        check_limit(table.name, len(self.top), MAX_COLUMNS, "columns")
        holds_options = {*named("options", self.top), *named("vague options", self.top)}
        self.nested = {
            f"{parent}.{key}": key
            for record in self.records[:_SAMPLE]
            for parent, value in record.items()
            if isinstance(value, dict) and parent not in holds_options
            for key in value
        }

    def first(self, name: str) -> Any:
        values = (cell(record, name) for record in self.records)
        return next((value for value in values if not is_blank(value)), None)

    def values(self, name: str) -> list[str]:
        return [text for record in self.records if (text := as_text(cell(record, name)))]

    def sample(self, name: str) -> list[str]:
        """The first texts in a column."""
        return [text for record in self.records[:_SAMPLE] if (text := joined(cell(record, name)))]

    def is_inside(self, name: str, others: Collection[str]) -> bool:
        """Whether a column's texts mostly recur within other columns of their rows."""
        return most(
            any(text in joined(cell(record, other)).lower() for other in others)
            for record in self.records[:_SAMPLE]
            if (text := joined(cell(record, name)).lower())
        )

    def named(self, kind: str) -> list[str]:
        """Free columns with such a name. Nested ones count only where no other is filled."""
        top = [name for name in named(kind, self.top) if name not in self.taken]
        if filled := [name for name in top if self.first(name) is not None]:
            return filled
        return self._nested(kind) or top

    def loosely_named(self, kind: str) -> list[str]:
        """Free, filled columns whose names add a few words to a usual one."""
        return loosely_named(kind, self.spare())

    def texts(self, kind: str) -> list[str]:
        names = dict.fromkeys([*self.named(kind), *self._nested(kind)])
        return [name for name in names if not isinstance(self.first(name), dict | None)]

    def spare(self) -> list[str]:
        """The filled columns that have no role, apart from a DataFrame's index."""
        free = [name for name in self.top if name not in self.taken]
        free = [name for name in free if name not in ("column 1", "Unnamed: 0")]
        return [name for name in free if self.first(name) is not None]

    def _nested(self, kind: str) -> list[str]:
        keys = named(kind, self.nested.values())
        paths = [path for key in keys for path, leaf in self.nested.items() if leaf == key]
        return [path for path in paths if path not in self.taken]

    def resolve(self, names: Any) -> list[str]:
        if names is None or names == "":
            return []
        if isinstance(names, list | tuple):
            return [column for name in names for column in self.resolve(name)]
        name = str(names)
        if name in self.top or self.first(name) is not None:
            return [name]
        if len(alike := [column for column in self.top if squash(column) == squash(name)]) == 1:
            return alike
        if "," in name:
            return self.resolve([part.strip() for part in name.split(",")])
        raise NoQuestionsError(f"{self.table.name} has no column {name!r}; {self._listed()}.")

    def missing(self, role: str) -> NoQuestionsError:
        for name in named(role, self.top):
            if self.first(name) is None:
                return NoQuestionsError(f"{self.table.name}: the column {name!r} is empty.")
        if len(self.top) == 1:
            return NoQuestionsError(
                f"{self.table.name} has only one column. For a table, give its --delimiter; write "
                'blocks of text as the question, options labelled A, B, ... and "Answer: B".'
            )
        shared = "list them with --options TEXT,TEXT if all questions share them, "
        return NoQuestionsError(
            f"{self.table.name} has no {role} column that is known by name; {self._listed()}. "
            f"Name it with --column {role}=NAME, {shared if role == 'options' else ''}"
            "or give --header-row 0 if there is no header."
        )

    def _listed(self) -> str:
        return f"its columns are {', '.join(map(shown, self.top[:20]))}"


def joined(value: Any) -> str:
    """A cell's text, or that of the items in its list."""
    return " ".join(map(as_text, value if isinstance(value, list) else [value])).strip()


def holds_several(value: Any) -> bool:
    if isinstance(value, list | dict):
        return len(value) > 1
    return re.search(r"[|;\n]|^[\[{]", as_text(value)) is not None
