"""A study's parts, to and from one stored file."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.edits.baselines import SteeringVector
from kappa_lens.edits.kappa import Kappa, Reader, Step
from kappa_lens.edits.loreft import LowRankEdit
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.maths.mlp import MlpProbe
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import Probes
from kappa_lens.study.stored_edits import StoredEdit
from kappa_lens.utils import storage
from kappa_lens.utils.activation_store import ActivationStore
from kappa_lens.utils.files import write_file

# These tags and their classes' field names are the file format: renaming one needs a migration.
_RECORDS: dict[str, Any] = {
    "activations": Activations,
    "kappa": Kappa,
    "locator": Locator,
    "low_rank": LowRankEdit,
    "mlp": MlpProbe,
    "portable": PortableKappa,
    "probe": LinearProbe,
    "probes": Probes,
    "prompt": Prompt,
    "question": Question,
    "reader": Reader,
    "steering_vector": SteeringVector,
    "step": Step,
    "stored_edit": StoredEdit,
}
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}


def save(path: str | Path, edits: Mapping[str, Edit], **parts: Any) -> None:
    stored = {
        name: edit if type(edit) in _TAGS else StoredEdit._of(edit, tuple(_TAGS))
        for name, edit in edits.items()
    }
    tensors: dict[str, Tensor | ActivationStore] = {}
    contents = {name: _encode(part, tensors) for name, part in (parts | {"edits": stored}).items()}
    # As a tensor, because a large study's prompts would overflow the header.
    text = bytearray(storage.to_json(contents).encode())
    tensors["contents"] = torch.frombuffer(text, dtype=torch.uint8)
    description = {key: parts["results"][key] for key in ("model", "data", "seed", "recipe")}
    write_file(path, storage.pieces("study", description, tensors))


def load(path: str | Path) -> dict[str, Any]:
    _, tensors = storage.read(path, "study")
    contents = json.loads(tensors["contents"].numpy().tobytes())
    return {name: _decode(part, tensors) for name, part in contents.items()}


def _encode(value: Any, tensors: dict[str, Tensor | ActivationStore]) -> Any:
    """JSON in which every object is one {tag: content} pair, so users' keys cannot pass as tags."""
    if isinstance(value, Tensor | ActivationStore):
        tensors[key := str(len(tensors))] = value
        return {"tensor": key} if isinstance(value, Tensor) else {"stack": {"tensor": key}}
    if isinstance(value, pd.DataFrame):
        return {"frame": _encode(value.to_dict("list"), tensors)}
    if type(value) in _TAGS:
        content = {field.name: getattr(value, field.name) for field in fields(value)}
        return {_TAGS[type(value)]: _encode(content, tensors)}
    if isinstance(value, Mapping):
        return {"mapping": {str(key): _encode(item, tensors) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return _encode(value.tolist(), tensors) if hasattr(value, "tolist") else value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content]
    if tag == "mapping":
        return {key: _decode(item, tensors) for key, item in content.items()}
    content = _decode(content, tensors)
    if tag == "stack":
        return ActivationStore.of(content)
    if tag in _RECORDS:
        record = _RECORDS[tag](**content)
        return record._restored() if isinstance(record, StoredEdit) else record
    return _frame(content) if tag == "frame" else tuple(content)


def _frame(columns: dict[str, list[Any]]) -> pd.DataFrame:
    # Left to itself, pandas would turn whole numbers beside None into floats beside NaN.
    return pd.DataFrame(
        {
            name: pd.Series(values, dtype=object if None in values else None)
            for name, values in columns.items()
        }
    )
