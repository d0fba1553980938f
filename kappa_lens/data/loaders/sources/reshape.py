"""Reshape tables until they have one plain record for each question."""

from dataclasses import replace
from typing import Any

from kappa_lens.data.loaders.sources.chats import flatten_chats, is_chat
from kappa_lens.data.loaders.table import Row, Table
from kappa_lens.data.loaders.text.cells import as_flag
from kappa_lens.data.loaders.text.literals import parse_literal
from kappa_lens.data.loaders.text.names import named, option_series
from kappa_lens.utils.errors import KappaLensError


def reshape_tables(tables: list[Table]) -> list[Table]:
    """Parse records that were saved as text, flatten chats, and merge rows of single options."""
    for table in tables:
        _parse_saved_records(table)
    flatten_chats(tables)
    return [_merge_option_rows(table) for table in tables]


def _parse_saved_records(table: Table) -> None:
    """Parse the question column, if it holds records or chats that were saved as text."""
    records = table.records
    columns = named("question", records[0]) if records else []
    if not columns:
        return
    column = columns[0]
    first = parse_literal(records[0][column])
    if is_chat(first) or (isinstance(first, dict) and named("question", first)):
        for record in records:
            record[column] = parse_literal(record.get(column))


def _merge_option_rows(table: Table) -> Table:
    """Turn a table with a row for each option into one with a row for each question."""
    records = table.records
    names = list(dict.fromkeys(name for record in records[:200] for name in record))
    questions, options = named("question", names), named("one option", names)
    if not (questions and options) or named("options", names) or option_series(names):
        return table
    option = options[0]
    flags = [name for name in named("flag", names) + named("answer", names) if name != option]
    if not flags or any(as_flag(record.get(flags[0])) is None for record in records):
        return table
    flag = flags[0]
    repeated_ids = [
        name
        for name in named("id", names)
        if len({str(record.get(name)) for record in records}) < len(records)
    ]
    key_columns = [questions[0], *named("context", names), *repeated_ids]

    rows = []
    options_by_key: dict[tuple[str, ...], list[Any]] = {}
    for number, cells in table.rows:
        if not isinstance(cells, dict):  # Its question would silently lose an option.
            raise KappaLensError(f"{table.name}, row {number}: {cells}; repair it.")
        key = tuple(str(cells.get(name)) for name in key_columns)
        if key not in options_by_key:
            options_by_key[key] = []
            rest = {name: value for name, value in cells.items() if name not in (option, flag)}
            rows.append(Row(number, rest | {"options": options_by_key[key]}))
        options_by_key[key].append({"text": cells.get(option), "correct": cells.get(flag)})
    return replace(table, rows=rows) if len(rows) < len(records) else table
