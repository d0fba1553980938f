"""Excel sheets as rows of cells, each as its author saw it."""

import datetime
import io
import re
import warnings
import zipfile
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from typing import Any

from kappa_lens.data.loaders.table import MAX_COLUMNS, check_size

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def xlsx_sheets(content: bytes, name: str) -> dict[str, list[list[str]]]:
    import openpyxl  # Not through pandas, which drops the number formats.

    archive = zipfile.ZipFile(io.BytesIO(content))
    check_size(name, sum(member.file_size for member in archive.infolist()))
    sheets: dict[str, list[list[str]]] = {}
    size = 0
    with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it skips.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # Some writers declare a wrong size, which would cut rows off.
            rows = sheets[sheet.title] = []
            for row in sheet.iter_rows():
                rows.append([_displayed(c.value, c.number_format) for c in row[: MAX_COLUMNS + 1]])
                size += 8 * (len(rows[-1]) + 8)  # Empty cells cost too.
                check_size(name, size)
            # openpyxl lists merged cells only if it holds every cell of the book in memory.
            for merged in _MERGED.findall(archive.read(sheet._worksheet_path)):
                left, top, _, bottom = openpyxl.utils.range_boundaries(merged.decode())
                _fill_down(rows, top - 1, bottom, left - 1)
    return sheets


def xls_sheets(content: bytes) -> dict[str, list[list[str]]]:
    import pandas as pd
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())
    frames = pd.read_excel(book, None, header=None, dtype=object, na_filter=False, engine="xlrd")
    sheets = {}
    for title, frame in frames.items():
        sheets[title] = [[_displayed(value, None) for value in row] for row in frame.to_numpy()]
        for top, end, left, _ in book.sheet_by_name(title).merged_cells:
            _fill_down(sheets[title], top, end, left)
    return sheets


def _fill_down(rows: list[list[str]], top: int, end: int, column: int) -> None:
    """Repeat a merged cell in each of its rows. Not across: a wide title is still one cell."""
    if top >= len(rows) or column >= len(rows[top]):
        return
    for row in rows[top + 1 : end]:
        if any(row):  # An empty row only makes the one above it taller.
            row += [""] * (column + 1 - len(row))
            row[column] = rows[top][column]


def _displayed(value: Any, number_format: str | None) -> str:
    """A spreadsheet cell as its author saw it: 1.50, 007, 25%, $5, 1/3 or TRUE."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    # Excel keeps 15 digits and rounds halves away from zero: 2.5 shows as 3, and 1.005 as 1.01.
    size = Decimal(f"{abs(value):.15g}")
    if fraction := re.search(r"(\S )?[?#0]+/([1-9]\d*|[?#0]+)", number_format or ""):
        digits = _fraction(size, fraction[2], is_mixed=bool(fraction[1]))
        return f"-{digits}" if value < 0 else digits
    style = re.match(r'"?([$€£]?)"?(#,##)?(0+)(?:\.(0+))?(%?)(?:_.)?(?:;|$)', number_format or "")
    if style is None:
        return f"{value:.15g}"
    currency, commas, zeros, decimals, percent = style.groups("")
    width = len(f"{zeros}.{decimals}" if decimals else zeros)
    grouping = "," if commas else ""
    with localcontext(rounding=ROUND_HALF_UP):
        digits = format(100 * size if percent else size, f"0{width}{grouping}.{len(decimals)}f")
    sign = "-" if value < 0 and digits.strip("0.,") else ""
    return f"{sign}{currency}{digits}{percent}"


def _fraction(size: Decimal, below: str, is_mixed: bool) -> str:
    """`below` is a fixed denominator, or a placeholder for each of its digits."""
    if below[0] in "?#0":
        top, bottom = Fraction(size).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    else:
        top, bottom = int((size * int(below)).to_integral(ROUND_HALF_UP)), int(below)
    whole, rest = divmod(top, bottom)
    if not rest:
        return str(whole)
    return f"{whole} {rest}/{bottom}" if is_mixed and whole else f"{top}/{bottom}"
