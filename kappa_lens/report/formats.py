"""Format numbers and settings, alike for the page and the terminal."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

UNKNOWN = "-"


def plain(value: Any) -> Any:
    """Convert a value to JSON's own types, with None for anything missing or not finite."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or value is pd.NA:
        return None
    return value if isinstance(value, str | int) else str(value)


def percent(share: float | None) -> str:
    return f"{share:.1%}" if isinstance(share, int | float) else UNKNOWN


def number(value: float | None, spec: str = ".2f") -> str:
    return format(value, spec) if isinstance(value, int | float) else UNKNOWN


def points(share: float | None) -> str:
    """Format a difference of shares as signed percentage points."""
    return f"{100 * share:+z.1f}" if isinstance(share, int | float) else UNKNOWN


def gain(row: Mapping[str, Any]) -> str:
    """Format a method's gain, which is blank for the unedited model."""
    return "" if row.get("name") == "base" else points(row.get("gain"))


def interval(row: Mapping[str, Any]) -> str:
    """Format the interval of a method's gain, which is blank if it has none."""
    low, high = row.get("gain_low"), row.get("gain_high")
    if row.get("name") == "base" or low is None or high is None:
        return ""
    return f"[{points(low)}, {points(high)}]"


def spread(row: Mapping[str, Any]) -> tuple[str, str, str]:
    """Format a method's mean accuracy over seeds, its range, and the range of its layer."""
    deviation = points(row["accuracy_std"]).lstrip("+")
    mean = f"{percent(row['accuracy_mean'])} ± {deviation}"
    accuracies = f"{percent(row['accuracy_min'])} to {percent(row['accuracy_max'])}"
    layers = [str(row[end]) for end in ("layer_min", "layer_max") if row[end] is not None]
    return mean, accuracies, "–".join(dict.fromkeys(layers))


def duration(seconds: float | None) -> str:
    if not isinstance(seconds, int | float):
        return UNKNOWN
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def settings(method: Mapping[str, Any]) -> str:
    """Format settings as "layers 21–23, α 5, β 0", with no line break after a name."""
    given = method.get("settings") or {}
    names = {"alpha": "α", "beta": "β"}
    if isinstance(given.get("layers"), list) and len(given["layers"]) == 1:
        names["layers"] = "layer"
    return ", ".join(
        f"{names.get(key, key.replace('_', ' '))}\u00a0{_setting(value)}"
        for key, value in given.items()
        if value is not None
    )


def settings_by_fold(method: Mapping[str, Any], n_folds: int | None) -> list[str]:
    """Format a method's settings as one line, or with folds as a line for each that differs."""
    every = method.get("fold_settings") or [method.get("settings")]
    if not any(every):
        return []
    if not n_folds:
        return [settings(method)]
    folds_of: dict[str, list[str]] = {}
    for fold, chosen in enumerate(every, 1):
        folds_of.setdefault(settings({"settings": chosen}) or "no edit", []).append(str(fold))
    return [
        f"{'fold' if len(folds) == 1 else 'folds'} {', '.join(folds)}: {text}"
        for text, folds in folds_of.items()
    ]


def _setting(value: Any) -> str:
    if not isinstance(value, list):
        return f"{value:.3g}" if isinstance(value, float) else str(value)
    may_be_range = len(value) > 2 and all(isinstance(item, int) for item in value)
    if may_be_range and value == list(range(value[0], value[-1] + 1)):
        return f"{value[0]}–{value[-1]}"
    return "/".join(map(_setting, value)) or "none"
