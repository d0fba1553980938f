"""Draw measures by layer, as lines for whole hook points and as heat maps for heads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import (
    FrameOrStudy,
    checked_copy,
    frame_of,
    require_unique,
    with_gaps,
)
from kappa_lens.figures.grid import (
    as_grid,
    by_value,
    divided,
    dividing_column,
    one_legend_entry_each,
    panel_title,
)
from kappa_lens.figures.theme import Unit, escape, share_unit
from kappa_lens.utils.errors import KappaLensError

_GAP = "kl.measure_gap()"
_GEOMETRY = "kl.measure_geometry()"
_HOOK_POINTS = ("resid_post", "resid_pre", "resid_mid", "attn_out", "mlp_out")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross")
# No fixed range: angles crowd just under 90°, where the lines must be told from the bands.
_ANGLE = Unit("Mean principal angle (°)", ".1f", suffix="°")
_CKA = Unit("CKA (0 to 1)", ".3f", limit=1)
_UNITS = {
    "knowledge_accuracy": share_unit("Knowledge probe's accuracy"),
    "prediction_accuracy": share_unit("Prediction probe's accuracy"),
    "option_accuracy": share_unit("Option probe's accuracy"),
    "lens_accuracy": share_unit("Logit lens's accuracy"),
    "agr": share_unit("Agreement, AGR"),
    "kld": Unit("Divergence, KLD (nats)", ".3f", suffix=" nats"),
    "mean_angle": _ANGLE,
    "cka": _CKA,
}
_AGAINST_THE_ANSWER = ("knowledge_accuracy", "option_accuracy", "lens_accuracy")
_READERS = {"knowledge": theme.KNOWLEDGE, "prediction": theme.PREDICTION, "jacobian": theme.KAPPA}
_COMPARISON = re.compile(
    "(?P<probe>knowledge|prediction|jacobian)_(?P<other>.+)_(?P<measure>angle|cka)", re.DOTALL
)
_BANDS = {
    "null": ("Random subspaces", theme.NEUTRAL),
    "ceiling": ("Split-half ceiling", theme.CEILING),
}


@dataclass(frozen=True)
class _Series:
    """One column of a frame, and how to draw it."""

    column: str
    name: str
    colour: str
    dash: str = "solid"


def accuracy(frame: FrameOrStudy, *, by: str | None = None) -> go.Figure:
    """Plot the probes' and the logit lens's accuracy by layer, against the model's and chance.

    A frame from `measure_gap(by=)` has a panel for each value. In a frame of your own, `by` names
    the column that divides it.
    """
    return by_value(_accuracy, frame_of(frame, "layers"), by)


def _accuracy(frame: pd.DataFrame) -> go.Figure:
    optional = ["option_accuracy", "lens_accuracy", "model_accuracy", "chance"]
    layers = _read(frame, _GAP, ["knowledge_accuracy"], optional)
    series = [
        _Series("knowledge_accuracy", "Knowledge probe", theme.KNOWLEDGE),
        _Series("option_accuracy", "Option probe", theme.OPTION),
        _Series("lens_accuracy", "Logit lens", theme.LENS),
    ]
    figure = _draw(layers, {share_unit("Accuracy"): series})
    whole = layers[layers["head"].isna()]
    x = layers["layer"]
    # A weak model, its lens and chance coincide. So chance is a wide stripe under all lines, and
    # the model is sparse dashes over them.
    if whole["model_accuracy"].notna().any():
        line = theme.flat_line(x, whole["model_accuracy"].mean(), "Model", theme.MODEL, "5px,7px")
        figure.add_trace(line, row=1, col=1)
        low, high = whole["model_accuracy_low"].mean(), whole["model_accuracy_high"].mean()
        for band in theme.error_band(line, low, high):
            figure.add_trace(band.update(opacity=0.07), row=1, col=1)
    if whole["chance"].notna().any():
        line = theme.flat_line(x, whole["chance"].mean(), "Chance", theme.CHANCE, "solid")
        figure.add_trace(line.update(line_width=8, zorder=-1), row=1, col=1)
    return _lines_first(figure)


def gap(frame: FrameOrStudy, *, by: str | None = None) -> go.Figure:
    """Plot how often the model agrees with each layer's knowledge probe (AGR), and their KLD.

    A divided frame has panels, as in `accuracy`.
    """
    return by_value(_gap, frame_of(frame, "layers"), by)


def _gap(frame: pd.DataFrame) -> go.Figure:
    layers = _read(frame, _GAP, ["agr", "kld"])
    name = "Model vs knowledge probe"
    plots = {_UNITS[c]: [_Series(c, name, theme.KNOWLEDGE)] for c in ("agr", "kld")}
    return _lines_first(_draw(layers, plots))


def geometry(frame: FrameOrStudy) -> go.Figure:
    """Plot angles and CKA between the probes' subspaces, and of each against other directions."""
    frame = frame_of(frame, "layers")
    columns = [str(column) for column in getattr(frame, "columns", ())]
    comparisons = [match for match in map(_COMPARISON.fullmatch, columns) if match]
    optional = [match[0] for match in comparisons]
    for band in _BANDS:
        optional += theme.interval_columns(f"{band}_angle", f"{band}_cka")
    layers = _read(frame, _GEOMETRY, ["mean_angle", "cka"], optional)

    series = {
        "angle": [_Series("mean_angle", "Knowledge vs prediction", theme.MODEL)],
        "cka": [_Series("cka", "Knowledge vs prediction", theme.MODEL)],
    }
    others = list(dict.fromkeys(match["other"] for match in comparisons))
    broken_dashes = theme.DASHES[1:]
    for match in comparisons:
        probe, other, measure = match.groups()
        other_name = "Jacobian" if other == "jacobian" else escape(other, 40)
        name = f"{probe.capitalize()} vs {other_name}"
        dash = broken_dashes[others.index(other) % len(broken_dashes)]
        series[measure].append(_Series(match[0], name, _READERS[probe], dash))

    figure = _draw(layers, {_ANGLE: series["angle"], _CKA: series["cka"]})
    for _, rows in layers[layers["head"].isna()].groupby("hook_point"):
        _add_reference_bands(figure, 1, rows, "angle", _ANGLE)
        _add_reference_bands(figure, 2, rows, "cka", _CKA)
    return _lines_first(one_legend_entry_each(figure))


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
            figure.add_traces(_line(rows, _Series(column, name, colour), unit, style))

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
    return _lines_first(figure.update_layout(showlegend=True))


