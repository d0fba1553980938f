"""The cache folder: downloaded benchmarks, and one entry for each model that has run."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kappa_lens.utils.errors import KappaLensError

# The cache may be a folder of the user's, so only names that we could have made count as ours.
_ENTRIES = {
    "activations": re.compile(r"(?P<name>.*)\.(?P<dtype>\w+)\.[0-9a-f]{32}"),
    "benchmarks": re.compile(r"[0-9a-f]{12}"),
}
_SHARD = re.compile(r"\d{20}-[0-9a-f]{16}\.safetensors")
_DEFAULT_GIB = 20.0


def cache_folder() -> Path:
    chosen = os.environ.get("KAPPA_LENS_CACHE") or platformdirs.user_cache_dir("kappa_lens")
    return Path(chosen).expanduser()


def cache_is_off() -> bool:
    return os.environ.get("KAPPA_LENS_NO_CACHE", "") not in ("", "0")


def cache_limit() -> float:
    """The most bytes of activations to keep."""
    given = os.environ.get("KAPPA_LENS_CACHE_GIB") or _DEFAULT_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 2**30
    raise KappaLensError(f"KAPPA_LENS_CACHE_GIB is {given!r}; give a number of GiB, such as 50.")


def trim_cache(limit: float) -> None:
    """Drop the least recently used activations until the rest fit. Reading a file touches it."""
    found = []
    for entry in (entry for entry in entries() if entry.dtype):
        for path in entry.folder.glob("*/*.safetensors"):
            with suppress(FileNotFoundError):  # another run may drop it meanwhile
                if _SHARD.fullmatch(path.name):
                    found.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    excess = sum(size for _, size, _ in found) - limit
    for _, size, path in sorted(found):
        if excess <= 0:
            break
        excess -= size
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # these two only if they are empty
            path.parent.parent.rmdir()


def short_name(model: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:80]


def model_folder(model: str, dtype: str, fingerprint: str) -> Path:
    return cache_folder() / "activations" / f"{short_name(model)}.{dtype}.{fingerprint}"


@dataclass(frozen=True)
class Entry:
    folder: Path
    name: str
    dtype: str

    def size(self) -> int:
        total = 0
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):  # another run may rename it meanwhile
                total += path.stat().st_size if path.is_file() else 0
        return total

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.folder.exists():
            raise KappaLensError(
                f"Could not remove all of {self.folder}; check its permissions, and that no run "
                "is writing there."
            )


def entries() -> list[Entry]:
    return [
        Entry(folder, **{"name": kind, "dtype": ""} | found.groupdict())
        for kind, pattern in _ENTRIES.items()
        for folder in sorted((cache_folder() / kind).glob("*/"))
        if (found := pattern.fullmatch(folder.name))
    ]
