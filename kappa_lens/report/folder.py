"""Write a run into its folder, keep the runs before it, and touch no other file."""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from kappa_lens.utils import processes
from kappa_lens.utils.disk import storage
from kappa_lens.utils.errors import KappaLensError

NAMES = (
    "report.html",
    "results.json",
    "predictions.csv",
    "doubt.csv",
    "kappa.safetensors",
    "kappa-portable.safetensors",
)
EXPERIMENTS = (
    "main",
    "portable",
    "gap",
    "geometry",
    "correlation",
    "strength",
    "layers",
    "data_efficiency",
    "transfer",
    "formats",
    "generation",
)
EARLIER = "earlier"
_EVERY_NAME = (*NAMES, *(f"{name}.csv" for name in EXPERIMENTS))
_STAGING_PREFIX = ".kappa-lens-staging-"
_UNFINISHED = (
    b"These results are incomplete, because the run was stopped while it wrote them. "
    b"Repeat the command.\n"
)
# How each table that we write begins, in every release.
_HEADERS = {
    "predictions.csv": b"id,rotation,text,answer,base,",
    "doubt.csv": b"id,rotation,doubt,",
    **{f"{name}.csv": b"model,data," for name in EXPERIMENTS},
}
_FREE_ANSWERS_HEADER = b"id,question,judge,base_text,"  # from `kappa-lens generate`, under any name
_REPORT_MARK = b'href="data:,">\n<title>KAPPA'
# A report that is newer than its run's other files by this many seconds has a user's changes.
_EDITED_AFTER = 2


def check_writable(folder: Path, names: Iterable[str] = NAMES) -> None:
    """Raise now if `names` could not be written into `folder`, and leave nothing behind."""
    if processes.rank() > 0:
        return
    with _output_folder(folder), _locked(folder):
        _require_replaceable(folder, list(names))
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")


def write_files(folder: Path, contents: Mapping[str, str | bytes]) -> Path | None:
    """Replace the run in `folder`. If that was a different one, keep it and return where.

    A study's first results give way to its finished ones, and never take their place.

    Name the report first: should this be killed, that file says that the folder is incomplete.
    """
    if processes.rank() > 0:
        return None
    # A lone surrogate in a source file must not cost a study its results.
    new = {
        name: text.encode(errors="backslashreplace") if isinstance(text, str) else text
        for name, text in contents.items()
    }
    with _output_folder(folder), _locked(folder):
        _require_replaceable(folder, list(new))
        earlier = [folder / name for name in _EVERY_NAME if _is_ours(folder / name)]
        if earlier and _is_pending(new) and _is_same_run(earlier, new):
            return None
        if not earlier or _is_same_run(earlier, new):
            _replace_run(folder, earlier, new)
            return None

        kept = _make_folder_for(earlier)
        try:
            # Copied, so that a kill at any moment leaves the earlier run whole in one place.
            for path in earlier:
                shutil.copy2(path, kept)
            _replace_run(folder, earlier, new)
        except BaseException:
            if all(path.exists() for path in earlier):  # they are back in their place
                shutil.rmtree(kept)
                with suppress(OSError):
                    kept.parent.rmdir()
            raise
        return kept


def _replace_run(folder: Path, earlier: list[Path], new: Mapping[str, bytes]) -> None:
    """Swap the earlier files for the new ones, so that the folder never holds some of each.

    An error or Ctrl-C puts the earlier files back. The report leaves first and arrives last, and
    in between a notice takes its place.
    """
    for abandoned in folder.glob(f"{_STAGING_PREFIX}*"):  # by a run that was killed
        shutil.rmtree(abandoned, ignore_errors=True)

    report, *others = dict.fromkeys([*new, *(path.name for path in earlier)])
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as staging:
        drafts = {name: Path(staging, f"new-{name}") for name in new}
        backups = {path.name: Path(staging, f"old-{path.name}") for path in earlier}
        for name, content in new.items():
            drafts[name].write_bytes(content)
        try:
            if report in backups:
                (folder / report).replace(backups[report])
            (folder / report).write_bytes(_UNFINISHED)
            for name in others:
                if name in backups:
                    (folder / name).replace(backups[name])
            for name in reversed(drafts):
                drafts[name].replace(folder / name)
        except BaseException:
            _roll_back(folder, drafts, backups)
            raise


