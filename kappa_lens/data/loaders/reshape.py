"""Tables that need reshaping before they have one plain record for each question."""

from dataclasses import replace
from typing import Any

from kappa_lens.data.loaders.chats import is_chat
from kappa_lens.data.loaders.names import named, option_series
from kappa_lens.data.loaders.options import as_mark, parsed_literal
from kappa_lens.data.loaders.table import Row, Table
from kappa_lens.utils.errors import KappaLensError


def unpacked(table: Table) -> Table:
    """A table whose question column holds records saved as text, with those records parsed."""
    records = table.records
    if not records or not (names := named("question", records[0])):
        return table
    name = names[0]
    first = parsed_literal(records[0][name])
    if is_chat(first) or (isinstance(first, dict) and named("question", first)):
        for record in records:
            record[name] = parsed_literal(record.get(name))
    return table


def folded(table: Table) -> Table:
    """A table with one row for each option, as one row for each question; any other unchanged."""
    records = table.records
    names = list(dict.fromkeys(name for record in records[:200] for name in record))
    question, option = named("question", names), named("one option", names)
    if not (question and option) or named("options", names) or option_series(names):
        return table
    marks = [n for n in named("mark", names) + named("answer", names) if n != option[0]]
    if not marks or any(as_mark(record.get(marks[0])) is None for record in records):
        return table
    ids = [n for n in named("id", names) if len({str(r.get(n)) for r in records}) < len(records)]
    shared = [question[0], *named("context", names), *ids]
    rows: dict[Any, Row] = {}
    for number, cells in table.rows:
        if not isinstance(cells, dict):  # Its question would silently lose an option.
            raise KappaLensError(f"{table.name}, row {number}: {cells}; repair it.")
        rest = {n: value for n, value in cells.items() if n not in (option[0], marks[0])}
        key = tuple(str(cells.get(name)) for name in shared)
        record: Any = rows.setdefault(key, Row(number, {**rest, "options": []})).cells
        record["options"].append({"text": cells.get(option[0]), "correct": cells.get(marks[0])})
    return replace(table, rows=list(rows.values())) if len(rows) < len(records) else table
