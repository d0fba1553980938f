"""From one file to tables. The content decides the format, because extensions are often wrong."""

import gzip
import io
import json
import re
from pathlib import Path
from typing import Any

import chardet

from kappa_lens.data.loaders.grids import delimited_table, grid_table
from kappa_lens.data.loaders.names import split_named
from kappa_lens.data.loaders.records import json_tables, python_tables, with_class_names
from kappa_lens.data.loaders.table import (
    MAX_BYTES,
    MAX_ROWS,
    Overrides,
    Table,
    check_limit,
    check_size,
)
from kappa_lens.data.loaders.workbooks import xls_sheets, xlsx_sheets
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

# A chat's code fence around the whole text, or comment lines before JSON.
_WRAPPING = re.compile(r"\A(?:```\w*\n|(?:(?://|#).*+\n)++(?=[\[{]))|(?<=\n)```\s*+\Z")
_JSON_START = re.compile(r'\s*+(\{\s*+["}]|\[\s*+([\[{"\]]|$))')


def file_tables(path: Path, name: str, overrides: Overrides) -> list[Table]:
    try:
        content = _content(path, name)
        if content.startswith(b"PAR1"):
            return python_tables(_parquet_records(content, name, overrides), name, overrides)
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            sheets = xlsx_sheets(content, name) if content[:2] == b"PK" else xls_sheets(content)
            return [
                grid_table(rows, f"{name}:{title}", overrides, split_named(title))
                for title, rows in sheets.items()
            ]
    except KappaLensError:
        raise
    except Exception as error:  # zlib, Arrow, XML and Excel readers each raise their own.
        raise KappaLensError(
            f"Cannot read {name} ({one_line(error)}); give an intact, readable CSV, TSV, JSON, "
            "JSONL, Parquet or Excel file."
        ) from error

    text, notes = _decoded(content, name, overrides.encoding)
    if text.startswith("version https://git-lfs"):
        raise KappaLensError(f"{name} is a Git LFS pointer; fetch the file with `git lfs pull`.")
    # Line breaks stay, so that rows keep their numbers.
    text = _WRAPPING.sub(lambda match: "\n" * match[0].count("\n"), text)
    named_json = ".json" in name.lower() and text.lstrip().startswith(("{", "["))
    if overrides.delimiter is None and (named_json or _JSON_START.match(text)):
        tables = json_tables(text, name, overrides)
    else:
        tables = [delimited_table(text, name, overrides)]
    for table in tables:
        table.notes += notes
    return tables


def _content(path: Path, name: str) -> bytes:
    check_size(name, path.stat().st_size)
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        content = stream.read(MAX_BYTES + 1)
    check_size(name, len(content))
    return content


def _decoded(content: bytes, name: str, given: str | None) -> tuple[str, list[str]]:
    # The whole file counts, since its first accent may come late. DOS and mainframe code pages
    # do not, since short files resemble them by chance.
    encoding = (
        given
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
    notes = []
    if not given and not str(encoding).lower().startswith(("ascii", "utf")):
        notes.append(f"{name} is not UTF-8 and was read as {encoding}; see --encoding.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), notes


def _parquet_records(content: bytes, name: str, overrides: Overrides) -> list[dict[str, Any]]:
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
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return with_class_names(records, about.get("info", {}).get("features", {}), overrides)
