"""Check the frame that a figure is given, and take a copy that is safe to change."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd

from kappa_lens.utils.errors import KappaLensError

_TO_MAKE = {
    "coordinates": "it needs an answer key, and an edit that did not overflow",
    "label_curve": "run it with extras=['label_curve']",
}


@runtime_checkable
class HasResults(Protocol):
    """A `Study`, which this folder cannot import."""

    @property
    def results(self) -> Mapping[str, Any]: ...

    @property
    def predictions(self) -> pd.DataFrame: ...


FrameOrStudy: TypeAlias = pd.DataFrame | HasResults


def frame_of(given: FrameOrStudy, name: str) -> pd.DataFrame:
    """Return the frame itself, or the study's table of that name."""
    if isinstance(given, pd.DataFrame) or not isinstance(given, HasResults):
        return given
    table = getattr(given, name) if hasattr(given, name) else pd.DataFrame(given.results.get(name))
    if table.empty:
        fix = _TO_MAKE.get(name, "run it again")
        raise KappaLensError(f"This study has no {name} to draw; {fix}.")
    return table


def checked_copy(
    frame: pd.DataFrame,
    source: str,
    numbers: Sequence[str],
    labels: Sequence[str] = (),
    optional: Sequence[str] = (),
) -> pd.DataFrame:
    """Check a frame's columns, and copy it with `numbers` and `optional` as floats or NaN.

    `source` says, in errors, where such a frame comes from.
    """
    if not isinstance(frame, pd.DataFrame):
        kind = type(frame).__name__
        raise KappaLensError(f"Expected a DataFrame, not a {kind}. Pass the one from {source}.")
    if missing := [name for name in (*labels, *numbers) if name not in frame]:
        names = ", ".join(map(repr, missing))
        raise KappaLensError(f"The frame has no column {names}. Pass the one from {source}.")
    if frame.empty:
        raise KappaLensError(f"The frame has no rows. Pass the one from {source}.")
    # Frames joined side by side repeat their key columns.
    copy = frame.loc[:, ~frame.columns.duplicated()].reset_index(drop=True)
    for name in (*numbers, *optional):
        try:
            values = pd.to_numeric(copy[name]).astype(float) if name in copy else np.nan
        except (TypeError, ValueError):
            raise KappaLensError(f"Column {name!r} must hold numbers, as from {source}.") from None
        copy[name] = np.where(np.isfinite(values), values, np.nan)
    return copy


def require_unique(frame: pd.DataFrame, keys: list[str], fix: str) -> None:
    """Refuse repeated rows, which would be drawn over each other and read as one result."""
    if frame.duplicated(keys).any():
        raise KappaLensError(f"The frame has several rows for the same {', '.join(keys)}. {fix}")


def with_gaps(grid: pd.DataFrame, *, index: bool = False, columns: bool = False) -> pd.DataFrame:
    """Insert NaN for the layers or heads that the chosen axes skip.

    plotly would otherwise stretch their neighbours over them.
    """
    for axis, counts in enumerate((index, columns)):
        numbers = grid.axes[axis].dropna()
        if counts and len(numbers):
            every = range(int(numbers.min()), int(numbers.max()) + 1)
            grid = grid.reindex(sorted({*every, *numbers}), axis=axis)
    return grid


def format_number(value: float, spec: str) -> str:
    return "n/a" if pd.isna(value) else format(value, spec)


def stage_titles(frame: pd.DataFrame) -> dict[str, str]:
    """Return the title of each stage that the frame holds, in order."""
    present = set(frame["stage"].dropna())
    if not present or present - {"before", "after"}:
        raise KappaLensError("Column 'stage' must hold 'before' or 'after'.")
    titles = {"before": "Before the edit", "after": "After the edit"}
    return {stage: title for stage, title in titles.items() if stage in present}
