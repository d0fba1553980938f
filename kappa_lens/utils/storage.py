"""Stored files: safetensors with a kind, a format version, a description and a checksum."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import xxhash
from torch import Tensor

from kappa_lens import __version__
from kappa_lens.utils.activation_store import ActivationStore
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import raw_bytes
from kappa_lens.utils.migrations import checksum_covers_shapes

Tensors = Mapping[str, Tensor | ActivationStore]

FORMATS = {"kappa": 3, "portable": 2, "probes": 1, "study": 3, "table": 2, "shard": 2}
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}
_OPENERS = {"kappa": "kl.load_edit", "portable": "kl.load_edit"}
_OPENERS |= {"probes": "kl.Probes.load", "study": "kl.Study.load"}


def serialise(kind: str, description: dict[str, Any], tensors: Tensors) -> bytes:
    return b"".join(pieces(kind, description, tensors))


def pieces(kind: str, description: dict[str, Any], tensors: Tensors) -> Iterator[Any]:
    """The file, a few megabytes at a time. The library's own writer needs it all in memory.

    The description goes in the header, which safetensors limits to 100 MB.
    """
    text = to_json(description)
    header: dict[str, Any] = {
        "__metadata__": {
            "kind": kind,
            "format": str(FORMATS[kind]),
            "version": __version__,
            "description": text,
            "checksum": _checksum(kind, FORMATS[kind], text, tensors),
        }
    }
    # The widest values first, so that every tensor is aligned.
    ordered, start = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize), 0
    for name, tensor in ordered:
        end = start + tensor.shape.numel() * tensor.dtype.itemsize
        shape = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape)}
        header[name], start = shape | {"data_offsets": [start, end]}, end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield len(encoded).to_bytes(8, "little") + encoded
    for _, tensor in ordered:
        yield from _contents(tensor)


def _contents(tensor: Tensor | ActivationStore) -> Iterator[memoryview]:
    return map(raw_bytes, tensor.chunks() if isinstance(tensor, ActivationStore) else [tensor])


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _checksum(kind: str, version: int, description: str, tensors: Tensors) -> str:
    """Part of the format: safetensors itself notices a cut file, but not a changed value."""
    digest = xxhash.xxh3_128(description.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        if checksum_covers_shapes(kind, version):
            digest.update(f"{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        for piece in _contents(tensors[name]):
            digest.update(piece)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read(path: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with _opened(path, kind) as file:
        # Copied out of the mapped file, which may later be replaced or cut short.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata()
        expected = _checksum(kind, int(metadata["format"]), metadata["description"], tensors)
        if metadata["checksum"] != expected:
            raise ValueError("its checksum does not match")
        return json.loads(metadata["description"]), tensors


def kind_of(path: str | Path) -> str | None:
    """None for a file that cannot be opened; `read` says why."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            return (file.metadata() or {}).get("kind")
    except (safetensors.SafetensorError, OSError):
        return None


def describe(path: str | Path, kind: str) -> dict[str, Any]:
    """The description alone, unchecked."""
    with _opened(path, kind) as file:
        return json.loads(file.metadata()["description"])


@contextmanager
def _opened(path: str | Path, kind: str) -> Iterator[Any]:
    if not (path := Path(path).expanduser()).exists():
        raise KappaLensError(f"There is no file {path}; name one that `save` wrote.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                found = f"a saved {metadata['kind']}" if "kind" in metadata else "something else"
                opener = _OPENERS.get(metadata.get("kind", ""))
                advice = f"; {opener} opens it" if opener else ""
                raise KappaLensError(f"{path} holds {found}, not a saved {kind}{advice}.")
            if int(metadata["format"]) > FORMATS[kind]:
                raise KappaLensError(
                    f"{path} has format {metadata['format']}, and this version reads up to "
                    f"{FORMATS[kind]}; upgrade kappa_lens."
                )
            yield file
    except KappaLensError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        if path.is_dir() or path.name in ("results.json", "predictions.csv", "report.html"):
            raise KappaLensError(
                f"{path} is not a saved {kind}; name a file that `save` wrote. Of a run's files, "
                "kl.load_edit reads the .safetensors, and json.load reads results.json."
            ) from error
        raise KappaLensError(
            f"{path} is damaged or unreadable ({error}); restore a copy, or save it again."
        ) from error
