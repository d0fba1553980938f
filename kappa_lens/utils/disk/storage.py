"""Write and read safetensors files with a kind, a format, a description and a checksum."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from kappa_lens import __version__
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.disk.hub import local_file
from kappa_lens.utils.disk.migrations import checksum_covers_shapes
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import raw_bytes

Tensors = Mapping[str, Tensor | ActivationStore]

FORMATS = {"kappa": 3, "portable": 2, "probes": 2, "study": 3, "table": 2, "shard": 2}
_OPENERS = {
    "kappa": "kl.load_edit",
    "portable": "kl.load_edit",
    "probes": "kl.Probes.load",
    "study": "kl.Study.load",
}


def serialise(kind: str, description: dict[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """Return the bytes of a file that holds these tensors."""
    # The library refuses views, and tensors that share memory.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, _metadata(kind, description, copies))


def pieces(kind: str, description: dict[str, Any], tensors: Tensors) -> Iterator[Any]:
    """Yield the same file as `serialise`, a few megabytes at a time.

    The library takes only whole tensors, and a study's activations may be larger than memory.
    """
    header: dict[str, Any] = {"__metadata__": _metadata(kind, description, tensors)}
    # The widest values first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    start = 0
    for name, tensor in ordered:
        end = start + tensor.shape.numel() * tensor.dtype.itemsize
        header[name] = {
            "dtype": _dtype_name(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        start = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield len(encoded).to_bytes(8, "little") + encoded
    for _, tensor in ordered:
        yield from _byte_chunks(tensor)


def _metadata(kind: str, description: dict[str, Any], tensors: Tensors) -> dict[str, str]:
    """Return the header's metadata, which safetensors limits to 100 MB."""
    text = to_json(description)
    return {
        "kind": kind,
        "format": str(FORMATS[kind]),
        "version": __version__,
        "description": text,
        "checksum": _checksum(kind, FORMATS[kind], text, tensors),
    }


def _dtype_name(dtype: torch.dtype) -> str:
    """Ask safetensors for its name for a dtype, such as "BF16"."""
    sample = safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)})
    _, entry = safetensors.deserialize(sample)[0]
    return entry["dtype"]


def _byte_chunks(tensor: Tensor | ActivationStore) -> Iterator[memoryview]:
    chunks = tensor.chunks() if isinstance(tensor, ActivationStore) else [tensor]
    return map(raw_bytes, chunks)


def to_json(value: Any) -> str:
    """Write a value as JSON, with arrays as lists and any other unknown type as text."""
    return json.dumps(value, default=_json_fallback)


def _json_fallback(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _checksum(kind: str, version: int, description: str, tensors: Tensors) -> str:
    """Hash a file's contents. safetensors itself notices a cut file, but not a changed value."""
    digest = xxhash.xxh3_128(description.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        if checksum_covers_shapes(kind, version):
            digest.update(f"{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        for chunk in _byte_chunks(tensors[name]):
            digest.update(chunk)
    return digest.hexdigest()


def read(path: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a file's description and tensors, after checking its kind and its checksum."""
    with _opened(path, kind) as file:
        # Copied out of the mapped file, which may later be replaced or cut short.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata()
        expected = _checksum(kind, int(metadata["format"]), metadata["description"], tensors)
        if metadata["checksum"] != expected:
            raise ValueError("its checksum does not match")
        return json.loads(metadata["description"]), tensors


def kind_of(path: str | Path) -> str | None:
    """Return the kind that a file declares, or None if it has none or cannot be opened."""
    local = local_file(path)
    try:
        with safetensors.safe_open(local, "pt") as file:
            return (file.metadata() or {}).get("kind")
    except (safetensors.SafetensorError, OSError):
        return None


def describe(path: str | Path, kind: str) -> dict[str, Any]:
    """Return a file's description, without reading its tensors or testing its checksum."""
    with _opened(path, kind) as file:
        return json.loads(file.metadata()["description"])


@contextmanager
def _opened(path: str | Path, kind: str) -> Iterator[Any]:
    """Open a file of this kind, here or on the hub, and explain any failure to read it."""
    local = local_file(path)
    if not local.exists():
        raise KappaLensError(f"There is no file {path}; name one that `save` wrote.")
    try:
        with safetensors.safe_open(local, "pt") as file:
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
        if local.is_dir() or local.name in ("results.json", "predictions.csv", "report.html"):
            raise KappaLensError(
                f"{path} is not a saved {kind}; name a file that `save` wrote. Of a run's files, "
                "kl.load_edit reads the .safetensors, and json.load reads results.json."
            ) from error
        raise KappaLensError(
            f"{path} is damaged or unreadable ({error}); restore a copy, or save it again."
        ) from error
