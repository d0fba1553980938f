"""Read text whose cells are separated by commas, tabs, semicolons or bars."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from kappa_lens.data.loaders.limits import MAX_BYTES, MAX_ROWS, check_limit
from kappa_lens.data.loaders.sources.headers import (
    HEADER_SEARCH_ROWS,
    find_named_header,
    table_from_rows,
)
from kappa_lens.data.loaders.sources.text_blocks import are_text_blocks, read_text_blocks
from kappa_lens.data.loaders.table import Overrides, Table
from kappa_lens.utils.errors import KappaLensError

_DELIMITERS = ",\t;|"
_SAMPLE_LINES = 100
_MAX_LINES = 10 * MAX_ROWS
_MAX_LINES_IN_OPEN_QUOTE = 500


def read_delimited(text: str, name: str, overrides: Overrides) -> Table:
    """Read a text as a table, or as blocks of questions if no delimiter makes it one."""
    lines = list(islice(io.StringIO(text), _MAX_LINES + 1))
    check_limit(name, len(lines), _MAX_LINES, "lines")
    most_rows = MAX_ROWS + HEADER_SEARCH_ROWS + 1

    # The default limit of 128 KiB a cell is too small for long passages, and is global.
    previous_limit = csv.field_size_limit(MAX_BYTES)
    try:
        delimiter = overrides.delimiter
        if delimiter is None:
            samples = {each: _sample_rows(lines, each, name) for each in _DELIMITERS}
            delimiter = max(samples, key=lambda each: _score_as_table(samples[each], overrides))
            if are_text_blocks(samples[delimiter]):
                return read_text_blocks(lines, name, overrides)
        rows = list(islice(_parse_rows(lines, delimiter, name), most_rows + 1))
    finally:
        csv.field_size_limit(previous_limit)
    check_limit(name, len(rows), most_rows, "rows, empty ones included")
    return table_from_rows(rows, name, overrides)


def _sample_rows(lines: list[str], delimiter: str, name: str) -> list[list[str]]:
    return [row for row in _parse_rows(lines[:_SAMPLE_LINES], delimiter, name) if any(row)]


def _score_as_table(rows: list[list[str]], overrides: Overrides) -> tuple[bool, int, int]:
    """Rank a way to split lines: by a known header, then by rows of one width, then by width."""
    has_header = find_named_header(rows, overrides) is not None
    widths = Counter(len(row) for row in rows if len(row) > 2)
    width, count = widths.most_common(1)[0] if widths else (0, 0)
    return has_header, count, width


def _parse_rows(lines: list[str], delimiter: str, name: str) -> Iterator[list[str]]:
    """Parse strict CSV. A line with stray quotes is read alone, so it swallows no later rows."""
    done = 0
    while done < len(lines):
        start = done
        rest = (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for row in reader:
                done = start + reader.line_num
                yield row
        except csv.Error as error:
            if start + reader.line_num - done > _MAX_LINES_IN_OPEN_QUOTE:
                raise KappaLensError(
                    f"{name}, line {done + 1}: a quote is never closed; close or remove it."
                ) from error
            yield _parse_line(lines[done].rstrip(" \n"), delimiter)
            done += 1


def _parse_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True), [])
    except csv.Error:
        return line.split(delimiter)
