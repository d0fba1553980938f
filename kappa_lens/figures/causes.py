"""Draw the causal sweeps: ablation, patching between rotations, and interchange."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import checked_copy, format_number, require_unique, with_gaps
from kappa_lens.utils.errors import require_choice

_MARGINS = {
    "knowledge": "Knowledge probe's margin",
    "model": "Model's margin",
    "gap": "Gap: knowledge − model",
    "edit": "The edit's effect on the model's margin",
}
_COMPONENTS = {"attention": "Attention", "mlp": "MLP"}
_READERS = {"knowledge": "Knowledge probe", "model": "Model"}
_ROLES = {
    "question": "Question",
    "labels": "Labels",
    "options": "Options, by slot",
    "options_by_text": "Options, by text",
    "ending": "Ending",
    "last": "Last token",
}
_SUBSPACES = {"knowledge": theme.KNOWLEDGE, "prediction": theme.PREDICTION, "jacobian": theme.KAPPA}
_CHANGE = theme.Unit("Change (logits)", "")
_SHIFT = "Shift to the donor's<br>answer (logits)"


class _Plot(NamedTuple):
    """One plot of the ablation figure, with the function that fills it."""

    column: str
    fill: Callable[[go.Figure, int, pd.DataFrame, str], None]
    rows: pd.DataFrame
    height: int


def ablation(frame: pd.DataFrame, *, column: str | None = None) -> go.Figure:
    """Plot what ablating each component does to each margin, or only to `column`.

    Heads are a heat map, with a dot where the interval excludes zero. Whole layers are lines.
    """
    if column is not None:
        require_choice("column", column, _MARGINS)
        columns = [column]
    else:
        columns = ["knowledge", "model", "gap"]
        if "edit" in getattr(frame, "columns", ()):
            columns.append("edit")
    optional = ["head", *theme.interval_columns(*columns)]
    frame = checked_copy(frame, "kl.ablate()", ["layer", *columns], ["component"], optional)
    require_unique(frame, ["layer", "component", "head"], "Draw one kind of ablation at a time.")
    heads = frame[frame["head"].notna()]
    whole = frame[frame["head"].isna()]

    plots = []
    for name in columns:
        if len(whole):
            plots.append(_Plot(name, _add_components, whole, 170))
        if len(heads):
            n_heads = int(heads["head"].max()) + 1
            plots.append(_Plot(name, _add_heads, heads, max(16 * n_heads, 140)))
    titles = [_MARGINS[plot.column] for plot in plots]
    figure = theme.subplots([plot.height for plot in plots], titles, gap=65)
    for row, plot in enumerate(plots, 1):
        plot.fill(figure, row, plot.rows, plot.column)
    return _with_layer_axis(figure, frame, len(plots))


def patching(frame: pd.DataFrame) -> go.Figure:
    """Plot how far the probe and the model follow patched tokens to another rotation's answer."""
    optional = ["knowledge_whole", "model_whole", *theme.interval_columns(*_READERS)]
    frame = checked_copy(frame, "kl.patch_rotations()", ["layer", *_READERS], ["role"], optional)
    require_unique(frame, ["layer", "role"], "Draw one sweep at a time.")
    figure = theme.subplots([220] * len(_READERS), list(_READERS.values()), gap=65)
    order = list(dict.fromkeys([*_ROLES, *frame["role"]]))
    for row, reader in enumerate(_READERS, 1):
        for role, points in frame.groupby("role", sort=False):
            colour = theme.nth_colour(order.index(role) - 1)
            line = _line(points, reader, _ROLES.get(role, theme.escape(role)), colour)
            figure.add_trace(line.update(showlegend=row == 1), row=row, col=1)
        _add_whole_prompt(figure, row, frame, f"{reader}_whole")
    figure.update_yaxes(title=_SHIFT, **theme.ZERO_LINE)
    return _with_layer_axis(figure, frame, len(_READERS))


def interchange(frame: pd.DataFrame) -> go.Figure:
    """Plot how far the model follows a swap in each subspace, and a random one of the same norm."""
    optional = ["random", "model_whole", *theme.interval_columns("model", "random")]
    frame = checked_copy(frame, "kl.interchange()", ["layer", "model"], ["subspace"], optional)
    require_unique(frame, ["layer", "subspace"], "Draw one sweep at a time.")
    figure = theme.subplots([300])
    for subspace, points in frame.groupby("subspace", sort=False):
        name = theme.escape(str(subspace).capitalize())
        colour = _SUBSPACES.get(subspace, theme.NEUTRAL)
        figure.add_trace(_line(points, "model", name, colour))
        control = _line(points, "random", f"{name}: random control", colour)
        figure.add_trace(control.update(line={"dash": "dot", "width": 1}, marker_size=3))
    _add_whole_prompt(figure, 1, frame, "model_whole")
    figure.update_yaxes(title=_SHIFT, **theme.ZERO_LINE)
    return _with_layer_axis(figure, frame, 1)


