"""Keep the finished parts of a reproduction on disk, so that a stopped run resumes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from kappa_lens import __version__
from kappa_lens.edits.kappa import RECIPES, Kappa
from kappa_lens.experiments._subject import Row
from kappa_lens.report.formats import plain
from kappa_lens.utils import processes
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import fingerprint

Part = TypeVar("Part")


def part_key(*settings: Any) -> str:
    return fingerprint(__version__, repr(settings))[:16]


class Parts:
    """The parts of one model on one set. `key` covers all that they depend on."""

    def __init__(self, folder: Path, key: str) -> None:
        self.key = key
        self._folder = folder / "parts" / key

    def rows(self, name: str, compute: Callable[[], Iterable[Row]]) -> list[Row]:
        path = self._folder / f"{name}.safetensors"
        return _stored(
            lambda: storage.read(path, "table")[0]["rows"],
            lambda: plain(list(compute())),
            lambda rows: write_file(path, storage.serialise("table", {"rows": rows}, {})),
        )

    def edits(self, compute: Callable[[], dict[str, Kappa]]) -> dict[str, Kappa]:
        paths = {
            name: self._folder / f"kappa-{name}.safetensors" for name in (*RECIPES, "knowledge")
        }
        return _stored(
            lambda: {name: Kappa.load(path) for name, path in paths.items()},
            compute,
            lambda edits: [edits[name].save(path) for name, path in paths.items()],
        )


def _stored(
    load: Callable[[], Part], compute: Callable[[], Part], save: Callable[..., Any]
) -> Part:
    """Load a part, or else compute and save it.

    The first process's files decide for all, since computing takes every process.
    """
    found = None
    if processes.rank() == 0:
        with suppress(KappaLensError):  # absent, damaged or newer: the work is simply done again
            found = load()
    if (found := processes.all_gather(found)[0]) is None:
        found = compute()
        processes.on_first(lambda: save(found))
    return found
