"""From a folder, a hub data set or a Python object to tables."""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from kappa_lens.data.loaders.chats import is_chat
from kappa_lens.data.loaders.files import file_tables
from kappa_lens.data.loaders.names import loosely_named, named, option_series, split_named
from kappa_lens.data.loaders.records import python_tables, with_class_names
from kappa_lens.data.loaders.table import MAX_ROWS, Overrides, Table, check_limit
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

_DATA_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls"}


def path_tables(path: Path, overrides: Overrides) -> list[Table]:
    if not path.is_dir():
        return file_tables(path, path.name, overrides)
    if any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
        return _dataset_tables(path.resolve().name, overrides, "load_from_disk", str(path))

    files = [f for f in sorted(path.rglob("*")) if f.is_file() and not _is_hidden(f, path)]
    outputs = {output for file in files for output in _outputs_listed_by(file)}
    files = [file for file in files if file not in outputs]
    others = _tables_under_other_suffixes(files, path, overrides)
    tables = []
    for file in files:
        relative = file.relative_to(path)
        # The innermost name decides: "test/train.csv" holds training questions.
        split = next(filter(None, map(split_named, reversed(relative.parts))), None)
        is_data = _suffix(file) in _DATA_SUFFIXES
        found = (
            file_tables(file, relative.as_posix(), overrides) if is_data else others.get(file, [])
        )
        for table in found:
            table.split = split or table.split
            tables.append(table)
    if not tables:
        raise KappaLensError(
            f"{path} holds no CSV, TSV, JSON, JSONL, Parquet or Excel questions; to see why a file "
            "was passed over, give its own path."
        )
    return tables


def _is_hidden(file: Path, folder: Path) -> bool:
    # An editor's backup would repeat the questions of the file beside it.
    is_backup = file.name.endswith(("~", ".bak", ".orig", ".old", ".tmp"))
    return is_backup or any(p.startswith((".", "~$", "__")) for p in file.relative_to(folder).parts)


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _tables_under_other_suffixes(
    files: list[Path], folder: Path, overrides: Overrides
) -> dict[Path, list[Table]]:
    """A suffix counts once a file with it holds questions, so a damaged sibling is not lost."""
    tables: dict[Path, list[Table]] = {}
    errors: dict[Path, KappaLensError] = {}
    for file in files:
        if _suffix(file) not in _DATA_SUFFIXES and _may_be_data(file):
            try:
                tables[file] = file_tables(file, file.relative_to(folder).as_posix(), overrides)
            except KappaLensError as error:
                errors[file] = error
    suffixes = {
        _suffix(file)
        for file, found in tables.items()
        if any(_holds_questions(table, overrides) for table in found)
    }
    for file, cause in errors.items():
        if _suffix(file) in suffixes:
            raise cause
    return {file: found for file, found in tables.items() if _suffix(file) in suffixes}


def _may_be_data(file: Path) -> bool:
    """A look at its start spares reading weights and images whole."""
    if _suffix(file) == ".txt" or file.suffix == ".gz":
        return True
    with suppress(OSError), file.open("rb") as stream:
        return re.match(rb"\W*?[{\[]", stream.read(256)) is not None
    return False


def _holds_questions(table: Table, overrides: Overrides) -> bool:
    """Whether it names a question, and options or an answer. Notes and notebooks do not."""
    names = list(table.records[0]) if table.records else []
    if overrides.columns.get("question") in names or any(
        map(is_chat, table.records[0].values() if names else ())
    ):
        return True
    asks = named("question", names) or named("context", names) or loosely_named("question", names)
    return bool(
        asks and (named("answer", names) or named("options", names) or option_series(names))
    )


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
