"""Output files, written together or not at all."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from kappa_lens._errors import KappaLensError
from kappa_lens._report.formats import plain
from kappa_lens._resources import processes
from kappa_lens._resources.atomic import replace_files

NAMES = (
    "report.html",
    "results.json",
    "predictions.csv",
    "doubt.csv",
    "kappa.safetensors",
    "kappa-portable.safetensors",
)
_UNFINISHED = (
    b"These results are incomplete, because the run was stopped while it wrote them. "
    b"Repeat the command.\n"
)
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def check_writable(folder: Path, names: Iterable[str] = NAMES) -> None:
    """Raise now if `names` could not be written into `folder`. Leaves nothing behind."""
    if processes.rank() == 0:
        with _output_folder(folder, names), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")


def write_files(folder: Path, contents: Mapping[str, str | bytes | None]) -> None:
    """Name the report first: should the run be killed, it says that the folder is not whole.

    Where the content is None, an earlier file of that name is removed.
    """
    # A lone surrogate in a source file must not cost a study its results.
    encoded = {
        folder / name: text.encode(errors="backslashreplace") if isinstance(text, str) else text
        for name, text in contents.items()
    }
    if processes.rank() == 0:
        with _output_folder(folder, contents):
            replace_files(encoded, _UNFINISHED)


def as_json(value: Any) -> str:
    """NaN and infinities become null."""
    return json.dumps(plain(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"


@contextmanager
def _output_folder(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Create `folder`, explain any OSError, and remove the new folders that stay empty."""
    created: list[Path] = []
    try:
        for path in (*reversed(folder.parents), folder):
            if not path.exists():
                path.mkdir(exist_ok=True)
                created.append(path)
            elif not path.is_dir():
                raise NotADirectoryError(f"{path} is a file")
        for name in names:
            if (folder / name).is_dir():
                raise IsADirectoryError(f"{name} there is a folder")
        yield
    except OSError as error:
        raise KappaLensError(
            f"Cannot write results to {folder}: {error.strerror or error}. Choose another folder."
        ) from error
    finally:
        for path in reversed(created):
            with suppress(OSError):
                path.rmdir()


def as_csv(frame: pd.DataFrame) -> str:
    safe = frame.rename(columns=_defused)
    for place, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            safe.isetitem(place, pd.Series(map(_defused, column), frame.index, dtype=object))
    # The csv module quotes a carriage return in a cell only if lines end in one.
    return safe.to_csv(index=False, lineterminator="\r\n")


def _defused(cell: object) -> object:
    """With an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
