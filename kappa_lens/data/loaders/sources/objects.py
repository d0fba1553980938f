"""Read DataFrames, `datasets` objects and data sets on the hub into tables."""

import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from kappa_lens.data.loaders.limits import MAX_ROWS, check_limit
from kappa_lens.data.loaders.sources.records import read_python_data
from kappa_lens.data.loaders.table import Overrides, Record, Table
from kappa_lens.data.loaders.text.names import is_named, split_in_name
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line


def read_hub_dataset(source: str, overrides: Overrides) -> list[Table]:
    """Read "hf:NAME" or "hf:NAME:CONFIG"."""
    name, _, config = source.removeprefix("hf:").partition(":")
    if not name:
        raise KappaLensError("No data set is named after hf:; write hf:NAME or hf:NAME:CONFIG.")
    import datasets

    try:
        dataset = datasets.load_dataset(name, config or None)
    except Exception as error:  # The hub, HTTP and Arrow each raise their own.
        raise KappaLensError(
            f"Cannot load {source} ({one_line(error)}); check hf:NAME[:CONFIG] and the network."
        ) from error
    return read_object(dataset, source, overrides)


def read_saved_dataset(folder: Path, overrides: Overrides) -> list[Table]:
    """Read a folder that `save_to_disk` wrote."""
    import datasets

    name = folder.resolve().name
    try:
        dataset = datasets.load_from_disk(str(folder))
    except Exception as error:  # Arrow and the file system each raise their own.
        raise KappaLensError(f"Cannot load {name} ({one_line(error)}).") from error
    return read_object(dataset, name, overrides)


def read_object(source: Any, name: str, overrides: Overrides) -> list[Table]:
    """Read a DataFrame, a Dataset, a mapping of those by split, or plain lists and dicts."""
    if isinstance(source, Mapping) and source and all(map(_is_frame_or_dataset, source.values())):
        return [
            Table(f"{name}:{key}", table.rows, split_in_name(str(key)))
            for key, member in source.items()
            for table in read_object(member, name, overrides)
        ]
    if _is_instance(source, "pandas", "DataFrame"):
        source = _frame_records(source)
    elif _is_instance(source, "datasets", "Dataset"):
        check_limit(name, len(source), MAX_ROWS, "rows")
        records = source.with_format(None).to_list()
        source = name_class_labels(records, source.features.to_dict(), overrides)
    elif _is_instance(source, "datasets", "IterableDataset"):
        features = source.features.to_dict() if source.features else {}
        source = name_class_labels(list(islice(source, MAX_ROWS + 1)), features, overrides)
    elif isinstance(source, bytes) or not isinstance(source, Iterable):
        raise KappaLensError(
            f"Cannot read questions from {type(source).__name__}; give a path, a benchmark's "
            "name, a DataFrame, a Dataset or a list of dicts."
        )
    elif not isinstance(source, Mapping):
        source = list(islice(source, MAX_ROWS + 1))
    return read_python_data(source, name, overrides)


def name_class_labels(
    records: list[Record], features: Mapping[str, Any], overrides: Overrides
) -> list[Record]:
    """Replace each ClassLabel's number by its name, since it does not count the options."""
    for column, feature in features.items():
        if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
            continue
        names = dict(enumerate(feature["names"]))
        is_answer = column == overrides.columns.get("answer") or is_named("answer", column)
        # Names such as LABEL_0 only spell their own number out.
        is_numbered = all(name == f"LABEL_{number}" for number, name in names.items())
        if is_numbered or (is_answer and overrides.answers_are == "from-0"):
            continue
        for record in records:
            if isinstance(record.get(column), int):
                record[column] = names.get(record[column])
    return records


def _frame_records(frame: Any) -> list[Record]:
    if frame.columns.has_duplicates:
        raise KappaLensError("The DataFrame has two columns of one name; rename one.")
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _is_frame_or_dataset(value: Any) -> bool:
    return (
        _is_instance(value, "pandas", "DataFrame")
        or _is_instance(value, "datasets", "Dataset")
        or _is_instance(value, "datasets", "IterableDataset")
    )


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """Do `isinstance` without a slow import, which the value's maker has already done."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