def _last_layer(frame: pd.DataFrame) -> float:
    """Return the model's last layer, which the frame lacks if only some were collected."""
    depth = frame.attrs.get("n_layers")
    return depth - 1 if depth else frame["layer"].max()


def _unit_of(column: str) -> Unit:
    """Return a column's unit, judging by its last word where the column is not one of ours."""
    if column in _UNITS:
        return _UNITS[column]
    by_last_word = {"angle": _ANGLE, "cka": _CKA, "accuracy": share_unit(escape(column))}
    return by_last_word.get(column.split("_")[-1], Unit(escape(column), ".3g"))


def _over_seeds(label: str, seeds: list[pd.DataFrame], column: str) -> pd.DataFrame:
    """Reduce a label's frames to one: their mean, with their range as its interval."""
    others = [] if column == "model_accuracy" else ["model_accuracy"]
    frames = [_read(frame, f"{_GAP} or {_GEOMETRY}", [column], others) for frame in seeds]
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


def _read(
    layers: pd.DataFrame, source: str, columns: list[str], optional: Sequence[str] = ()
) -> pd.DataFrame:
    """Check a frame of layers, give every row a hook point, and sort it by layer."""
    ends = theme.interval_columns(*columns, *optional)
    layers = checked_copy(layers, source, ["layer", *columns], optional=["head", *optional, *ends])
    layers = layers.reindex(columns=layers.columns.union(["hook_point"], sort=False))
    layers["hook_point"] = layers["hook_point"].astype(object).fillna(_HOOK_POINTS[0])
    layers = layers.dropna(subset="layer").sort_values("layer", kind="stable")
    if layers.empty:
        raise KappaLensError(f"Column 'layer' is empty. Pass the frame from {source}.")
    require_unique(layers, ["layer", "hook_point", "head"], "To compare studies, use overlay().")
    return layers


