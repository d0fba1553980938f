"""Find the header and the footer among rows of cells, and make a table of the rows between."""

import re
from collections import Counter
from itertools import islice, takewhile
from statistics import median_high

from kappa_lens.data.loaders.limits import MAX_COLUMNS, check_limit
from kappa_lens.data.loaders.table import ROLES, BadRowError, Overrides, Row, Table
from kappa_lens.data.loaders.text.cells import (
    CellKind,
    asks,
    cell_kind,
    column_kinds,
    is_sentence,
    most,
    short_repr,
)
from kappa_lens.data.loaders.text.names import loosely_named, named, normalise, option_series

HEADER_SEARCH_ROWS = 30
_SAMPLE_ROWS = 100
_FOOTER_START = re.compile(r"(?i)(?:total|sum|count|source|notes?)\b")

# The cells of each row that is not empty, by the row's number.
_NumberedRows = dict[int, list[str]]


def table_from_rows(
    rows: list[list[str]], name: str, overrides: Overrides, split: str | None = None
) -> Table:
    """Make a table of rows of cells. Without a header, its columns are named "1", "2", ..."""
    filled = {number: cells for number, cells in enumerate(map(_trim, rows), 1) if cells}
    if not filled:
        return Table(name, [], split)
    check_limit(name, max(map(len, filled.values())), MAX_COLUMNS, "columns")
    usual_width = Counter(map(len, filled.values())).most_common(1)[0][0]
    header_row = overrides.header_row
    if header_row is None:
        header_row = _find_header_row(filled, usual_width, overrides)
    if header_row and header_row not in filled:
        return Table(name, [], split)

    body = {number: cells for number, cells in filled.items() if number > header_row}
    footer = _find_footer(body)
    if header_row:
        records = _rows_with_header(body, filled[header_row], footer)
    else:
        records = _rows_without_header(body, usual_width, footer)
    warnings = [
        f"Left out as a footer: {name}, row {number} ({short_repr(text)})."
        for number, text in footer.items()
    ]
    return Table(name, records, split, warnings, has_header=header_row > 0)


def _rows_with_header(body: _NumberedRows, header: list[str], footer: dict[int, str]) -> list[Row]:
    columns = _distinct_names(header)
    rows = []
    for number, cells in body.items():
        if number in footer or cells == header:  # Files joined end to end repeat their header.
            continue
        if len(cells) > len(columns):
            rows.append(_row_of_wrong_width(number, cells, len(columns)))
        else:
            rows.append(Row(number, dict(zip(columns, cells, strict=False))))
    _pad_first_record(rows, columns)
    return rows


def _rows_without_header(body: _NumberedRows, width: int, footer: dict[int, str]) -> list[Row]:
    kinds = column_kinds(list(islice(body.values(), _SAMPLE_ROWS)))
    aligned = {number for number, cells in body.items() if _is_aligned(cells, width, kinds)}
    n_columns = max(len(body[number]) for number in aligned)
    columns = [str(position) for position in range(1, n_columns + 1)]
    rows: list[Row] = []
    for number, cells in body.items():
        is_title = not rows and width > 1 and _count_filled(cells) == 1
        if is_title or number in footer:
            continue
        if number in aligned:
            rows.append(Row(number, dict(zip(columns, cells, strict=False))))
        else:
            rows.append(_row_of_wrong_width(number, cells, width))
    _pad_first_record(rows, columns)
    return rows


def _row_of_wrong_width(number: int, cells: list[str], width: int) -> Row:
    return Row(number, BadRowError(f"it has {len(cells)} cells for {width} columns"))


def _pad_first_record(rows: list[Row], columns: list[str]) -> None:
    """Give the first record every column, which names them all. Padding more wastes memory."""
    first = next((row.cells for row in rows if isinstance(row.cells, dict)), {})
    for column in columns:
        first.setdefault(column, "")


def _is_aligned(row: list[str], width: int, kinds: dict[int, CellKind]) -> bool:
    """Return whether a row is as long as the others, but for a remark after its answer."""
    if len(row) == width:
        return True
    answer_like = [
        column for column, kind in kinds.items() if kind != "sentence" and 0 < column < len(row)
    ]
    if not answer_like or any(cell_kind(row, column) != kinds[column] for column in answer_like):
        return False
    # A stray delimiter pushes the answer into a further cell.
    answer_kind = kinds[answer_like[-1]]
    return all(cell_kind(row, column) != answer_kind for column in range(width, len(row)))


