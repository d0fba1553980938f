"""Save a study's parts in one file, and load them again."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.data.questions import Question
from kappa_lens.edits.baselines import SteeringVector
from kappa_lens.edits.kappa import Kappa, Reader, Step
from kappa_lens.edits.loreft import LowRankEdit
from kappa_lens.edits.portable import LOCATOR_SCHEMA, PORTABLE_SCHEMA
from kappa_lens.maths.mlp import MlpProbe
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import PROBES_SCHEMA
from kappa_lens.study.saving.stored_edits import StoredEdit
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.disk.migrations import Record
from kappa_lens.utils.disk.schema import Schema

Tensors = dict[str, Tensor | ActivationStore]

SCHEMAS: list[Schema] = [
    Schema(
        "question",
        Question,
        "text options answer id group split category references pinned extra",
    ),
    Schema(
        "prompt",
        Prompt,
        "question rotation order tokens option_ids text option_ends",
    ),
    Schema(
        "activations",
        Activations,
        "option_logits answers n_options n_answers splits clusters hook_point prompts "
        "option_ids option_mass lens_logits option_directions origin warnings",
        residuals="_stack",
        option_residuals="_option_stack",
        layers="_layers",
    ),
    Schema("probe", LinearProbe, "weight bias layers"),
    Schema("mlp", MlpProbe, "hidden output"),
    PROBES_SCHEMA,
    Schema("reader", Reader, "layer knowledge"),
    Schema("step", Step, "layer prediction write"),
    Schema("kappa", Kappa, "readers steps alpha beta origin span"),
    LOCATOR_SCHEMA,
    PORTABLE_SCHEMA,
    Schema("steering_vector", SteeringVector, "layer vector multiplier span origin"),
    Schema("low_rank", LowRankEdit, "layer basis weight bias settings origin"),
    Schema(
        "stored_edit",
        StoredEdit,
        "class_name attributes is_whole layers reads span settings origin",
    ),
]
_BY_KIND = {schema.kind: schema for schema in SCHEMAS}
_BY_CLASS = {schema.cls: schema for schema in SCHEMAS}


def save(path: str | Path, study: Record) -> None:
    """Write a study's record. An edit whose class has no schema is kept as a `StoredEdit`."""
    edits = {
        name: edit if type(edit) in _BY_CLASS else StoredEdit._of(edit, tuple(_BY_CLASS))
        for name, edit in study["edits"].items()
    }
    tensors: Tensors = {}
    contents = {name: _encode(part, tensors) for name, part in (study | {"edits": edits}).items()}
    # As a tensor, because a large study's prompts would overflow the header.
    text = bytearray(storage.to_json(contents).encode())
    tensors["contents"] = torch.frombuffer(text, dtype=torch.uint8)
    description = {key: study["results"][key] for key in ("model", "data", "seed", "recipe")}
    write_file(path, storage.pieces("study", description, tensors))


def load(path: str | Path) -> Record:
    """Read a study's record."""
    _, tensors = storage.read(path, "study")
    contents = json.loads(tensors["contents"].numpy().tobytes())
    return {name: _decode(part, tensors) for name, part in contents.items()}


def _encode(value: Any, tensors: Tensors) -> Any:
    """Turn a value into JSON, and move its tensors to `tensors`.

    Every JSON object is one {tag: content} pair, so that a user's keys cannot pass for tags.
    """
    if isinstance(value, Tensor | ActivationStore):
        key = str(len(tensors))
        tensors[key] = value
        return {"tensor": key} if isinstance(value, Tensor) else {"stack": {"tensor": key}}
    if isinstance(value, pd.DataFrame):
        return {"frame": _encode(value.to_dict("list"), tensors)}
    if schema := _BY_CLASS.get(type(value)):
        return {schema.kind: _encode(schema.record(value), tensors)}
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
    if tag == "frame":
        return _frame(content)
    if tag == "tuple":
        return tuple(content)
    built = _BY_KIND[tag].build(content)
    return built._restored() if isinstance(built, StoredEdit) else built


def _frame(columns: dict[str, list[Any]]) -> pd.DataFrame:
    # Left to itself, pandas would turn whole numbers beside None into floats beside NaN.
    return pd.DataFrame(
        {
            name: pd.Series(values, dtype=object if None in values else None)
            for name, values in columns.items()
        }
    )