def _draw(layers: pd.DataFrame, plots: dict[Unit, list[_Series]]) -> go.Figure:
    """Draw a line plot for each unit, and then a heat map for each series with values by head."""
    whole = layers[layers["head"].isna()]
    heads = layers[layers["head"].notna()]
    line_plots = plots if len(whole) else {}
    maps = []
    if len(heads):
        for unit, group in plots.items():
            maps += [(unit, series) for series in _with_values(group, heads)]

    count = len(line_plots) + len(maps)
    heights = [300] if count == 1 else [220] * count
    titles = [""] * len(line_plots) + [f"{series.name}, by head" for _, series in maps]
    figure = theme.subplots(heights, titles, gap=85 if maps else 65)
    for row, (unit, group) in enumerate(line_plots.items(), 1):
        _add_lines(figure, row, whole, group, unit)
    for row, (unit, series) in enumerate(maps, len(line_plots) + 1):
        bar = theme.colour_bar(unit) | theme.beside_row(figure, row)
        figure.add_trace(_head_map(heads, series, unit).update(colorbar=bar), row=row, col=1)
        ticks = theme.integer_ticks(heads["head"])
        figure.update_yaxes(title="Head", autorange="reversed", showgrid=False, row=row, **ticks)
    figure.update_xaxes(title="Layer", **theme.integer_ticks(layers["layer"]))
    return one_legend_entry_each(figure.update_layout(showlegend=bool(line_plots)))


def _with_values(group: list[_Series], rows: pd.DataFrame) -> list[_Series]:
    """Return the first series, which is always drawn, and any others that the rows hold."""
    first, *others = group
    return [first] + [series for series in others if rows[series.column].notna().any()]


def _add_lines(
    figure: go.Figure, row: int, layers: pd.DataFrame, group: list[_Series], unit: Unit
) -> None:
    """Fill one plot with a line for each series and hook point."""
    hook_points = layers.groupby("hook_point", sort=False)
    order = list(dict.fromkeys([*_HOOK_POINTS, *layers["hook_point"]]))
    for hook_point, rows in hook_points:
        for series in _with_values(group, rows):
            style = 0
            if len(hook_points) > 1:
                # Colour now tells hook points apart, so dashes and markers tell the series.
                style = group.index(series)
                name = f"{series.name}, {escape(hook_point)}"
                series = _Series(series.column, name, theme.nth_colour(order.index(hook_point)))
            figure.add_traces(_line(rows, series, unit, style), rows=row, cols=1)
    figure.update_yaxes(unit.axis(), row=row)


def _line(rows: pd.DataFrame, series: _Series, unit: Unit, style: int) -> list[go.Scatter]:
    """Draw one series as a line, with its band where the rows have one."""
    style %= len(theme.DASHES)
    line = go.Scatter(
        x=rows.get("depth", rows["layer"]).tolist(),
        y=rows[series.column].tolist(),
        customdata=rows["layer"].tolist(),
        name=series.name,
        legendgroup=series.name,
        mode="lines+markers",
        line={"color": series.colour, "dash": theme.DASHES[style] if style else series.dash},
        marker={"size": 5, "symbol": _MARKERS[style]},
        hovertemplate=f"{series.name}<br>Layer %{{customdata}}: {unit.value('y')}<extra></extra>",
    )
    low, high = theme.interval_columns(series.column)
    return [line, *theme.error_band(line, rows[low], rows[high])]


def _head_map(heads: pd.DataFrame, series: _Series, unit: Unit) -> go.Heatmap:
    grid = heads.groupby(["head", "layer"])[series.column].mean().unstack()
    grid = with_gaps(grid, index=True, columns=True)
    return go.Heatmap(
        x=grid.columns.tolist(),
        y=grid.index.tolist(),
        z=grid.to_numpy().tolist(),
        name=series.name,
        colorscale=theme.SEQUENTIAL,
        hovertemplate=f"Layer %{{x}}, head %{{y}}: {unit.value('z')}<extra></extra>",
    )


def _add_reference_bands(
    figure: go.Figure, row: int, layers: pd.DataFrame, measure: str, unit: Unit
) -> None:
    """Shade what random subspaces give, and what two halves of the data give."""
    for band, (name, colour) in _BANDS.items():
        low, high = theme.interval_columns(f"{band}_{measure}")
        known = layers.dropna(subset=[low, high])
        if known.empty:
            continue
        x = known["layer"].tolist()
        shading = go.Scatter(
            x=x + x[::-1],
            y=known[low].tolist() + known[high].tolist()[::-1],
            name=name,
            mode="lines",
            fill="toself",
            fillcolor=colour,
            opacity=0.35,
            # The outline keeps a band visible when it is thinner than a pixel.
            line={"color": colour, "width": 1.5},
            zorder=-1,
            hoveron="points",
            hovertemplate=f"{name}<br>Layer %{{x}}: {unit.value('y')}<extra></extra>",
        )
        figure.add_trace(shading, row=row, col=1)


def _lines_first(figure: go.Figure) -> go.Figure:
    """Move the bands last, so that each line has the same place in `figure.data` without them."""
    figure.data = sorted(figure.data, key=lambda trace: trace.name is None)
    return figure
