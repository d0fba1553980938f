"""The folder of results. It holds one run, keeps the runs before it, and touches nothing else."""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from kappa_lens.utils import processes, storage
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.files import replace_files

NAMES = (
    "report.html",
    "results.json",
    "predictions.csv",
    "doubt.csv",
    "kappa.safetensors",
    "kappa-portable.safetensors",
)
EXPERIMENTS = (
    *("main", "portable", "gap", "geometry", "correlation", "strength", "layers"),
    *("data_efficiency", "transfer", "formats", "generation"),
)
EARLIER = "earlier"
_EVERY_NAME = (*NAMES, *(f"{name}.csv" for name in EXPERIMENTS))
_UNFINISHED = (
    b"These results are incomplete, because the run was stopped while it wrote them. "
    b"Repeat the command.\n"
)
# How each text file that we write begins, in every release.
_BEGINNINGS = {
    "predictions.csv": b"id,rotation,text,answer,base,",
    "doubt.csv": b"id,rotation,doubt,",
    **{f"{name}.csv": b"model,data," for name in EXPERIMENTS},
}
_FREE_ANSWERS = b"id,question,judge,base_text,"  # which `kappa-lens generate` puts in any file
_EDITED_AFTER = 2  # seconds after the other files, by which a report shows a user's changes


def check_writable(folder: Path, names: Iterable[str] = NAMES) -> None:
    """Raise now if `names` could not be written into `folder`. Leaves nothing behind."""
    if processes.rank() == 0:
        with _output_folder(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            _require_ours(folder, names)
            file.write(b"0")


def write_files(folder: Path, contents: Mapping[str, str | bytes]) -> Path | None:
    """Replace the folder's run, and return where that is kept, unless it was the same.

    Name the report first: should this be killed, it says that the folder is not whole.
    """
    # A lone surrogate in a source file must not cost a study its results.
    encoded = {
        name: text.encode(errors="backslashreplace") if isinstance(text, str) else text
        for name, text in contents.items()
    }
    if processes.rank() > 0:
        return None
    with _output_folder(folder), _locked(folder):
        _require_ours(folder, encoded)
        earlier = [folder / name for name in _EVERY_NAME if _is_ours(folder / name)]
        kept = None if not earlier or _is_same_run(earlier, encoded) else _new_folder(earlier)
        try:
            for path in earlier if kept else ():
                shutil.copy2(path, str(kept))
            new = {folder / name: content for name, content in encoded.items()}
            replace_files(new | {path: None for path in earlier if path not in new}, _UNFINISHED)
        except BaseException:
            if kept and all(map(Path.exists, earlier)):  # they are back in their place
                shutil.rmtree(kept)
                with suppress(OSError):
                    kept.parent.rmdir()
            raise
    return kept


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock lies in the folder, so that runs on other machines see it too."""
    with FileLock(path := folder / ".kappa-lens.lock"):
        try:
            yield
        finally:
            with suppress(OSError):  # a run that waits for it then locks a new one
                path.unlink()


def _require_ours(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir():
            raise IsADirectoryError(f"{path.name} there is a folder")
        if (path.exists() or path.is_symlink()) and not _is_ours(path):
            raise FileExistsError(f"{path.name} there is not a file that kappa_lens wrote")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".safetensors":
        return storage.kind_of(path) in ("kappa", "portable")
    if path.suffix == ".json":
        return _results_in(path.read_bytes()).get("kind") in ("results", "reproduction")
    with path.open("rb") as file:
        head = file.read(512)
    if path.suffix == ".html":
        return head == _UNFINISHED or b'href="data:,">\n<title>KAPPA' in head
    if head.startswith(_FREE_ANSWERS):
        return True
    # Anyone may keep a table that begins "model,data", so it counts only beside our report.
    return head.startswith(_BEGINNINGS.get(path.name, _FREE_ANSWERS)) and any(
        _is_ours(path.with_name(name)) for name in ("report.html", "results.json")
    )


def _results_in(content: bytes) -> dict[str, Any]:
    """Without the times, which differ between runs of one study. Empty for any other file."""
    try:
        return {k: v for k, v in json.loads(content).items() if k not in ("seconds", "timings")}
    except (ValueError, AttributeError):
        return {}


def _is_same_run(earlier: list[Path], new: Mapping[str, bytes]) -> bool:
    if {path.name for path in earlier} != set(new):
        return False
    report, *others = earlier
    if report.stat().st_mtime > max(path.stat().st_mtime for path in others) + _EDITED_AFTER:
        return False
    return all(_gist(p, p.read_bytes()) == _gist(p, new[p.name]) for p in others)


def _gist(path: Path, content: bytes) -> Any:
    """What is the same between two runs of one study."""
    if path.suffix == ".safetensors":  # whose tensors may come in any order
        return re.findall(rb'"checksum":"\w+"', content)[:1]
    return _results_in(content) if path.suffix == ".json" else content


def _new_folder(earlier: list[Path]) -> Path:
    """Named after the time at which those files were written."""
    written = time.strftime("%Y-%m-%d-%H%M%S", time.localtime(earlier[0].stat().st_mtime))
    names = (f"{written}-{n}" if n > 1 else written for n in count(1))
    kept = next(path for name in names if not (path := earlier[0].parent / EARLIER / name).exists())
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
