"""Find, list and trim the cache, which holds activations and downloaded benchmarks."""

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
    """Return KAPPA_LENS_CACHE, or else the platform's cache folder for this package."""
    chosen = os.environ.get("KAPPA_LENS_CACHE") or platformdirs.user_cache_dir("kappa_lens")
    return Path(chosen).expanduser()


def cache_is_off() -> bool:
    """Say whether KAPPA_LENS_NO_CACHE is set."""
    return os.environ.get("KAPPA_LENS_NO_CACHE", "") not in ("", "0")


def cache_limit() -> float:
    """Return how many bytes of activations the cache may keep."""
    given = os.environ.get("KAPPA_LENS_CACHE_GIB") or _DEFAULT_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 2**30
    raise KappaLensError(f"KAPPA_LENS_CACHE_GIB is {given!r}; give a number of GiB, such as 50.")


def trim_cache(limit: float) -> None:
    """Drop the least recently used activations until the rest fit in `limit` bytes."""
    shards = _shard_files()
    excess = sum(status.st_size for status in shards.values()) - limit
    # Reading a shard updates its time of modification.
    for path in sorted(shards, key=lambda path: (shards[path].st_mtime_ns, path)):
        if excess <= 0:
            break
        excess -= shards[path].st_size
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # these two only if they are empty
            path.parent.parent.rmdir()


def _shard_files() -> dict[Path, os.stat_result]:
    found = {}
    for entry in _entries_of("activations"):
        for path in entry.folder.glob("*/*.safetensors"):
            if _SHARD.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another run may drop it meanwhile
                    found[path] = path.stat()
    return found


def short_name(model: str) -> str:
    """Return the last part of a model's name, made safe for a folder's name."""
    return re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:80]


def model_folder(model: str, dtype: str, fingerprint: str) -> Path:
    """Return the folder for one model's activations."""
    return cache_folder() / "activations" / f"{short_name(model)}.{dtype}.{fingerprint}"


@dataclass(frozen=True)
class Entry:
    """One model's activations, or one downloaded benchmark, which has no `dtype`."""

    folder: Path
    name: str
    dtype: str

    def size(self) -> int:
        """Return the size in bytes."""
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
    """List what the cache holds."""
    return [entry for kind in _ENTRIES for entry in _entries_of(kind)]


def _entries_of(kind: str) -> list[Entry]:
    found = []
    for folder in sorted((cache_folder() / kind).glob("*/")):
        match = _ENTRIES[kind].fullmatch(folder.name)
        if match:
            parts = match.groupdict()
            found.append(Entry(folder, parts.get("name", kind), parts.get("dtype", "")))
    return found