def _roll_back(folder: Path, drafts: Mapping[str, Path], backups: Mapping[str, Path]) -> None:
    """Remove the new files that have arrived, and then restore the earlier ones, report last."""
    report, *others = drafts
    for name in others:
        if not drafts[name].exists():
            (folder / name).unlink(missing_ok=True)
    for name in reversed(list(backups)):
        if backups[name].exists():
            backups[name].replace(folder / name)
    if report not in backups:
        (folder / report).unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder with a file inside it, which runs on other machines see too."""
    path = folder / ".kappa-lens.lock"
    with FileLock(path):
        try:
            yield
        finally:
            with suppress(OSError):  # a run that waits for it then locks a new one
                path.unlink()


def _require_replaceable(folder: Path, names: list[str]) -> None:
    """Raise an OSError if writing `names` would destroy a file of the user's, or part of a run."""
    is_whole_run = "report.html" in names and "results.json" in names
    for name in names:
        path = folder / name
        if path.is_dir():
            raise IsADirectoryError(f"{name} there is a folder")
        if not os.path.lexists(path):
            continue
        if not _is_ours(path):
            raise FileExistsError(f"{name} there is not a file that kappa_lens wrote")
        if not is_whole_run and not _head(path).startswith(_FREE_ANSWERS_HEADER):
            raise FileExistsError(f"{name} there is part of an earlier run's results")
    if is_whole_run and os.path.lexists(folder / EARLIER) and not (folder / EARLIER).is_dir():
        raise NotADirectoryError(f"{EARLIER} there is a file")


def _is_ours(path: Path) -> bool:
    """Say whether kappa_lens wrote this file, judging by its content."""
    if not path.is_file():
        return False
    head = _head(path)
    if head.startswith(_FREE_ANSWERS_HEADER):
        return True
    if path.suffix == ".safetensors":
        return storage.kind_of(path) in ("kappa", "portable")
    if path.suffix == ".json":
        return _results_in(path.read_bytes()).get("kind") in ("results", "reproduction")
    if path.suffix == ".html":
        return head == _UNFINISHED or _REPORT_MARK in head
    return path.name in _HEADERS and head.startswith(_HEADERS[path.name]) and _is_of_the_run(path)


def _is_of_the_run(table: Path) -> bool:
    """Say whether the run beside a table wrote it. A user's own may have the same header."""
    results_path = table.with_name("results.json")
    if not _is_ours(results_path):
        return _is_ours(table.with_name("report.html"))
    results = _results_in(results_path.read_bytes())
    if results.get("kind") == "reproduction":
        return table.stem in results.get("experiments", ())
    return table.name in NAMES


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _results_in(content: bytes) -> dict[str, Any]:
    """Parse results.json without its times, which vary between runs. Other files give {}."""
    try:
        results = json.loads(content)
    except ValueError:
        return {}
    if not isinstance(results, dict):
        return {}
    return {key: value for key, value in results.items() if key not in ("seconds", "timings")}


def _is_same_run(earlier: list[Path], new: Mapping[str, bytes]) -> bool:
    """Say whether replacing the earlier files would lose nothing."""
    if {path.name for path in earlier} != set(new):
        return False
    # The report shows the run's time, so its content cannot be compared.
    report, *others = earlier
    if report.stat().st_mtime > max(path.stat().st_mtime for path in others) + _EDITED_AFTER:
        return False
    results = next((path for path in others if path.name == "results.json"), None)
    if results and (_is_pending(new) or _is_pending({results.name: results.read_bytes()})):
        others.remove(results)  # the edits and the predictions are final from the first
    return all(
        _comparable(path, path.read_bytes()) == _comparable(path, new[path.name]) for path in others
    )


def _is_pending(files: Mapping[str, bytes]) -> bool:
    """Say whether these are a study's first results, from before its controls ran."""
    return bool(_results_in(files.get("results.json", b"")).get("pending"))


def _comparable(path: Path, content: bytes) -> Any:
    """Return the part of a file that is the same in every run of one study."""
    if path.suffix == ".safetensors":  # whose metadata may come in any order
        return re.findall(rb'"checksum":"\w+"', content)[:1]
    if path.suffix == ".json":
        return _results_in(content)
    return content


def _make_folder_for(earlier: list[Path]) -> Path:
    """Make a new folder under earlier/, named after the time at which these files were written."""
    written = time.strftime("%Y-%m-%d-%H%M%S", time.localtime(earlier[0].stat().st_mtime))
    kept = earlier[0].parent / EARLIER / written
    number = 1
    while kept.exists():
        number += 1
        kept = kept.with_name(f"{written}-{number}")
    kept.mkdir(parents=True)
    return kept


@contextmanager
def _output_folder(folder: Path) -> Iterator[None]:
    """Create `folder`, explain any OSError, and remove the new folders that stay empty."""
    created: list[Path] = []
    try:
        for path in (*reversed(folder.parents), folder):
            if not path.exists():
                path.mkdir(exist_ok=True)
                created.append(path)
            elif not path.is_dir():
                raise NotADirectoryError(f"{path} is a file")
        yield
    except OSError as error:
        raise KappaLensError(
            f"Cannot write results to {folder}: {error.strerror or error}. Choose another folder."
        ) from error
    finally:
        for path in reversed(created):
            with suppress(OSError):
                path.rmdir()