def _find_footer(body: _NumberedRows) -> dict[int, str]:
    """Return, by number, the text of the last rows that fill too few cells to be questions."""
    counts = {number: _count_filled(cells) for number, cells in body.items()}
    usual = median_high(counts.values() or [0])
    trailing = list(takewhile(lambda number: 2 * counts[number] <= usual, reversed(body)))
    footer: dict[int, str] = {}
    follows_gap = False
    for number in reversed(trailing):
        text = " ".join(filter(None, body[number]))
        follows_gap = follows_gap or number - 1 not in body
        is_note = follows_gap or (counts[number] == 1 and usual > 2) or _FOOTER_START.match(text)
        if is_note and counts[number] <= 2 and not (asks(text) or "(B)" in text):
            footer[number] = text
        else:  # An unfinished question, which is a bad row.
            footer.clear()
    return footer


def _find_header_row(filled: _NumberedRows, width: int, overrides: Overrides) -> int:
    """Return the header's row number, or 0 where the first full row is already a question."""
    numbers = list(islice(filled, HEADER_SEARCH_ROWS))
    rows = [filled[number] for number in numbers]
    index = find_named_header(rows, overrides)
    if index is not None:
        return numbers[index]
    given = _given_names(overrides)
    if any(name.isdecimal() for name in given):
        return 0
    # A title is narrower than the table, and a row may lack its last cell, such as a remark.
    shortest = min(width, max(width - 1, 3))
    index = next((i for i, row in enumerate(rows) if len(row) >= shortest), 0)
    cells = set(map(normalise, rows[index])) - {""}
    has_given_name = any(normalise(name) in cells for name in given)
    if _looks_like_data(rows[index], rows[index + 1 :]) and not has_given_name:
        return 0
    return numbers[index]


def _looks_like_data(row: list[str], rest: list[list[str]]) -> bool:
    """Return whether a row's answer, or most of its cells, are of the same kind as the others'."""
    matches = _compare_kinds(row, rest)
    answer_matches = [is_same for kind, is_same in matches if kind != "sentence"]
    if not answer_matches:
        return any(map(is_sentence, row))
    return answer_matches[-1] or most(is_same for _, is_same in matches)


def _compare_kinds(row: list[str], rest: list[list[str]]) -> list[tuple[CellKind, bool]]:
    """Return the kind of each column that has one in `rest`, and whether `row` shares it."""
    return [
        (kind, cell_kind(row, column) == kind)
        for column, kind in column_kinds(rest).items()
        if column < len(row) and row[column]
    ]


def find_named_header(rows: list[list[str]], overrides: Overrides) -> int | None:
    """Return the index of the row with the most known names, of those that name the question."""
    given = {normalise(name) for name in _given_names(overrides)}
    given = {name for name in given if name and not name.isdecimal()}
    scores = {}
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        known = _known_names(row, given)
        if len(known - {None}) < 2:
            continue
        # A question about programming may well have "key" and "query" among its options.
        if any(is_sentence(cell) for cell in row[:2] if cell.strip() not in known):
            continue
        nearby = rows[index + 1 : index + 11] or rows[:index]
        matches = _compare_kinds(_trim(row), [_trim(other[:MAX_COLUMNS]) for other in nearby])
        if not matches or not all(is_same for _, is_same in matches):
            scores[index] = len(known)
    return max(scores, key=scores.__getitem__, default=None)


def _known_names(row: list[str], given: set[str]) -> set[str | None]:
    """Return a row's cells that are known as names, or none unless one may name the question."""
    cells = [cell.strip() for cell in row[:MAX_COLUMNS] if len(cell) < 100]
    known: set[str | None] = {cell for cell in cells if normalise(cell) in given}
    known.update(named("question", cells), loosely_named("question", cells))
    if not known:
        return known
    for role in ROLES:
        known.update(named(role, cells))
    known.update(option_series(cells))
    known.update(loosely_named("options", cells), loosely_named("answer", cells))
    return known


def _given_names(overrides: Overrides) -> list[str]:
    return [name for name in overrides.columns.values() if isinstance(name, str)]


def _distinct_names(header: list[str]) -> list[str]:
    """Number repeated names, so that "Option, Option" is a series and neither is lost."""
    counts = Counter(header)
    seen = Counter[str]()
    names = []
    for position, name in enumerate(header, 1):
        seen[name] += 1
        if not name:
            names.append(f"column {position}")
        elif counts[name] > 1:
            names.append(f"{name} {seen[name]}")
        else:
            names.append(name)
    return names


def _trim(row: list[str]) -> list[str]:
    """Strip each cell, and drop the empty ones at the end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
