"""Twins are rows that ask the same. An unused column that tells them apart is part of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kappa_lens.data.loaders.cells import is_numbering, is_prose
from kappa_lens.data.loaders.columns import Layout, TableColumns, joined
from kappa_lens.data.loaders.names import named
from kappa_lens.data.loaders.table import Table, cell, most, shown
from kappa_lens.utils.errors import KappaLensError

Records = list[dict[str, Any]]
_ROLES = ("question", "context", "options", "wrong", "answer", "marks")


def join_distinguishing_columns(found: Sequence[tuple[Table, Layout]]) -> None:
    """Tables of one layout are judged together, so that a small split reads like the others."""
    alike = defaultdict(list)
    for table, layout in found:
        alike[str([layout[role] for role in _ROLES[:4]])].append((table, layout))
    for members in alike.values():
        first, layout = members[0]
        rows = [row for table, _ in members for row in table.rows]
        columns = TableColumns(Table(first.name, rows, has_header=first.has_header))
        columns.taken.update(
            name for _, own in members for role in own if role != "category" for name in own[role]
        )
        names = _distinguishing(columns, layout, first.notes)
        for _, own in members:
            _join(names, own, columns)


def _distinguishing(columns: TableColumns, layout: Layout, notes: list[str]) -> list[str]:
    records, asked = columns.records, layout["question"] + layout["context"]
    twins = _groups(records, asked)
    if not twins:
        return []
    shown_so_far = asked + layout["options"] + layout["wrong"]

    def contradictions(also: list[str]) -> list[Records]:
        """Twins with the same options but different answers."""
        groups = _groups(records, shown_so_far + also)
        return [g for g in groups if any(_differ(g, n) for n in layout["answer"] + layout["marks"])]

    def are_most_rows(groups: Iterable[Records]) -> bool:
        return 2 * sum(map(len, groups)) > len(records)

    candidates = [n for n in _candidates(columns, layout) if any(_differ(g, n) for g in twins)]
    asides = [name for name in candidates if _is_aside(name, columns, layout)]
    clashes = contradictions([])
    names = [
        name
        for name in candidates
        if name not in asides
        and most(map(is_prose, columns.sample(name)))
        and (
            any(_differ(g, name) for g in clashes)
            or are_most_rows(g for g in twins if _differ(g, name))
        )
    ]
    # Single words and remarks are mostly about a question, unless it has no answer without them.
    for tier in ([n for n in candidates if n not in asides], asides):
        clashes = contradictions(names)
        needed = [n for n in tier if are_most_rows(g for g in clashes if _differ(g, n))]
        if tier is asides and len(needed) > 1:
            raise KappaLensError(
                f"{columns.table.name}: rows with different answers differ only in "
                f"{', '.join(map(shown, needed))}; give --column context=NAME for what belongs to "
                "the question, or --column context= for none."
            )
        names += needed
    notes += [
        f"Column {name!r} tells equal questions apart, so it was read as part of them; "
        "--column context= leaves it out."
        for name in names
    ]
    clashes = contradictions(names)
    notes += [
        f"Equal questions with different answers differ in the unused column {name!r}; if it "
        f"belongs to them, give --column context={name}."
        for name in candidates
        if any(_differ(group, name) for group in clashes)
    ]
    return names


def _candidates(columns: TableColumns, layout: Layout) -> list[str]:
    """The unused columns of text that do not give the answer away."""
    parents = {name.partition(".")[0] for name in columns.taken}
    nested = [name for name in columns.nested if name not in columns.taken]
    return [
        name
        for name in [*(n for n in columns.spare() if n not in parents), *nested]
        if most(not is_numbering(text) for text in columns.sample(name))
        and not named("explanation", [name])
        and not columns.is_inside(name, columns.taken)
        and not columns.is_inside(layout["question"][0], [name])
        and not _renames_the_answer(name, columns, layout)
    ]


def _renames_the_answer(name: str, columns: TableColumns, layout: Layout) -> bool:
    """Whether it has one word for each answer, as "toxic" beside the label 1."""
    texts = columns.values(name)
    if not layout["answer"] or most(len(text.split()) > 2 for text in texts):
        return False
    pairs = {(_value(r, layout["answer"][0]), _value(r, name)) for r in columns.records}
    return len(pairs) == len(dict(pairs)) < len(texts)


def _is_aside(name: str, columns: TableColumns, layout: Layout) -> bool:
    is_unnamed = not columns.table.has_header
    is_nested = name in columns.nested
    return is_unnamed or is_nested or name in layout["category"] or bool(named("remark", [name]))


def _join(names: list[str], layout: Layout, columns: TableColumns) -> None:
    """Each column goes before or after the question, as it does in the table."""
    question = layout["question"][0]

    def place(name: str) -> int:
        return columns.top.index(name if name in columns.top else name.partition(".")[0])

    for name in names:
        role = "context" if place(name) < place(question) else "sequel"
        layout[role] = [*layout[role], name]


def _groups(records: Records, names: list[str]) -> list[Records]:
    """The records that agree with another in all of these columns."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(_value(record, name) for name in names)].append(record)
    return [group for group in groups.values() if len(group) > 1]


def _differ(group: Records, name: str) -> bool:
    return len({_value(record, name) for record in group}) > 1


def _value(record: dict[str, Any], name: str) -> str:
    value = cell(record, name)
    return str(value) if isinstance(value, list | dict) else joined(value)
