"""Fetch and verify the paper's benchmarks, from a local mirror, the cache or a download."""

import hashlib
import os
import tomllib
from importlib import resources
from pathlib import Path

from kappa_lens.data.questions import SPLITS
from kappa_lens.utils.disk.cache import cache_folder
from kappa_lens.utils.errors import KappaLensError

COMMIT = "5f690f2fca7244b93bc97a77461d99a368c94ac3"
BASE_URL = f"https://raw.githubusercontent.com/holi-lab/KAPPA/{COMMIT}/data/"
TIMEOUT_SECONDS = 10
BENCHMARKS: dict[str, dict[str, str]] = tomllib.loads(
    resources.files("kappa_lens.data.loaders").joinpath("benchmarks.toml").read_text("utf-8")
)


def benchmark_files(name: str, only: str | None = None) -> dict[str, Path]:
    """Return the verified file of each split, or of `only` that one."""
    entry = BENCHMARKS[name]
    fetch = _from_mirror if os.environ.get("KAPPA_LENS_DATA") else _from_cache
    splits = [only] if only else SPLITS
    return {split: fetch(entry["path"].format(split=split), entry[split]) for split in splits}


def _from_mirror(relative: str, checksum: str) -> Path:
    path = Path(os.environ["KAPPA_LENS_DATA"]).expanduser() / relative
    fix = "or unset KAPPA_LENS_DATA to download it"
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise KappaLensError(f"The mirror has no readable file {path}; add it, {fix}.")
    if not _has_checksum(path, checksum):
        raise KappaLensError(f"{path} does not match its checksum; replace it, {fix}.")
    return path


def _from_cache(relative: str, checksum: str) -> Path:
    root = cache_folder()
    path = root / "benchmarks" / COMMIT[:12] / relative
    try:
        if not (path.is_file() and _has_checksum(path, checksum)):
            path.unlink(missing_ok=True)
            _download(BASE_URL + relative, path, checksum)
    except OSError as error:
        raise KappaLensError(
            f"Cannot write to the cache {root} ({error.strerror}); "
            "set KAPPA_LENS_CACHE to a writable folder."
        ) from error
    return path


def _download(url: str, path: Path, checksum: str) -> None:
    import pooch
    import requests

    fix = "or set KAPPA_LENS_DATA to a local mirror"

    # pooch cannot check git blob ids. Checking inside the downloader still rejects a bad file
    # before pooch moves it into the cache.
    def verified_download(url: str, temporary: str, owner: object) -> None:
        try:
            pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)(url, temporary, owner)
        except requests.RequestException as error:
            reply = error.response
            cause = "no connection" if reply is None else f"HTTP {reply.status_code}"
            raise KappaLensError(
                f"Cannot download {url} ({cause}); check the network, {fix}."
            ) from error
        if not _has_checksum(Path(temporary), checksum):
            raise KappaLensError(f"{url} does not match its checksum; try again, {fix}.")

    # Unlike pooch.retrieve, this does not log that the file is unverified.
    pooch.core.stream_download(url, path, None, verified_download)


def _has_checksum(path: Path, checksum: str) -> bool:
    kind, expected = checksum.split(":")
    content = path.read_bytes()
    if kind == "git-blob":
        blob = b"blob %d\0%b" % (len(content), content)
        return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == expected
    return hashlib.sha256(content).hexdigest() == expected