def _estimate(row: dict[str, Any], column: str) -> str:
    value = format_number(row[column], "+.3f")
    low = format_number(row[f"{column}_low"], "+.3f")
    high = format_number(row[f"{column}_high"], "+.3f")
    return f"{value} logits ({low} to {high})"


def _line(rows: pd.DataFrame, column: str, name: str, colour: str) -> go.Scatter:
    rows = rows.sort_values("layer")
    return go.Scatter(
        x=rows["layer"].tolist(),
        y=rows[column].tolist(),
        error_y=theme.error_bars(rows, column),
        hovertext=[_estimate(row, column) for row in rows.to_dict("records")],
        name=name,
        legendgroup=name,
        mode="lines+markers",
        line={"color": colour},
        marker={"size": 5},
        hovertemplate=f"{name}, layer %{{x}}<br>%{{hovertext}}<extra></extra>",
    )


def _add_components(figure: go.Figure, row: int, whole: pd.DataFrame, column: str) -> None:
    """Fill a plot with a line for each kind of component."""
    for index, (component, points) in enumerate(whole.groupby("component")):
        label = _COMPONENTS.get(component, theme.escape(component))
        line = _line(points, column, label, theme.nth_colour(index))
        figure.add_trace(line.update(showlegend=row == 1), row=row, col=1)
    figure.update_yaxes(title=_CHANGE.title, row=row, **theme.ZERO_LINE)


def _head_grid(heads: pd.DataFrame, column: str) -> pd.DataFrame:
    grid = heads.pivot(index="head", columns="layer", values=column)
    return with_gaps(grid, index=True, columns=True)


def _add_heads(figure: go.Figure, row: int, heads: pd.DataFrame, column: str) -> None:
    """Fill a plot with a heat map of heads, and dot those whose interval excludes zero."""
    heads = heads.assign(hover=[_estimate(head, column) for head in heads.to_dict("records")])
    values = _head_grid(heads, column)
    hover = _head_grid(heads, "hover")
    limit = theme.symmetric_limit(heads[column])
    heat_map = go.Heatmap(
        x=values.columns.tolist(),
        y=values.index.tolist(),
        z=values.to_numpy().tolist(),
        hovertext=hover.astype(object).fillna("").to_numpy().tolist(),
        name=_MARGINS[column],
        colorscale=theme.DIVERGING,
        zmin=-limit,
        zmax=limit,
        colorbar=theme.colour_bar(_CHANGE) | theme.beside_row(figure, row),
        hovertemplate="Layer %{x}, head %{y}<br>%{hovertext}<extra></extra>",
    )
    excludes_zero = (heads[f"{column}_low"] > 0) | (heads[f"{column}_high"] < 0)
    clear = heads[excludes_zero & (heads[column].abs() > theme.ROUNDING)]
    dots = go.Scatter(
        x=clear["layer"].tolist(),
        y=clear["head"].tolist(),
        name="The 95% interval excludes zero",
        legendgroup="clear",
        showlegend=all(trace.legendgroup != "clear" for trace in figure.data),
        mode="markers",
        marker={"color": theme.MODEL, "size": 3},
        hoverinfo="skip",
    )
    figure.add_traces([heat_map, dots], rows=row, cols=1)
    top_down = [values.index.max() + 0.5, values.index.min() - 0.5]
    ticks = theme.integer_ticks(heads["head"])
    figure.update_yaxes(title="Head", range=top_down, showgrid=False, row=row, **ticks)
    figure.update_xaxes(showgrid=False, row=row)


def _add_whole_prompt(figure: go.Figure, row: int, frame: pd.DataFrame, column: str) -> None:
    """Add the effect of rotating the whole prompt as a flat line, if the frame has it."""
    if frame[column].notna().any():
        name = "Rotating the whole prompt"
        line = theme.flat_line(frame["layer"], frame[column].mean(), name, theme.MODEL, "dash")
        line.update(hovertemplate=name + ": %{y:+.3f} logits<extra></extra>", showlegend=row == 1)
        figure.add_trace(line.update(legendgroup=name), row=row, col=1)


def _with_layer_axis(figure: go.Figure, frame: pd.DataFrame, last_row: int) -> go.Figure:
    span = [frame["layer"].min() - 0.5, frame["layer"].max() + 0.5]
    figure.update_xaxes(range=span, **theme.integer_ticks(frame["layer"]))
    return figure.update_xaxes(title="Layer", row=last_row).update_layout(showlegend=True)
