"""Write a file so that no interruption leaves it cut short."""

import glob
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kappa_lens.utils.disk.hub import is_on_hub
from kappa_lens.utils.errors import KappaLensError

_ABANDONED_SECONDS = 3600


def write_file(path: str | Path, content: bytes | Iterable[bytes]) -> None:
    """Write a draft beside `path`, and rename it into place once it is whole."""
    if is_on_hub(path):  # or it would land in a local folder named "hf:"
        raise KappaLensError(f"Cannot write {path}; save to a local file, then run `hf upload`.")
    path = Path(path).expanduser()
    # Named by hand, because tempfile's files are readable by their owner only.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(path)
        try:
            with draft.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise KappaLensError(
            f"Cannot write {path} ({error.strerror}); choose another place."
        ) from error


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts that killed runs left. A recent one may belong to a live process."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 16}.tmp"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
