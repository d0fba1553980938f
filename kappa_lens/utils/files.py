"""Write files so that no interruption leaves one cut short, or a set of them mixed."""

import glob
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from kappa_lens.utils.errors import KappaLensError


def write_file(path: str | Path, content: bytes | Iterable[bytes]) -> None:
    path = Path(path).expanduser()
    draft = _draft_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            draft.replace(path)
        finally:
            _remove_drafts(path)
    except OSError as error:
        raise KappaLensError(
            f"Cannot write {path} ({error.strerror}); choose another place."
        ) from error


def replace_files(contents: Mapping[Path, bytes | None], notice: bytes) -> None:
    """An error or Ctrl-C leaves the earlier files. A kill leaves some files of one set.

    All the earlier files leave before a new one arrives. The first file leaves first and arrives
    last, and holds `notice` in between. A file whose content is None only leaves.
    """
    paths = list(contents)
    drafts = {path: _draft_name(path) for path in paths}
    backups = {path: _draft_name(path) for path in paths if path.exists()}
    try:
        for path, content in contents.items():
            if content is not None:
                drafts[path].write_bytes(content)
        for path in paths:
            if path in backups:
                path.replace(backups[path])
            if path == paths[0]:
                path.write_bytes(notice)
        for path in reversed(paths):
            if contents[path] is not None:
                drafts[path].replace(path)
    except BaseException:
        _put_back(paths, backups)
        _remove_drafts(*paths)
        raise
    _remove_drafts(*paths)


def _put_back(paths: list[Path], backups: Mapping[Path, Path]) -> None:
    moved = [path for path in reversed(paths) if path not in backups or backups[path].exists()]
    for path in moved[:-1]:
        path.unlink(missing_ok=True)
    for path in moved:
        if path in backups:
            backups[path].replace(path)
        else:
            path.unlink(missing_ok=True)


def _draft_name(path: Path) -> Path:
    # Named by hand because tempfile's files are readable by their owner only.
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")


def _remove_drafts(*paths: Path) -> None:
    """Also those that a killed run left."""
    for path in paths:
        for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 16}.tmp"):
            draft.unlink(missing_ok=True)
