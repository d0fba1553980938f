"""Stored files: safetensors with a JSON description, a kind and a format version. No pickle."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from kappa_lens import __version__
from kappa_lens.atomic import replace_files
from kappa_lens.errors import KappaLensError

FORMATS = {"kappa": 1, "study": 1, "table": 1, "shard": 1}


def serialise(kind: str, description: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    metadata = {
        "kind": kind,
        "format": str(FORMATS[kind]),
        "version": __version__,
        "description": json.dumps(description, default=_plain),
    }
    # safetensors refuses tensors that share memory, as a probe's layers do.
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write(path: str | Path, content: bytes) -> None:
    """An interrupted write leaves any earlier file as it was."""
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_files({path: content})
    except OSError as error:
        raise KappaLensError(
            f"Cannot write {path} ({error.strerror}); choose another place."
        ) from error


def read(path: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with _opened(path, kind) as file:
        # Copied out of the mapped file, which may later be replaced or cut short.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["description"]), tensors


def describe(path: str | Path, kind: str) -> dict[str, Any]:
    """The description alone."""
    with _opened(path, kind) as file:
        return json.loads(file.metadata()["description"])


@contextmanager
def _opened(path: str | Path, kind: str) -> Iterator[Any]:
    if not Path(path).is_file():
        raise KappaLensError(f"There is no file {path}; name one that `save` wrote.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                found = f"a saved {metadata['kind']}" if "kind" in metadata else "something else"
                raise KappaLensError(f"{path} holds {found}, not a saved {kind}.")
            if int(metadata["format"]) > FORMATS[kind]:
                raise KappaLensError(
                    f"{path} has format {metadata['format']}, and this version reads up to "
                    f"{FORMATS[kind]}; upgrade kappa_lens."
                )
            yield file
    except KappaLensError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise KappaLensError(
            f"{path} is damaged or unreadable ({error}); save it again."
        ) from error
