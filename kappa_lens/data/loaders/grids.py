"""From rows of cells, as CSV files and sheets have them, to a table with named columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from statistics import median_high

from kappa_lens.data.loaders.blocks import are_blocks, block_table
from kappa_lens.data.loaders.cells import Looks, asks, is_sentence, look, usual_looks
from kappa_lens.data.loaders.names import loosely_named, named, option_series, squash
from kappa_lens.data.loaders.table import (
    MAX_BYTES,
    MAX_COLUMNS,
    MAX_ROWS,
    ROLES,
    BadRowError,
    Overrides,
    Row,
    Table,
    check_limit,
    most,
    shown,
)
from kappa_lens.utils.errors import KappaLensError

_HEADER_SEARCH_ROWS = 30
_LONGEST_OPEN_QUOTE = 500
_SAMPLE = 100
_NOTE = re.compile(r"(?i)(?:total|sum|count|source|notes?)\b")


def delimited_table(text: str, name: str, overrides: Overrides) -> Table:
    lines = list(islice(io.StringIO(text), 10 * MAX_ROWS + 1))
    check_limit(name, len(lines), 10 * MAX_ROWS, "lines")

    def sample(delimiter: str) -> list[list[str]]:
        return [row for row in _records(lines[:_SAMPLE], delimiter, name) if any(row)]

    def fit(delimiter: str) -> tuple[bool, int, int]:
        rows = sample(delimiter)
        widths = Counter(len(row) for row in rows if len(row) > 2)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        return _named_header(rows, overrides) is not None, count, width

    # The default limit of 128 KiB a cell is too small for long passages, and is global.
    previous_limit = csv.field_size_limit(MAX_BYTES)
    try:
        delimiter = overrides.delimiter or max(",\t;|", key=fit)
        if overrides.delimiter is None and are_blocks(sample(delimiter)):
            return block_table(lines, name, overrides)
        rows = list(islice(_records(lines, delimiter, name), MAX_ROWS + _HEADER_SEARCH_ROWS + 2))
    finally:
        csv.field_size_limit(previous_limit)
    check_limit(name, len(rows), MAX_ROWS + _HEADER_SEARCH_ROWS + 1, "rows, empty ones included")
    return grid_table(rows, name, overrides)


def _records(lines: list[str], delimiter: str, name: str) -> Iterator[list[str]]:
    """Strict CSV, but a line with stray quotes is read alone, so it cannot swallow later rows."""
    done = 0
    while done < len(lines):
        start = done
        rest = (lines[i] for i in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for record in reader:
                done = start + reader.line_num
                yield record
        except csv.Error as error:
            if start + reader.line_num - done > _LONGEST_OPEN_QUOTE:
                raise KappaLensError(
                    f"{name}, line {done + 1}: a quote is never closed; close or remove it."
                ) from error
            line = lines[done].rstrip(" \n")
            try:
                yield next(csv.reader([line], delimiter=delimiter, strict=True), [])
            except csv.Error:
                yield line.split(delimiter)
            done += 1


def grid_table(
    grid: list[list[str]], name: str, overrides: Overrides, split: str | None = None
) -> Table:
    filled = {n: _trimmed(row) for n, row in enumerate(grid, 1)}
    filled = {n: row for n, row in filled.items() if row}
    check_limit(name, max(map(len, filled.values()), default=0), MAX_COLUMNS, "columns")
    if not filled:
        return Table(name, [], split)
    width = Counter(map(len, filled.values())).most_common(1)[0][0]
    header_at = overrides.header_row
    if header_at is None:
        header_at = _header_row(filled, width, overrides)
    has_header = header_at > 0
    if has_header and header_at not in filled:
        return Table(name, [], split)

    body = {number: cells for number, cells in filled.items() if number > header_at}
    footer = _footer(body)
    looks = {} if has_header else usual_looks(list(islice(body.values(), _SAMPLE)))
    if has_header:
        header = filled[header_at]
    else:
        lengths = [len(cells) for cells in body.values() if _is_aligned(cells, width, looks)]
        header = [str(n) for n in range(1, max(lengths) + 1)]
    columns = _distinct(header)
    rows: list[Row] = []
    padding = [""] * len(columns)
    for number, cells in body.items():
        # Files joined end to end repeat their header.
        if number in footer or (has_header and cells == header):
            continue
        if not has_header and not rows and width > 1 and sum(map(bool, cells)) == 1:
            continue  # A title.
        if len(cells) > len(columns) or not (has_header or _is_aligned(cells, width, looks)):
            cause = f"it has {len(cells)} cells for {len(columns) if has_header else width} columns"
            rows.append(Row(number, BadRowError(cause)))
        else:
            rows.append(Row(number, dict(zip(columns, cells + padding, strict=False))))
            padding = []  # One full record names all columns; padding more would waste memory.
    notes = [f"Left out as a footer: {name}, row {n} ({shown(t)})." for n, t in footer.items()]
    return Table(name, rows, split, notes, has_header)


def _is_aligned(row: list[str], width: int, looks: Looks) -> bool:
    """Whether a row is as long as the others, but for a remark after its answer."""
    if len(row) == width:
        return True
    keys = {n: kind for n, kind in looks.items() if kind != "sentence" and 0 < n < len(row)}
    if not keys or any(look(row, n) != kind for n, kind in keys.items()):
        return False
    # A stray delimiter pushes the answer into a further cell.
    return all(look(row, n) != keys[max(keys)] for n in range(width, len(row)))


def _footer(body: dict[int, list[str]]) -> dict[int, str]:
    """By row, the notes under a table: last rows that fill too few cells to be questions."""
    counts = {number: sum(map(bool, cells)) for number, cells in body.items()}
    usual = median_high(counts.values() or [0])
    trailing = list(takewhile(lambda number: 2 * counts[number] <= usual, reversed(body)))
    footer: dict[int, str] = {}
    is_set_apart = False
    for number in reversed(trailing):
        text = " ".join(filter(None, body[number]))
        is_set_apart = is_set_apart or number - 1 not in body
        is_note = is_set_apart or (counts[number] == 1 and usual > 2) or _NOTE.match(text)
        if is_note and counts[number] <= 2 and not (asks(text) or "(B)" in text):
            footer[number] = text
        else:  # An unfinished question, which is a bad row.
            footer.clear()
    return footer


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header_row(filled: dict[int, list[str]], width: int, overrides: Overrides) -> int:
    """The header's row number, or 0 where the first full row is already a question."""
    top = list(islice(filled.items(), _HEADER_SEARCH_ROWS))
    if (found := _named_header([row for _, row in top], overrides)) is not None:
        return top[found][0]
    given = [name for name in overrides.columns.values() if isinstance(name, str)]
    if any(name.isdecimal() for name in given):
        return 0
    # A title is narrower than the table, and a row may lack its last cell, such as a remark.
    shortest = min(width, max(width - 1, 3))
    at = next((i for i, (_, row) in enumerate(top) if len(row) >= shortest), 0)
    number, first = top[at]
    same = _likeness(first, [row for _, row in top[at + 1 :]])
    answers = [is_same for kind, is_same in same if kind != "sentence"]
    if answers:
        is_question = answers[-1] or most(is_same for _, is_same in same)
    else:
        is_question = any(map(is_sentence, first))
    is_named = not {*map(squash, given)}.isdisjoint(filter(None, map(squash, first)))
    return 0 if is_question and not is_named else number


