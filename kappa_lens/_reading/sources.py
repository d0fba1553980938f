"""From a folder, a hub data set or a Python object to tables."""

import json
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from kappa_lens._errors import KappaLensError
from kappa_lens._reading.files import file_tables
from kappa_lens._reading.names import split_named
from kappa_lens._reading.records import python_tables, with_class_names
from kappa_lens._reading.table import MAX_ROWS, Overrides, Table, check_limit
from kappa_lens._text import one_line

_DATA_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls"}


def path_tables(path: Path, overrides: Overrides) -> list[Table]:
    if not path.is_dir():
        return file_tables(path, path.name, overrides)
    if any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
        return _dataset_tables(path.resolve().name, overrides, "load_from_disk", str(path))

    files = [file for file in sorted(path.rglob("*")) if _is_data(file.relative_to(path))]
    outputs = {output for file in files for output in _outputs_listed_by(file)}
    tables = []
    for file in files:
        if file in outputs or not file.is_file():
            continue
        relative = file.relative_to(path)
        # The innermost name decides: "test/train.csv" holds training questions.
        split = next(filter(None, map(split_named, reversed(relative.parts))), None)
        for table in file_tables(file, relative.as_posix(), overrides):
            table.split = split or table.split
            tables.append(table)
    if not tables:
        raise KappaLensError(f"{path} holds no CSV, TSV, JSON, JSONL, Parquet or Excel questions.")
    return tables


def _is_data(relative: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__")) for part in relative.parts)
    return not hidden and Path(relative.name.lower().removesuffix(".gz")).suffix in _DATA_SUFFIXES


def _outputs_listed_by(file: Path) -> list[Path]:
    """If `file` is a results.json that kappa_lens wrote: it, and the tables written beside it."""
    if file.name != "results.json":
        return []
    try:
        results = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):  # The user's, so reading it names the fault.
        return []
    match results:
        case {"kind": "results"}:
            return [file, file.parent / "predictions.csv", file.parent / "doubt.csv"]
        case {"kind": "reproduction", "experiments": [*experiments]}:
            return [file, *(file.parent / f"{name}.csv" for name in experiments)]
    return []


def hub_tables(source: str, overrides: Overrides) -> list[Table]:
    name, _, config = source.removeprefix("hf:").partition(":")
    if not name:
        raise KappaLensError("No data set is named after hf:; write hf:NAME or hf:NAME:CONFIG.")
    return _dataset_tables(source, overrides, "load_dataset", name, config or None)


def _dataset_tables(
    name: str, overrides: Overrides, loader: str, *arguments: str | None
) -> list[Table]:
    import datasets

    try:
        dataset = getattr(datasets, loader)(*arguments)
    except Exception as error:  # The hub, HTTP, Arrow and the file system each raise their own.
        fix = "; check hf:NAME[:CONFIG] and the network" if name.startswith("hf:") else ""
        raise KappaLensError(f"Cannot load {name} ({one_line(error)}){fix}.") from error
    return object_tables(dataset, name, overrides)


def object_tables(source: Any, name: str, overrides: Overrides) -> list[Table]:
    if isinstance(source, Mapping) and source and all(map(_is_frame, source.values())):
        return [
            Table(f"{name}:{key}", table.rows, split_named(str(key)))
            for key, part in source.items()
            for table in object_tables(part, name, overrides)
        ]
    if _is_a(source, "pandas", "DataFrame"):
        if source.columns.has_duplicates:
            raise KappaLensError("The DataFrame has two columns of one name; rename one.")
        if source.index.name is not None and source.index.name not in source.columns:
            source = source.reset_index()
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif _is_a(source, "datasets", "Dataset"):
        check_limit(name, len(source), MAX_ROWS, "rows")
        source = with_class_names(
            source.with_format(None).to_list(), source.features.to_dict(), overrides
        )
    elif _is_a(source, "datasets", "IterableDataset"):
        features = source.features.to_dict() if source.features else {}
        source = with_class_names(list(islice(source, MAX_ROWS + 1)), features, overrides)
    elif isinstance(source, bytes) or not isinstance(source, Iterable):
        raise KappaLensError(
            f"Cannot read questions from {type(source).__name__}; give a path, a benchmark's "
            "name, a DataFrame, a Dataset or a list of dicts."
        )
    elif not isinstance(source, Mapping):
        source = list(islice(source, MAX_ROWS + 1))
    return python_tables(source, name, overrides)


def _is_frame(value: Any) -> bool:
    is_dataset = any(_is_a(value, "datasets", kind) for kind in ("Dataset", "IterableDataset"))
    return is_dataset or _is_a(value, "pandas", "DataFrame")


def _is_a(value: Any, module: str, kind: str) -> bool:
    """isinstance without the import, which is slow and which the value's maker has already done."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))
