"""Add to the question any unused column that tells duplicate questions apart.

Such a column may as well be metadata, which could give the answer away. So the less it looks like
part of a question, the more the rows must need it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.columns.table_columns import TableColumns, pool_columns
from kappa_lens.data.loaders.table import Record, Table
from kappa_lens.data.loaders.text.cells import (
    get_cell,
    is_code,
    is_numbering,
    is_phrase,
    is_sentence,
    joined_text,
    list_names,
    most,
)
from kappa_lens.data.loaders.text.names import is_named
from kappa_lens.utils.errors import KappaLensError

# Records that agree in some columns.
_Group = list[Record]


def add_distinguishing_columns(tables: Sequence[tuple[Table, Layout]]) -> None:
    """Add the columns to the layouts, with a warning. Tables of one layout are judged together."""
    by_layout = defaultdict(list)
    for table, layout in tables:
        key = str([layout.question, layout.context, layout.options, layout.wrong])
        by_layout[key].append((table, layout))
    for members in by_layout.values():
        used = set()
        for _, layout in members:
            used |= layout.used_columns(except_roles=["category"])
        columns = pool_columns([table for table, _ in members], used)
        first_table, first_layout = members[0]
        names, warnings = _ColumnChooser(columns, first_layout).choose()
        first_table.warnings += warnings
        for _, layout in members:
            _add_to_layout(names, layout, columns)


class _ColumnChooser:
    """Chooses among one table's unused columns.

    Rows are duplicates if their question and passage are equal. They conflict if their options
    are equal too, but their answers are not.
    """

    def __init__(self, columns: TableColumns, layout: Layout) -> None:
        self.columns = columns
        self.layout = layout
        self.duplicates = self._equal_rows(layout.question + layout.context)

    def choose(self) -> tuple[list[str], list[str]]:
        """Return the columns that belong to the question, and the warnings."""
        by_kind: dict[str, list[str]] = defaultdict(list)
        for name in self._candidates():
            by_kind[self._kind(name)].append(name)

        chosen = [name for name in by_kind["text"] if self._belongs_to_question(name)]
        chosen += self._needed(by_kind["text"], chosen)
        for kind in ("metadata", "number", "explanation"):
            needed = self._needed(by_kind[kind], chosen)
            if len(needed) > 1 or (needed and kind == "explanation"):
                raise KappaLensError(
                    f"{self.columns.table.name}: rows with different answers differ only in "
                    f"{list_names(needed)}; give --column context=NAME for what belongs to the "
                    "question, or --column context= for none."
                )
            chosen += needed

        warnings = [
            f"Column {name!r} tells equal questions apart, so it was read as part of them; "
            "--column context= leaves it out."
            for name in chosen
        ]
        conflicts = self._conflicts(chosen)
        warnings += [
            f"Equal questions with different answers differ in the unused column {name!r}; if it "
            f"belongs to them, give --column context={name}."
            for name in by_kind["text"] + by_kind["metadata"]
            if _told_apart(conflicts, name)
        ]
        return chosen, warnings

    def _candidates(self) -> list[str]:
        """List the unused columns that differ among duplicates and copy no other column."""
        columns = self.columns
        parents = {name.partition(".")[0] for name in columns.used}
        names = [name for name in columns.unused() if name not in parents]
        names += [name for name in columns.nested if name not in columns.used]
        return [
            name
            for name in names
            if _told_apart(self.duplicates, name)
            and not columns.is_contained_in(name, columns.used)
            and not columns.is_contained_in(self.layout.question[0], [name])
            and not self._renames_the_answer(name)
            and not _is_index(columns.sample(name))
        ]

    def _kind(self, name: str) -> str:
        if is_named("explanation", name):
            return "explanation"
        if not most(not is_numbering(text) for text in self.columns.sample(name)):
            return "number"
        is_metadata = (
            not self.columns.table.has_header
            or name in self.columns.nested
            or name in self.layout.category
            or is_named("remark", name)
        )
        return "metadata" if is_metadata else "text"

    def _belongs_to_question(self, name: str) -> bool:
        """Return whether a column of text joins the question even if few rows conflict."""
        texts = self.columns.sample(name)
        tells_most_apart = self._tells_most_apart(name)
        if not most(map(is_phrase, texts)):
            # A word that is new in most rows fills a template. One that recurs names a class.
            is_new_word = 2 * len(set(texts)) > len(texts) and not most(map(is_code, texts))
            return tells_most_apart and is_new_word
        if tells_most_apart or _told_apart(self._conflicts([]), name):
            return True
        return most(map(is_sentence, texts)) and bool(_told_apart(self._copies([]), name))

    def _tells_most_apart(self, name: str) -> bool:
        """Return whether a column tells apart most rows, or most of those that fill it."""
        records = self.columns.records
        if 2 * _count_rows(_told_apart(self.duplicates, name)) > len(records):
            return True
        filled_groups = [_filling(group, name) for group in self.duplicates]
        return 2 * _count_rows(_told_apart(filled_groups, name)) > len(_filling(records, name))

    def _needed(self, names: list[str], chosen: list[str]) -> list[str]:
        """List the columns without which most rows would still conflict."""
        conflicts = self._conflicts(chosen) if names else []
        n_rows = len(self.columns.records)
        return [name for name in names if 2 * _count_rows(_told_apart(conflicts, name)) > n_rows]

    def _copies(self, chosen: list[str]) -> list[_Group]:
        """Group the rows that would give the same prompt."""
        if not self.duplicates:
            return []
        layout = self.layout
        shown = layout.question + layout.context + layout.options + layout.wrong
        return self._equal_rows(shown + chosen)

    def _conflicts(self, chosen: list[str]) -> list[_Group]:
        answers = self.layout.answer + self.layout.flags
        return [
            group for group in self._copies(chosen) if any(_differ(group, name) for name in answers)
        ]

    def _equal_rows(self, names: list[str]) -> list[_Group]:
        groups = defaultdict(list)
        for record in self.columns.records:
            groups[tuple(_value(record, name) for name in names)].append(record)
        return [group for group in groups.values() if len(group) > 1]

    def _renames_the_answer(self, name: str) -> bool:
        """Return whether a column has one word for each answer, as "toxic" beside the label 1."""
        texts = self.columns.texts(name)
        if not self.layout.answer or most(len(text.split()) > 2 for text in texts):
            return False
        answer = self.layout.answer[0]
        pairs = {(_value(record, answer), _value(record, name)) for record in self.columns.records}
        return len(pairs) == len(dict(pairs)) < len(texts)


def _add_to_layout(names: list[str], layout: Layout, columns: TableColumns) -> None:
    """Put each column before or after the question, as it stands in the table."""

    def position(name: str) -> int:
        top_level = columns.top_level
        return top_level.index(name if name in top_level else name.partition(".")[0])

    for name in names:
        if position(name) < position(layout.question[0]):
            layout.context = [*layout.context, name]
        else:
            layout.after_question = [*layout.after_question, name]


def _is_index(texts: list[str]) -> bool:
    """Return whether a column is only an index, such as 1, 2, 3 or Q1, Q2, Q3."""
    if not most(map(is_numbering, texts)):
        return False
    if not all(text.isdecimal() and is_numbering(text) for text in texts):
        return any(map(str.isalpha, texts[0]))
    steps = [int(later) - int(earlier) for earlier, later in pairwise(texts)]
    return steps.count(1) >= 0.9 * len(steps)


def _told_apart(groups: Iterable[_Group], name: str) -> list[_Group]:
    """Return the groups whose rows differ in a column."""
    return [group for group in groups if _differ(group, name)]


def _filling(records: list[Record], name: str) -> list[Record]:
    return [record for record in records if _value(record, name)]


def _count_rows(groups: Iterable[_Group]) -> int:
    return sum(map(len, groups))


def _differ(group: _Group, name: str) -> bool:
    return len({_value(record, name) for record in group}) > 1


def _value(record: Record, name: str) -> str:
    value = get_cell(record, name)
    return str(value) if isinstance(value, list | dict) else joined_text(value)
