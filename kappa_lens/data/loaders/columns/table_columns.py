"""Look a table's columns up by name and by content."""

from collections.abc import Collection, Iterable
from typing import Any

from kappa_lens.data.loaders.limits import MAX_COLUMNS, check_limit
from kappa_lens.data.loaders.table import Table
from kappa_lens.data.loaders.text.cells import (
    as_text,
    get_cell,
    is_blank,
    joined_text,
    list_names,
    most,
)
from kappa_lens.data.loaders.text.names import loosely_named, named, normalise
from kappa_lens.utils.errors import KappaLensError

_SAMPLE_ROWS = 200
_INDEX_NAMES = ("column 1", "Unnamed: 0")


class NoQuestionsError(KappaLensError):
    """A table holds something else, such as a workbook's sheet of notes."""


class TableColumns:
    """A table's columns, including those of nested records, which are named "parent.child".

    Attributes:
        top_level: The names that are not nested.
        nested: The child's name, for each nested column.
        used: The columns that already have a role. Searches pass over them.
    """

    def __init__(self, table: Table, used: Iterable[str] = ()) -> None:
        self.table = table
        self.records = table.records
        self.used = set(used)
        self.top_level = list(dict.fromkeys(key for record in self.records for key in record))
        check_limit(table.name, len(self.top_level), MAX_COLUMNS, "columns")
        options = named("options", self.top_level) + named("vague options", self.top_level)
        self.nested = {
            f"{parent}.{key}": key
            for record in self.records[:_SAMPLE_ROWS]
            for parent, value in record.items()
            if isinstance(value, dict) and parent not in options
            for key in value
        }

    def first_value(self, name: str) -> Any:
        """Return a column's first value that is not blank, or None."""
        values = (get_cell(record, name) for record in self.records)
        return next((value for value in values if not is_blank(value)), None)

    def texts(self, name: str) -> list[str]:
        """Return all of a column's single values that are not empty."""
        texts = (as_text(get_cell(record, name)) for record in self.records)
        return [text for text in texts if text]

    def sample(self, name: str) -> list[str]:
        """Return the texts in a column's first rows, with the items of a list joined."""
        texts = (joined_text(get_cell(record, name)) for record in self.records[:_SAMPLE_ROWS])
        return [text for text in texts if text]

    def is_contained_in(self, name: str, others: Collection[str]) -> bool:
        """Return whether a column's texts mostly recur within other columns of their rows."""
        return most(
            any(text in joined_text(get_cell(record, other)).lower() for other in others)
            for record in self.records[:_SAMPLE_ROWS]
            if (text := joined_text(get_cell(record, name)).lower())
        )

    def unused(self) -> list[str]:
        """List the filled top-level columns that have no role, apart from a DataFrame's index."""
        names = [name for name in self.top_level if name not in self.used]
        return [name for name in names if name not in _INDEX_NAMES and self._is_filled(name)]

    def named(self, kind: str) -> list[str]:
        """List the unused columns with such a name, and nested ones only if no other is filled."""
        top_level = [name for name in named(kind, self.top_level) if name not in self.used]
        filled = [name for name in top_level if self._is_filled(name)]
        return filled or self._nested_named(kind) or top_level

    def named_values(self, kind: str) -> list[str]:
        """List the unused, filled columns with such a name, at any level, that hold no records."""
        names = dict.fromkeys(self.named(kind) + self._nested_named(kind))
        return [name for name in names if not isinstance(self.first_value(name), dict | None)]

    def loosely_named(self, kind: str) -> list[str]:
        """List the unused, filled columns whose names add a few words to a usual one."""
        return loosely_named(kind, self.unused())

    def resolve(self, names: Any) -> list[str]:
        """Find the columns that a user means by a name, a list of names or "a,b"."""
        if names is None or names == "":
            return []
        if isinstance(names, list | tuple):
            return [column for name in names for column in self.resolve(name)]
        name = str(names)
        if name in self.top_level or self._is_filled(name):
            return [name]
        alike = [column for column in self.top_level if normalise(column) == normalise(name)]
        if len(alike) == 1:
            return alike
        if "," in name:
            return self.resolve([part.strip() for part in name.split(",")])
        raise NoQuestionsError(
            f"{self.table.name} has no column {name!r}; its columns are "
            f"{list_names(self.top_level)}."
        )

    def missing_role_error(self, role: str) -> NoQuestionsError:
        for name in named(role, self.top_level):
            if not self._is_filled(name):
                return NoQuestionsError(f"{self.table.name}: the column {name!r} is empty.")
        if len(self.top_level) == 1:
            return NoQuestionsError(
                f"{self.table.name} has only one column. For a table, give its --delimiter; write "
                'blocks of text as the question, options labelled A, B, ... and "Answer: B".'
            )
        fixes = f"Name it with --column {role}=NAME, "
        if role == "options":
            fixes += "list them with --options TEXT,TEXT if all questions share them, "
        return NoQuestionsError(
            f"{self.table.name} has no {role} column that is known by name; its columns are "
            f"{list_names(self.top_level)}. {fixes}or give --header-row 0 if there is no header."
        )

    def _is_filled(self, name: str) -> bool:
        return self.first_value(name) is not None

    def _nested_named(self, kind: str) -> list[str]:
        return [
            path
            for child in named(kind, self.nested.values())
            for path in self.nested
            if self.nested[path] == child and path not in self.used
        ]


def pool_columns(tables: list[Table], used: Iterable[str] = ()) -> TableColumns:
    """Look at several tables as one, so that a small split or file is judged like the others."""
    rows = [row for table in tables for row in table.rows]
    return TableColumns(Table(tables[0].name, rows, has_header=tables[0].has_header), used)
