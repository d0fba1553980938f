"""Draw one measure of several studies in one plot."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.by_layer.grid import (
    as_grid,
    divided,
    dividing_column,
    panel_title,
)
from kappa_lens.figures.by_layer.lines import (
    ANGLE,
    CKA,
    GAP,
    GEOMETRY,
    UNITS,
    Series,
    line_with_band,
    lines_first,
    read_layers,
)
from kappa_lens.figures.frames import (
    FrameOrStudy,
    frame_of,
)
from kappa_lens.figures.theme import Unit, escape, share_unit
from kappa_lens.utils.errors import KappaLensError

_AGAINST_THE_ANSWER = ("knowledge_accuracy", "option_accuracy", "lens_accuracy")


def overlay(
    studies: Mapping[str, FrameOrStudy | Sequence[FrameOrStudy]],
    *,
    column: str = "knowledge_accuracy",
    by: str | None = None,
) -> go.Figure:
    """Plot one column of several studies by layer, or by relative depth if their depths differ.

    A label may have a list of frames, or one with a `seed` column: its line is then their mean,
    and its band their range. Under a probe's accuracy, each study's model is a dashed line.
    Divided frames have panels, as in `accuracy`.
    """
    if not isinstance(studies, Mapping) or not studies:
        raise KappaLensError("Pass the studies as a dict of labels to studies or layer frames.")
    frames = {label: _frames_of(given) for label, given in studies.items()}
    dividing = {dividing_column(frame, by) for own in frames.values() for frame in own}
    if len(dividing) > 1:
        raise KappaLensError("These frames are not divided alike; measure each with the same by=.")
    by = dividing.pop()
    if by is None:
        return _overlay(frames, column)

    parts = {label: [divided(frame, by) for frame in own] for label, own in frames.items()}
    first, *others = (part for own in parts.values() for part in own)
    if any(other.keys() != first.keys() for other in others):
        raise KappaLensError(f"These frames have different values of {by!r}; keep the shared ones.")
    panels = []
    for value, rows in first.items():
        own_rows = {label: [part[value] for part in own] for label, own in parts.items()}
        panels.append((panel_title(value, rows), _overlay(own_rows, column)))
    return as_grid(panels)


def _frames_of(given: Any) -> list[pd.DataFrame]:
    """List a label's frames: one, or one for each seed."""
    if "seed" in getattr(given, "columns", ()) and len(given):
        return [rows.drop(columns="seed") for _, rows in given.groupby("seed", dropna=False)]
    several = given if isinstance(given, list | tuple) and given else [given]
    return [frame_of(each, "layers") for each in several]


def _overlay(studies: Mapping[str, list[pd.DataFrame]], column: str) -> go.Figure:
    frames = {label: _over_seeds(label, given, column) for label, given in studies.items()}
    relative = len(set(map(_last_layer, frames.values()))) > 1
    unit = _unit_of(column)

    figure = theme.subplots([300])
    model_lines = []
    for index, (label, frame) in enumerate(frames.items()):
        frame["depth"] = frame["layer"]
        if relative:
            frame["depth"] /= max(_last_layer(frame), 1)
        colour = theme.nth_colour(index)
        first_style = index // len(theme.PALETTE)  # once the colours repeat, the dashes differ
        hook_points = frame.groupby("hook_point", sort=False)
        for style, (hook_point, rows) in enumerate(hook_points, first_style):
            name = escape(label, 60)
            if len(hook_points) > 1:
                name += f", {escape(hook_point)}"
            figure.add_traces(line_with_band(rows, Series(column, name, colour), unit, style))

        model_accuracy = frame["model_accuracy"].mean()
        if column in _AGAINST_THE_ANSWER and pd.notna(model_accuracy):
            # Dashes of unequal lengths keep models that are equally good apart.
            dash = f"5px,{5 + 3 * index}px"
            title = f"{escape(label, 60)}: model"
            line = theme.flat_line(frame["depth"], model_accuracy, title, colour, dash)
            model_lines.append(line.update(legendgroup=name))
    figure.add_traces(model_lines)

    if relative:
        figure.update_xaxes(title="Relative depth", tickformat=".0%")
    else:
        figure.update_xaxes(title="Layer", **theme.integer_ticks(frame["layer"]))
    figure.update_yaxes(unit.axis())
    return lines_first(figure.update_layout(showlegend=True))


def _last_layer(frame: pd.DataFrame) -> float:
    """Return the model's last layer, which the frame lacks if only some were collected."""
    depth = frame.attrs.get("n_layers")
    return depth - 1 if depth else frame["layer"].max()


def _unit_of(column: str) -> Unit:
    """Return a column's unit, judging by its last word where the column is not one of ours."""
    if column in UNITS:
        return UNITS[column]
    by_last_word = {"angle": ANGLE, "cka": CKA, "accuracy": share_unit(escape(column))}
    return by_last_word.get(column.split("_")[-1], Unit(escape(column), ".3g"))


def _over_seeds(label: str, seeds: list[pd.DataFrame], column: str) -> pd.DataFrame:
    """Reduce a label's frames to one: their mean, with their range as its interval."""
    others = [] if column == "model_accuracy" else ["model_accuracy"]
    frames = [read_layers(frame, f"{GAP} or {GEOMETRY}", [column], others) for frame in seeds]
    if any(frame["head"].notna().any() for frame in frames):
        raise KappaLensError(f"{label!r} has a row a head. Select one head and drop 'head'.")
    if len(frames) == 1:
        return frames[0]
    if len({tuple(frame["layer"]) for frame in frames}) > 1:
        raise KappaLensError(f"The frames of {label!r} have other layers; give each its own label.")
    sites = pd.concat(frames).groupby(["layer", "hook_point"], sort=False)
    summary = sites[[column, *others]].mean()
    summary[f"{column}_low"] = sites[column].min()
    summary[f"{column}_high"] = sites[column].max()
    summary.attrs = frames[0].attrs
    return summary.reset_index()
