"""Keep each prompt's results on disk, in files that are written once and never changed.

A shard gets its name only when it is whole, and no two writers choose the same name. So a
killed run, a full disk and runs that share the folder can leave it incomplete, but never wrong.
"""

import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from kappa_lens.utils import processes
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.cache import cache_limit, trim_cache
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.errors import KappaLensError

Values = dict[str, Tensor]  # each has one row a prompt

_SHARD_BYTES = 2**25
_SHARD_SECONDS = 15  # the most work that a kill can lose, besides the running batch
_ABANDONED_SECONDS = 3600  # a draft this old is a killed run's
_SPARE_DISK = 2**29  # left for the results themselves


class Shards:
    """The files in one folder of the cache. Trouble with the disk only adds to `notes`.

    Without a folder nothing is found or kept. Leaving a `with` block writes what is waiting, so
    an interrupted run keeps what it has done.
    """

    def __init__(self, folder: Path | None, notes: list[str]) -> None:
        self._folder = folder
        self._notes = notes
        self._keys: list[str] = []
        self._waiting: list[Values] = []
        self._written_at = time.monotonic()
        self._writable = folder is not None
        self._limit = cache_limit() if folder else 0.0

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        with suppress(OSError):
            for draft in self._folder.glob(".*.tmp") if self._folder else ():
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()

    def find(self, rows: Mapping[str, int]) -> Iterator[tuple[list[int], Values]]:
        """Yield the stored values of those `rows` whose keys are here, a shard at a time.

        Every process gets the first one's, so that all work from the very same numbers.
        """
        local = self.read(rows)
        while found := processes.all_gather(next(local, None))[0]:
            yield found

    def read(self, rows: Mapping[str, int]) -> Iterator[tuple[list[int], Values]]:
        """Do what `find` does, for this process alone."""
        wanted = dict(rows)
        for path in self._paths():
            if not wanted:
                return
            try:
                if wanted.keys().isdisjoint(storage.describe(path, "shard").get("keys", ())):
                    continue
                about, values = storage.read(path, "shard")
            except KappaLensError:
                self._discard(path)
                continue
            with suppress(OSError):  # the cache may be another user's
                os.utime(path)
            places = [place for place, key in enumerate(about["keys"]) if key in wanted]
            yield [wanted.pop(about["keys"][place]) for place in places], take(values, places)

    def add(self, keys: Sequence[str], values: Values) -> None:
        if not self._writable:
            return
        self._keys += keys
        self._waiting.append(values)
        size = sum(tensor.nbytes for part in self._waiting for tensor in part.values())
        if size >= _SHARD_BYTES or time.monotonic() - self._written_at >= _SHARD_SECONDS:
            self._flush()

    def _flush(self) -> None:
        keys, parts = self._keys, self._waiting
        self._keys, self._waiting = [], []
        self._written_at = time.monotonic()
        if not keys or not self._folder:
            return
        values = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        content = storage.serialise("shard", {"keys": keys}, values)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < len(content) + _SPARE_DISK:
                raise OSError(None, "The disk is nearly full")
            # Older shards sort first, so a prompt that was stored twice always reads the same.
            name = f"{time.time_ns():020}-{secrets.token_hex(8)}.safetensors"
            write_file(self._folder / name, content)
            trim_cache(self._limit)
        except (OSError, KappaLensError) as error:
            self._writable = False
            reason = getattr(error.__cause__ or error, "strerror", error)
            self._notes.append(
                f"The cache could not be written ({reason}), so a repeat will run the model again; "
                "free some space with `kappa-lens cache clear`, or set KAPPA_LENS_CACHE."
            )

    def _paths(self) -> list[Path]:
        try:
            return sorted(self._folder.glob("*.safetensors")) if self._folder else []
        except OSError:
            return []

    def _discard(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()
            self._notes.append("A damaged file in the cache was dropped, and its prompts rerun.")


def take(values: Values, places: Sequence[int]) -> Values:
    """Select those places of every tensor."""
    return {name: tensor[list(places)] for name, tensor in values.items()}
