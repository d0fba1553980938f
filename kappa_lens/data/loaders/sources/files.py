"""Read one file into tables. Its content decides the format, since suffixes are often wrong."""

import gzip
import io
import json
import re
from pathlib import Path

import chardet

from kappa_lens.data.loaders.limits import MAX_BYTES, MAX_ROWS, check_limit, check_size
from kappa_lens.data.loaders.sources.delimited import read_delimited
from kappa_lens.data.loaders.sources.headers import table_from_rows
from kappa_lens.data.loaders.sources.objects import name_class_labels
from kappa_lens.data.loaders.sources.records import read_json, read_python_data
from kappa_lens.data.loaders.sources.workbooks import Sheets, read_xls, read_xlsx
from kappa_lens.data.loaders.table import Overrides, Table
from kappa_lens.data.loaders.text.names import split_in_name
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

# The bytes that each format starts with.
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_XLSX = b"PK\x03\x04"
_XLS = b"\xd0\xcf\x11\xe0"

# A chat's code fence around the whole text, or comment lines before JSON.
_WRAPPING = re.compile(r"\A(?:```\w*\n|(?:(?://|#).*+\n)++(?=[\[{]))|(?<=\n)```\s*+\Z")
_JSON_START = re.compile(r'\s*+(\{\s*+["}]|\[\s*+([\[{"\]]|$))')


def read_file(path: Path, name: str, overrides: Overrides) -> list[Table]:
    """Read a file of any format. Messages call it `name`."""
    try:
        content = _read_bytes(path, name)
        if content.startswith(_PARQUET):
            return _read_parquet(content, name, overrides)
        if content.startswith(_XLSX):
            return _sheet_tables(read_xlsx(content, name), name, overrides)
        if content.startswith(_XLS):
            return _sheet_tables(read_xls(content), name, overrides)
    except KappaLensError:
        raise
    except Exception as error:  # zlib, Arrow, XML and Excel readers each raise their own.
        raise KappaLensError(
            f"Cannot read {name} ({one_line(error)}); give an intact, readable CSV, TSV, JSON, "
            "JSONL, Parquet or Excel file."
        ) from error

    text, warnings = _decode(content, name, overrides.encoding)
    tables = _read_text(text, name, overrides)
    for table in tables:
        table.warnings += warnings
    return tables


def _read_bytes(path: Path, name: str) -> bytes:
    """Read a file's content, unpacked if it is gzipped."""
    check_size(name, path.stat().st_size)
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        content = stream.read(MAX_BYTES + 1)
    check_size(name, len(content))
    return content


def _decode(content: bytes, name: str, given_encoding: str | None) -> tuple[str, list[str]]:
    """Return the text, and a warning if its code page was guessed."""
    # The whole file counts, since its first accent may come late. DOS and mainframe code pages
    # do not, since short files resemble them by chance.
    encoding = (
        given_encoding
        or chardet.detect(
            content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=MAX_BYTES
        )["encoding"]
    )
    try:
        text = content.decode(encoding or "")
    except (LookupError, ValueError) as error:
        raise KappaLensError(
            f"{name} is not {encoding or 'plain'} text; save it as UTF-8, or give its --encoding, "
            "such as utf-8, cp1252 or gbk."
        ) from error
    warnings = []
    if not given_encoding and not str(encoding).lower().startswith(("ascii", "utf")):
        warnings.append(f"{name} is not UTF-8 and was read as {encoding}; see --encoding.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), warnings


def _read_text(text: str, name: str, overrides: Overrides) -> list[Table]:
    if text.startswith("version https://git-lfs"):
        raise KappaLensError(f"{name} is a Git LFS pointer; fetch the file with `git lfs pull`.")
    # Line breaks stay, so that rows keep their numbers.
    text = _WRAPPING.sub(lambda match: "\n" * match[0].count("\n"), text)
    is_named_json = ".json" in name.lower() and text.lstrip().startswith(("{", "["))
    if overrides.delimiter is None and (is_named_json or _JSON_START.match(text)):
        return read_json(text, name, overrides)
    return [read_delimited(text, name, overrides)]


def _sheet_tables(sheets: Sheets, name: str, overrides: Overrides) -> list[Table]:
    return [
        table_from_rows(rows, f"{name}:{title}", overrides, split_in_name(title))
        for title, rows in sheets.items()
    ]


def _read_parquet(content: bytes, name: str, overrides: Overrides) -> list[Table]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_limit(name, file.metadata.num_rows, MAX_ROWS, "rows")
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_size(name, sum(group.total_byte_size for group in groups))
    # Repeated values are stored once, so the true size shows only while unpacking.
    records, size = [], 0
    for batch in file.iter_batches(batch_size=256):
        size += batch.nbytes
        check_size(name, size)
        records += batch.to_pylist(maps_as_pydicts="strict")
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return read_python_data(name_class_labels(records, features, overrides), name, overrides)
