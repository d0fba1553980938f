"""Read Excel sheets into rows of cells, each cell as its author saw it."""

import datetime
import io
import re
import warnings
import zipfile
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from typing import Any

from kappa_lens.data.loaders.limits import MAX_COLUMNS, check_size

# Each sheet's rows of cells, by its title.
Sheets = dict[str, list[list[str]]]

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_FRACTION_FORMAT = re.compile(r"(?P<whole>\S )?[?#0]+/(?P<denominator>[1-9]\d*|[?#0]+)")
_DECIMAL_FORMAT = re.compile(r'"?([$€£]?)"?(#,##)?(0+)(?:\.(0+))?(%?)(?:_.)?(?:;|$)')


def read_xlsx(content: bytes, name: str) -> Sheets:
    """Read the visible sheets of an .xlsx file."""
    import openpyxl  # Not through pandas, which drops the number formats.

    archive = zipfile.ZipFile(io.BytesIO(content))
    check_size(name, sum(member.file_size for member in archive.infolist()))
    sheets: Sheets = {}
    size = 0
    with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it skips.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for sheet in book.worksheets:
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # Some writers declare a wrong size, which would cut rows off.
            rows = []
            for row in sheet.iter_rows():
                cells = row[: MAX_COLUMNS + 1]
                rows.append([_format_cell(cell.value, cell.number_format or "") for cell in cells])
                size += 8 * (len(cells) + 8)  # Empty cells cost too.
                check_size(name, size)
            # openpyxl lists merged cells only if it holds every cell of the book in memory.
            for merged in _MERGED.findall(archive.read(sheet._worksheet_path)):
                left, top, _, bottom = openpyxl.utils.range_boundaries(merged.decode())
                _fill_down(rows, top=top - 1, end=bottom, column=left - 1)
            sheets[sheet.title] = rows
    return sheets


def read_xls(content: bytes) -> Sheets:
    """Read the sheets of an .xls file, without their number formats."""
    import pandas as pd
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())
    frames = pd.read_excel(
        book, sheet_name=None, header=None, dtype=object, na_filter=False, engine="xlrd"
    )
    sheets = {}
    for title, frame in frames.items():
        rows = [[_format_cell(value) for value in row] for row in frame.to_numpy()]
        for top, end, left, _ in book.sheet_by_name(title).merged_cells:
            _fill_down(rows, top=top, end=end, column=left)
        sheets[title] = rows
    return sheets


def _fill_down(rows: list[list[str]], top: int, end: int, column: int) -> None:
    """Repeat a merged cell in each of its rows. Not across: a wide title is still one cell."""
    if top >= len(rows) or column >= len(rows[top]):
        return
    for row in rows[top + 1 : end]:
        if any(row):  # An empty row only makes the one above it taller.
            row += [""] * (column + 1 - len(row))
            row[column] = rows[top][column]


def _format_cell(value: Any, number_format: str = "") -> str:
    """Write a cell's value as Excel displays it: 1.50, 007, 25%, $5, 1/3 or TRUE."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return _format_number(value, number_format)
    return str(value)


def _format_number(value: float, number_format: str) -> str:
    # Excel keeps 15 digits and rounds halves away from zero: 2.5 shows as 3, and 1.005 as 1.01.
    size = Decimal(f"{abs(value):.15g}")
    if style := _FRACTION_FORMAT.search(number_format):
        digits = _format_fraction(size, style["denominator"], is_mixed=bool(style["whole"]))
        return f"-{digits}" if value < 0 else digits
    style = _DECIMAL_FORMAT.match(number_format)
    if style is None:
        return f"{value:.15g}"
    currency, commas, zeros, decimals, percent = style.groups("")
    width = len(f"{zeros}.{decimals}" if decimals else zeros)
    grouping = "," if commas else ""
    with localcontext(rounding=ROUND_HALF_UP):
        digits = format(100 * size if percent else size, f"0{width}{grouping}.{len(decimals)}f")
    sign = "-" if value < 0 and digits.strip("0.,") else ""
    return f"{sign}{currency}{digits}{percent}"


def _format_fraction(size: Decimal, denominator_format: str, is_mixed: bool) -> str:
    """Write a fraction, whose format has a fixed denominator or a placeholder for each digit."""
    if denominator_format[0] in "?#0":
        largest = 10 ** len(denominator_format) - 1
        numerator, denominator = Fraction(size).limit_denominator(largest).as_integer_ratio()
    else:
        denominator = int(denominator_format)
        numerator = int((size * denominator).to_integral(ROUND_HALF_UP))
    whole, rest = divmod(numerator, denominator)
    if not rest:
        return str(whole)
    if is_mixed and whole:
        return f"{whole} {rest}/{denominator}"
    return f"{numerator}/{denominator}"