def _likeness(row: list[str], rest: list[list[str]]) -> list[tuple[str, bool]]:
    """For each column whose cells look alike, their look and whether this row shares it."""
    looks = usual_looks(rest).items()
    return [(kind, look(row, n) == kind) for n, kind in looks if n < len(row) and row[n]]


def _named_header(rows: list[list[str]], overrides: Overrides) -> int | None:
    """The row with the most known names, if it names the question and something else."""
    given = {squash(n) for n in overrides.columns.values() if isinstance(n, str)}
    given = {name for name in given if name and not name.isdecimal()}
    scores = {}
    for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
        cells = [cell.strip() for cell in row[:MAX_COLUMNS] if len(cell) < 100]
        asked = {cell for cell in cells if squash(cell) in given}
        known = {*asked, *option_series(cells), *(n for role in ROLES for n in named(role, cells))}
        questions = [*asked, *named("question", cells), *loosely_named("question", cells)]
        known.update(questions, loosely_named("options", cells), loosely_named("answer", cells))
        # A question about programming may well have "key" and "query" among its options.
        is_question = any(is_sentence(c) for c in row[:2] if c.strip() not in known)
        if questions and len(known - {None}) > 1 and not is_question:
            nearby = rows[index + 1 : index + 11] or rows[:index]
            rest = [_trimmed(other[:MAX_COLUMNS]) for other in nearby]
            same = _likeness(_trimmed(row), rest)
            if not same or not all(is_same for _, is_same in same):
                scores[index] = len(known)
    return max(scores, key=scores.__getitem__, default=None)


def _distinct(header: list[str]) -> list[str]:
    """Number repeated names, so that "Option, Option" is a series and neither is lost."""
    counts, seen, names = Counter(header), Counter[str](), []
    for position, name in enumerate(header, 1):
        seen[name] += 1
        repeated = f"{name} {seen[name]}" if counts[name] > 1 else name
        names.append(repeated if name else f"column {position}")
    return names
