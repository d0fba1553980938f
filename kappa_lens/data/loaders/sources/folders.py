"""Read every file of questions in a folder, and pass over the other files."""

import json
import re
from contextlib import suppress
from pathlib import Path

from kappa_lens.data.loaders.sources.chats import is_chat
from kappa_lens.data.loaders.sources.files import read_file
from kappa_lens.data.loaders.sources.objects import read_saved_dataset
from kappa_lens.data.loaders.table import Overrides, Record, Table
from kappa_lens.data.loaders.text.names import loosely_named, named, option_series, split_in_name
from kappa_lens.utils.errors import KappaLensError

_DATA_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls"}
_BACKUP_ENDINGS = ("~", ".bak", ".orig", ".old", ".tmp")


def read_folder(folder: Path, overrides: Overrides) -> list[Table]:
    """Read a folder's files, each with the split that its path names."""
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return read_saved_dataset(folder, overrides)

    files = _list_files(folder)
    other_tables = _read_other_suffixes(files, folder, overrides)
    tables = []
    for file in files:
        relative = file.relative_to(folder)
        if _suffix(file) in _DATA_SUFFIXES:
            found = read_file(file, relative.as_posix(), overrides)
        else:
            found = other_tables.get(file, [])
        for table in found:
            table.split = _split_in_path(relative) or table.split
        tables += found
    if not tables:
        raise KappaLensError(
            f"{folder} holds no CSV, TSV, JSON, JSONL, Parquet or Excel questions; to see why a "
            "file was passed over, give its own path."
        )
    return tables


def _list_files(folder: Path) -> list[Path]:
    """List the files at any depth, without hidden ones, backups and kappa_lens's own results."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not _is_hidden(file.relative_to(folder))
    ]
    results = {result for file in files for result in _result_files(file)}
    return [file for file in files if file not in results]


def _is_hidden(relative: Path) -> bool:
    # An editor's backup would repeat the questions of the file beside it.
    is_backup = relative.name.endswith(_BACKUP_ENDINGS)
    return is_backup or any(part.startswith((".", "~$", "__")) for part in relative.parts)


def _result_files(file: Path) -> list[Path]:
    """List a results.json that kappa_lens wrote and its tables, and nothing for another file."""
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


def _split_in_path(relative: Path) -> str | None:
    # The innermost name decides: "test/train.csv" holds training questions.
    for part in reversed(relative.parts):
        if split := split_in_name(part):
            return split
    return None


def _suffix(file: Path) -> str:
    """Return the suffix that tells a file's kind, which ".gz" and a shard's ".001" do not."""
    name = re.sub(r"(\.\d+)?(\.gz)?$", "", file.name.lower())
    return Path(name).suffix


def _read_other_suffixes(
    files: list[Path], folder: Path, overrides: Overrides
) -> dict[Path, list[Table]]:
    """Read the files whose suffix is not a usual one for data.

    A suffix counts once any file with it holds questions, so a damaged sibling is not lost.
    """
    tables: dict[Path, list[Table]] = {}
    errors: dict[Path, KappaLensError] = {}
    for file in files:
        if _suffix(file) not in _DATA_SUFFIXES and _may_be_data(file):
            try:
                tables[file] = read_file(file, file.relative_to(folder).as_posix(), overrides)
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
    """Judge a file by its name or its start, which spares reading weights and images whole."""
    if _suffix(file) == ".txt" or file.suffix == ".gz":
        return True
    with suppress(OSError), file.open("rb") as stream:
        return re.match(rb"\W*?[{\[]", stream.read(256)) is not None
    return False


def _holds_questions(table: Table, overrides: Overrides) -> bool:
    """Return whether a table begins with questions, which notes and notebooks do not."""
    return any(_is_question(record, overrides) for record in table.records[:10])


def _is_question(record: Record, overrides: Overrides) -> bool:
    names = list(record)
    if overrides.columns.get("question") in names or any(map(is_chat, record.values())):
        return True
    texts = named("question", names) or named("context", names) or loosely_named("question", names)
    answers = named("answer", names) or named("options", names) or option_series(names)
    return bool(texts and answers)
